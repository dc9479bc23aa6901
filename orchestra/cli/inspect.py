"""`orchestra inspect`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from orchestra.cli.command import Command, Result

if TYPE_CHECKING:
    from orchestra.blocks.manifest import Manifest

_CELL_CHARACTERS = 60
_NAMES_SHOWN = 5


def _add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("blocks", metavar="BLOCKS_DIR")
    parser.add_argument("--rows", type=int, default=3, metavar="N", help="rows to decode (3)")


def _run(options: Namespace) -> Result:
    from orchestra.blocks.manifest import Manifest
    from orchestra.commands.inspect import first_rows
    from orchestra.storage import Location

    manifest = Manifest.read(Location.of(options.blocks))
    rows = list(first_rows(manifest, options.rows))

    def show() -> None:
        from orchestra.cli.display import print_table

        show_blocks(manifest)
        if rows:
            print()
            print_table([[_shorten(cell) for cell in row.values()] for row in rows], list(rows[0]))

    return Result({**manifest.overview(), "rows": rows}, show)


def show_blocks(manifest: Manifest) -> None:
    from orchestra.cli.display import print_table

    lines: list[tuple[str, object]] = [
        ("Blocks", manifest.directory),
        ("Columns", ", ".join(map(str, manifest.columns))),
    ]
    for split, blocks in manifest.blocks.items():
        rows, megabytes = manifest.dataset.rows[split], sum(block.size for block in blocks) / 1e6
        lines.append(
            (split.title(), f"rows: {rows:,}, blocks: {len(blocks):,}, {megabytes:,.1f} MB")
        )
    for reason, count in manifest.dataset.skipped.items():
        names = manifest.dataset.skipped_names.get(reason, [])
        more = ", ... (see manifest.json)" if len(names) > _NAMES_SHOWN else ""
        listed = f": {', '.join(names[:_NAMES_SHOWN])}{more}" if names else ""
        lines.append(("Skipped", f"{round(count, 2):,} {reason}{listed}"))
    print_table(lines)


def _shorten(value: Any) -> str:
    text = str(value)
    return text if len(text) <= _CELL_CHARACTERS else text[: _CELL_CHARACTERS - 3] + "..."


COMMAND = Command("show what blocks hold, and their first rows", _add_arguments, _run)
