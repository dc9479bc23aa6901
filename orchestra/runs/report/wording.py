"""Numbers and text as the page shows them."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from orchestra.runs.journal import is_number

NOTHING = "–"
_LONGEST_TEXT = 1500


def figure(value: Any) -> str:
    if not is_number(value):
        return NOTHING
    if isinstance(value, int) or abs(value) >= 1000:
        return f"{value:,.0f}" if abs(value) < 1e15 else f"{value:.3e}"
    return f"{value:#.5g}" if abs(value) >= 1 else f"{value:#.4g}"


def amount(value: float) -> str:
    """A count or a rate, in about three digits."""
    for unit, size in (("B", 1e9), ("M", 1e6)):
        if value >= size:
            return f"{value / size:.3g} {unit}"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds:.2f} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days} d {hours} h"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {rest} s"


def moment(time: float) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S} UTC"


def text(value: Any, longest: int = _LONGEST_TEXT) -> str:
    """Both ends of a long one are kept: a traceback's last lines matter most."""
    whole = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if len(whole) > longest:
        whole = f"{whole[: longest // 3]} … {whole[-2 * longest // 3 :]}"
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in whole)


def some(names: Sequence[Any], most: int) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return text(", ".join(text(name, 120) for name in names[:most])) + more
