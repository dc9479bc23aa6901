"""`orchestra probe`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from typing import Any

from orchestra.cli.command import (
    INPUT_HELP,
    Command,
    Result,
    add_run_arguments,
    workload_and_layers,
)

_KINDS = ("pretrained", "untrained", "simple_features")


def _add_arguments(parser: ArgumentParser) -> None:
    add_run_arguments(parser, input=INPUT_HELP)
    parser.add_argument(
        "--labels",
        required=True,
        metavar="FILE_OR_COLUMN",
        help="a table of names and labels, or a column that the input has",
    )
    parser.add_argument("--column", metavar="NAME", help="the table's column of labels")
    parser.add_argument(
        "--groups",
        metavar="NAME",
        help="a column to hold out whole, or none (the speaker or donor)",
    )
    parser.add_argument(
        "--missing", metavar="WORDS", help="the labels that stand for none, with commas between"
    )


def _run(options: Namespace) -> Result:
    workload, layers = workload_and_layers(options)
    from orchestra.cli.display import live_progress
    from orchestra.commands.probe import Labels, run_probe

    missing = None if options.missing is None else options.missing.split(",")
    labels = Labels(options.labels, options.column, options.groups, missing)
    with live_progress() as progress:
        fields = run_probe(options.run_dir, layers, labels, options.checkpoint, workload, progress)
    return Result(fields, lambda: _show(fields))


def _show(fields: Mapping[str, Any]) -> None:
    from orchestra.cli.display import print_table

    classes, largest = len(fields["classes"]), fields["largest_class"]
    print_table(
        [
            ("Items", f"{fields['items']:,} in {classes:,} classes; the largest has {largest:.1%}"),
            ("Splits", fields["splits"]),
            ("Grouped by", fields["groups"] or "nothing"),
            *(("Left out", f"{count:,}: {reason}") for reason, count in fields["skipped"].items()),
        ]
    )
    print()
    print_table(
        [
            (
                kind.replace("_", " ").capitalize(),
                f"{found['accuracy']:.1%} ± {found['deviation']:.1%}",
                f"{found['macro_f1']:.3f}",
                f"{found['width']:,}",
            )
            for kind in _KINDS
            if (found := fields[kind])
        ],
        ("Vectors", "Accuracy", "Macro F1", "Width"),
    )


COMMAND = Command("see how well a linear probe reads labels from embeddings", _add_arguments, _run)
