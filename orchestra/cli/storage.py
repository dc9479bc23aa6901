"""The verbs that take a whole storage: `runs` and `clean`."""

import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from typing import Any

from orchestra.cli.command import Command, Result, printable
from orchestra.runs.progress import number, size

_SETTINGS_SHOWN, _ITEMS_SHOWN = 8, 30


def _add_storage(parser: ArgumentParser) -> None:
    parser.add_argument(
        "storage",
        metavar="STORAGE",
        nargs="?",
        help="default: $ORCHESTRA_STORAGE, else ~/orchestra-runs",
    )


def _runs(options: Namespace) -> Result:
    from orchestra.commands.runs import list_runs

    fields = list_runs(options.storage)
    return Result(fields, lambda: _show_runs(fields))


def _show_runs(fields: Mapping[str, Any]) -> None:
    from orchestra.cli.display import print_table
    from orchestra.runs.differences import as_arguments

    if not fields["runs"]:
        print(printable(f"There are no runs in {fields['path']}."))
        return
    print_table(
        [
            (
                run["name"],
                run["status"],
                "/".join(f"{run[key]:,}" for key in ("step", "steps") if run[key] is not None),
                number(run["best_loss"]),
                size(run["bytes"]),
                run.get("error") or "\n".join(as_arguments(run["settings"], _SETTINGS_SHOWN)),
            )
            for run in fields["runs"]
        ],
        ("Run", "Status", "Step", "Best loss", "Size", "Where they differ"),
    )


RUNS = Command("list the runs, with the settings in which they differ", _add_storage, _runs)


def _clean_arguments(parser: ArgumentParser) -> None:
    _add_storage(parser)
    parser.add_argument("--yes", action="store_true", help="delete it")


def _clean(options: Namespace) -> Result:
    from orchestra.commands.clean import clean

    fields = clean(options.storage, yes=options.yes)
    return Result(fields, lambda: _show_clean(fields))


def _show_clean(fields: Mapping[str, Any]) -> None:
    from orchestra.cli.display import print_table

    items, path = fields["items"], fields["path"]
    lines = [f"There is nothing to delete in {path}."]
    if items:
        rows = [
            (item["kind"], size(item["bytes"]), item["path"].removeprefix(f"{path}/"))
            for item in items[:_ITEMS_SHOWN]
        ]
        if rest := items[_ITEMS_SHOWN:]:
            rows.append((f"{len(rest):,} more", size(sum(one["bytes"] for one in rest)), ""))
        print_table(rows, ("What", "Size", "Where"))
        total, again = size(fields["bytes"]), f"orchestra clean {shlex.quote(path)} --yes"
        lines = ["", f"Deleted {total}." if fields["deleted"] else f"To free {total}: {again}"]
    if fields["doubts"]:
        lines += ["All blocks are kept, since it is not known which are needed.", *fields["doubts"]]
    print(printable("\n".join(lines)))


CLEAN = Command("show what no run needs, and delete it with --yes", _clean_arguments, _clean)
