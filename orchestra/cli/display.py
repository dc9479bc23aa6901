"""The terminal: progress bars, notices and tables. A user's text is never read as markup."""

import logging
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from rich import box
from rich import progress as bars
from rich.console import Console
from rich.table import Table
from rich.text import Text

from orchestra.cli.command import printable
from orchestra.runs.mixture import by_rows, lowest_baseline, passes, share
from orchestra.runs.progress import Progress, main_figures, number, output_may_close

_PIPED_WIDTH = 200
_SOURCES_SHOWN = 20


@contextmanager
def live_progress() -> Iterator[Progress]:
    """Bars on a terminal, and plain lines anywhere else."""
    with output_may_close(), ExitStack() as stack:
        console = Console(file=sys.stderr, markup=False, highlight=False, emoji=False)
        logger, handler = logging.getLogger("orchestra"), _Notices(console)
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        stack.callback(logger.removeHandler, handler)
        yield _Bars(console, stack) if console.is_interactive else Progress()


def print_table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_header=bool(header), show_edge=False, pad_edge=False)
    cells = [[Text(printable(str(cell))) for cell in row] for row in rows]
    for name in header or [""] * len(cells[0]):
        table.add_column(Text(printable(name)), overflow="fold")
    for row in cells:
        table.add_row(*row)
    console = Console(width=None if sys.stdout.isatty() else _PIPED_WIDTH)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def metric_lines(record: Mapping[str, Any], prefix: str = "") -> list[tuple[str, str]]:
    """An evaluation's loss, its other single figures and its baselines, each with a label."""
    labels = {f"{prefix}{n}".replace("_", " "): v for n, v in main_figures(record).items()}
    figures = {label[:1].upper() + label[1:]: value for label, value in labels.items()}
    figures |= {f"Baseline {name}": loss for name, loss in record.get("baselines", {}).items()}
    return [(label, number(value)) for label, value in figures.items()]


def print_sources(mix: Mapping[str, dict[str, Any]]) -> None:
    """Of many, those that were trained on most. An evaluation's have only `valid`."""
    rows = []
    for name, source in by_rows(mix):
        held_out = source["valid"] or {}
        row = {"Source": name}
        if "rows" in source:
            row |= {"Share": share(source["weight"]), "Rows": f"{source['rows']:,}"}
            row["Passes"] = passes(source["passes"])
        best = lowest_baseline(held_out)
        row["Held-out loss"] = number(held_out.get("loss"))
        rows.append(row | {"Best baseline": f"{number(best[1])} {best[0]}" if best else "n/a"})
    if rows:
        print()
        print_table([list(row.values()) for row in rows[:_SOURCES_SHOWN]], list(rows[0]))
    if len(rows) > _SOURCES_SHOWN:
        print(f"{len(rows) - _SOURCES_SHOWN:,} more are in the report, and in --json.")


class _Notices(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        style = "yellow" if record.levelno >= logging.WARNING else ""
        self._console.print(Text(printable(record.getMessage()), style), soft_wrap=True)


class _Bars(Progress):
    def __init__(self, console: Console, stack: ExitStack) -> None:
        super().__init__()
        self._bars = bars.Progress(
            bars.TextColumn("{task.description}"),
            bars.BarColumn(bar_width=20),
            bars.MofNCompleteColumn(),
            bars.TextColumn("{task.fields[detail]}"),
            console=console,
            refresh_per_second=4,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._stack = stack
        self._tasks: dict[str, bars.TaskID] = {}

    def advance(self, label: str, done: int, total: int, detail: str = "") -> None:
        if not self._tasks:
            self._stack.enter_context(self._bars)
        if label not in self._tasks:
            self._tasks[label] = self._bars.add_task(label, detail=detail)
        self._bars.update(self._tasks[label], completed=done, total=total, detail=detail)
