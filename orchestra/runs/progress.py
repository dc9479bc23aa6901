"""Telling the user how it goes, in plain lines. The command line draws bars instead."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

from orchestra.runs.terminal import output_may_close

log = logging.getLogger(__name__)
_LINE_S = 5.0


class Progress:
    def __init__(self) -> None:
        self._last_line = 0.0

    def advance(self, label: str, done: int, total: int, detail: str = "") -> None:
        if done == total or time.monotonic() - self._last_line >= _LINE_S:
            self._last_line = time.monotonic()
            log.info("%s %s/%s  %s", label, f"{done:,}", f"{total:,}", detail)

    def trained(self, record: Mapping[str, Any], steps: int, batch_size: int) -> None:
        unit = "tokens" if "tokens_per_s" in record else "rows"
        left = timedelta(
            seconds=round((steps - record["step"]) * batch_size / record["rows_per_s"])
        )
        detail = f"loss {number(record['loss'])}  {rate(record[f'{unit}_per_s'])} {unit}/s"
        self.advance("Step", record["step"], steps, f"{detail}  {left} left")

    def evaluated(self, record: Mapping[str, Any]) -> None:
        beside = ", ".join(f"{k} {number(v)}" for k, v in record.get("baselines", {}).items())
        log.info(
            "Step %s: held-out loss %s on %s rows%s",
            f"{record['step']:,}",
            number(record["loss"]),
            f"{record['rows']:,}",
            f" (baselines: {beside})" if beside else "",
        )


def rate(per_s: float) -> str:
    """Three digits at least, so that a slow model's is not 0."""
    return f"{per_s:,.0f}" if per_s >= 100 else f"{per_s:.3g}"


def size(count: float) -> str:
    if 0 < count < 2**20:
        return f"{count / 2**10:,.0f} KiB"
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.0f} MiB"


def number(value: Any) -> str:
    return f"{value:.4f}" if isinstance(value, float) else "n/a" if value is None else str(value)


@contextmanager
def notices_shown() -> Iterator[None]:
    """Print Orchestra's notices, unless the caller has set up logging."""
    logger = logging.getLogger("orchestra")
    with output_may_close(), ExitStack() as stack:
        if not logger.hasHandlers():
            handler = logging.StreamHandler()
            logger.addHandler(handler)
            stack.callback(logger.removeHandler, handler)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logger.level or logging.INFO)
        yield
