"""`orchestra embed`."""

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


def _add_arguments(parser: ArgumentParser) -> None:
    add_run_arguments(parser, input=INPUT_HELP, out_file="a .parquet file, or a new .h5ad")
    parser.add_argument(
        "--windows", action="store_true", help="write a row for each window of data.length"
    )


def _run(options: Namespace) -> Result:
    workload, layers = workload_and_layers(options)
    from orchestra.cli.display import live_progress
    from orchestra.commands.embed import run_embed

    out, windows, checkpoint = options.out_file, options.windows, options.checkpoint
    with live_progress() as progress:
        fields = run_embed(options.run_dir, layers, out, windows, checkpoint, workload, progress)
    return Result(fields, lambda: _show(fields))


def _show(fields: Mapping[str, Any]) -> None:
    from orchestra.cli.display import print_table

    print_table(
        [
            ("Embeddings", fields["path"]),
            ("Rows", f"{fields['rows']:,}, of width {fields['width']:,}"),
            *(("No embedding", f"{n:,}: {reason}") for reason, n in fields["skipped"].items()),
        ]
    )


COMMAND = Command("write a vector for each sequence, recording or cell", _add_arguments, _run)
