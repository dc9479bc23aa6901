"""The verb `report`: one page about one run, or about several."""

import os

from orchestra.errors import ConfigError, StorageError
from orchestra.runs.journal import read_events, read_metrics
from orchestra.runs.report.history import History
from orchestra.runs.report.page import render
from orchestra.runs.report.view import RunView, view_of
from orchestra.runs.summary import REPORT, current_status
from orchestra.storage import Location

COMPARISON = "comparison.html"
_Path = str | os.PathLike[str]


def report(path: _Path, *others: _Path, out: _Path | None = None) -> str:
    """Write a self-contained page about a run, with `others` overlaid, and return its path.

    By default it is the run's `report.html`, or for several runs `comparison.html` in the
    current directory.
    """
    runs = list(dict.fromkeys(map(Location.of, (path, *others))))
    default = runs[0] / REPORT if len(runs) == 1 else Location.of(COMPARISON)
    page = default if out is None else Location.of(out)
    if not page.name.lower().endswith((".html", ".htm")):
        raise ConfigError(f"{page} is not a page's name. Give --out a file that ends in .html.")
    content = render([_view(one, len(runs)) for one in runs])
    try:
        page.write_bytes(content)
    except StorageError as error:
        raise StorageError(f"{error} Or write the page elsewhere, with --out FILE.html.") from None
    return str(page)


def _view(run: Location, among: int) -> RunView:
    history = History(read_events(run), read_metrics(run))
    return view_of(run, current_status(run, history.latest), history, among)
