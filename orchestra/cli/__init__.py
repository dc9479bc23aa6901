"""The `orchestra` command. A verb imports what it needs only when it runs, so help is instant."""

import argparse
import io
import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any, TextIO

from orchestra import __version__
from orchestra.cli import models, storage, stored, training
from orchestra.cli.command import STOPPED_STATUS, Command, Result, printable
from orchestra.cli.examples import EXAMPLES
from orchestra.cli.workload_commands import commands_of, workloads_with_commands
from orchestra.errors import OrchestraError
from orchestra.runs.progress import as_command, closable

_VERBS = {
    "pretrain": training.PRETRAIN,
    "estimate": training.ESTIMATE,
    "prepare": training.PREPARE,
    "doctor": training.DOCTOR,
    "inspect": stored.INSPECT,
    "recipes": training.RECIPES,
    "status": stored.STATUS,
    "report": stored.REPORT,
    "runs": storage.RUNS,
    "clean": storage.CLEAN,
    "evaluate": models.EVALUATE,
    "embed": models.EMBED,
    "probe": models.PROBE,
    "finetune": models.FINETUNE,
    "predict": models.PREDICT,
    "export": models.EXPORT,
}


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    parser, verbs = build_parser()
    if words and words[0] in workloads_with_commands():
        parser = verbs[words[0]]
        verbs = build_workload_parsers(parser, words.pop(0))
    if not words or words[0] not in verbs:
        parser.parse_args(words or ["--help"])
    # Flags may stand between a recipe and its settings.
    options = verbs[words[0]].parse_intermixed_args(words[1:])
    options.words = words
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack a name's letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    with _only_our_output(options.json) as output, as_command():
        try:
            result: Result = options.run(options)
        except OrchestraError as error:
            print(printable(f"Error: {error}"), file=sys.stderr)
            result = Result({"error": str(error)}, status=error.exit_status)
        except KeyboardInterrupt:
            print("Interrupted. The same command goes on with what was kept.", file=sys.stderr)
            result = Result({"error": "interrupted"}, status=STOPPED_STATUS)
        if options.json:
            print(json.dumps(result.fields), file=closable(output), flush=True)
        elif result.show:
            result.show()
    return result.status


def build_parser() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(
        prog="orchestra",
        description="Pretrain a model on your own files, on a laptop or a Ray cluster.",
        epilog="exit status: 0 done, 2 bad config or input, 3 node checks failed,\n"
        "  4 stopped early and resumable, 1 anything else",
    )
    _add_example(parser)
    parser.add_argument("--version", action="version", version=f"orchestra {__version__}")
    verbs = _subcommands(parser)
    _add_verbs(verbs, _VERBS)
    for name, commands in workloads_with_commands().items():
        about = f"the {name} workload's own commands: {', '.join(commands)}"
        _add_example(verbs.add_parser(name, help=about))
    return parser, dict(verbs.choices)


def build_workload_parsers(
    parser: argparse.ArgumentParser, workload: str
) -> dict[str, argparse.ArgumentParser]:
    return _add_verbs(_subcommands(parser), commands_of(workload))


def _subcommands(parser: argparse.ArgumentParser) -> Any:
    return parser.add_subparsers(metavar="COMMAND", required=True)


def _add_verbs(verbs: Any, commands: dict[str, Command]) -> dict[str, argparse.ArgumentParser]:
    for name, command in commands.items():
        verb = verbs.add_parser(
            name, help=command.help, description=command.help, allow_abbrev=False
        )
        command.add_arguments(verb)
        _add_example(verb)
        verb.add_argument("--json", action="store_true", help="print one JSON object on stdout")
        verb.set_defaults(run=command.run)
    return dict(verbs.choices)


def _add_example(parser: argparse.ArgumentParser) -> None:
    if arguments := EXAMPLES.get(parser.prog.partition(" ")[2]):
        example = f"example:\n  {parser.prog} {arguments}"
        parser.epilog = "\n\n".join(filter(None, [parser.epilog, example]))
        parser.formatter_class = argparse.RawDescriptionHelpFormatter


@contextmanager
def _only_our_output(exclusive: bool) -> Iterator[TextIO]:
    """With --json, what anything else writes to stdout goes to stderr, from C code too."""
    if not exclusive or sys.stdout is not sys.__stdout__:
        output = sys.stdout
        with redirect_stdout(sys.stderr if exclusive else output):
            yield output
        return
    with os.fdopen(os.dup(1), "w") as output:
        os.dup2(2, 1)
        try:
            yield output
        finally:
            print(end="", flush=True)
            os.dup2(output.fileno(), 1)
