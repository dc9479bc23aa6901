"""`orchestra report`."""

from argparse import ArgumentParser, Namespace

from orchestra.cli.command import Command, Result


def _add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run_dirs", metavar="RUN_DIR", nargs="+", help="several are overlaid")
    parser.add_argument(
        "--out",
        metavar="FILE.html",
        help="default: the run's report.html, or ./comparison.html for several runs",
    )


def _run(options: Namespace) -> Result:
    from orchestra.commands.report import report

    path = report(*options.run_dirs, out=options.out)
    return Result({"path": path}, lambda: print(path))


COMMAND = Command("write one self-contained page about a run, or several", _add_arguments, _run)
