"""The page itself: one file, with its styles, its data and Plotly inside."""

import base64
import gzip
import time
from collections import Counter
from collections.abc import Sequence
from functools import cache
from importlib import resources

import jinja2

from orchestra import __version__
from orchestra.runs.differences import as_arguments, differences
from orchestra.runs.report import tables
from orchestra.runs.report.view import RunView
from orchestra.runs.report.wording import figure, moment, text

_IN_TABLE, _IN_LEGEND = 6, 2


def render(views: Sequence[RunView]) -> bytes:
    times = Counter(view.facts["name"] for view in views)
    names = [view.facts["name" if times[view.facts["name"]] == 1 else "path"] for view in views]
    differing, shared = tables.settings([view.facts["settings"] for view in views])
    runs, drawn, own = [], [], differences([view.facts["settings"] for view in views])
    for view, name, settings in zip(views, names, own, strict=True):
        in_table = [text(one, 90) for one in as_arguments(settings, _IN_TABLE)]
        in_legend = ", ".join(text(one, 40) for one in as_arguments(settings, _IN_LEGEND))
        runs.append({**view.facts, "name": name, "differences": in_table})
        drawn.append({**view.drawn, "name": name, "differences": in_legend})
    page = _template().render(
        runs=runs,
        drawn=drawn,
        differing=differing,
        shared=shared,
        same_data=len({view.facts["blocks"] for view in views} - {None}) <= 1,
        styles=_asset("page.css"),
        charts=_asset("charts.js"),
        plotly=_packed_plotly(),
        version=__version__,
        written=moment(time.time()),
        figure=figure,
    )
    return page.encode(errors="backslashreplace")


def _asset(name: str) -> str:
    return (resources.files("orchestra.runs.report") / name).read_text(encoding="utf-8")


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.from_string(_asset("page.html"))


@cache
def _packed_plotly() -> str:
    """Plain, the library is 4.7 MB. The browser unpacks it."""
    script = (resources.files("plotly") / "package_data" / "plotly.min.js").read_bytes()
    return base64.b64encode(gzip.compress(script, compresslevel=1, mtime=0)).decode()
