"""Telling the user how it goes, in plain lines, and outliving a terminal that is closed."""

import errno
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from datetime import timedelta
from typing import Any, TextIO, cast

log = logging.getLogger(__name__)
_LINE_S = 5.0
_SOURCES_SHOWN = 6
METRIC_NAMES = {
    "accuracy": "accuracy",
    "macro_f1": "macro F1",
    "mcc": "MCC",
    "auroc": "AUROC",
    "pearson": "Pearson's r",
    "spearman": "Spearman's rho",
    "rmse": "RMSE",
    "wer": "WER",
    "cer": "CER",
}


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
        from orchestra.runs.mixture import mix_of  # Not for --help.

        nested = {k: v for k, v in record.items() if isinstance(v, dict)}
        log.info(
            "Step %s: held-out loss %s on %s rows%s%s",
            f"{record['step']:,}",
            number(record["loss"]),
            f"{record['rows']:,}",
            _baselines(record),
            "".join(f", {name} {number(value)}" for name, value in main_figures(nested).items()),
        )
        sources = [
            f"{name}: {number(own.get('loss'))}{_baselines(own)}"
            for name, own in mix_of(record).items()
        ]
        if len(sources) > _SOURCES_SHOWN:
            sources[_SOURCES_SHOWN - 1 :] = [f"and {len(sources) - _SOURCES_SHOWN + 1:,} more"]
        for line in sources:
            log.info("  %s", "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line))


def _baselines(figures: Mapping[str, Any]) -> str:
    beside = ", ".join(f"{k} {number(v)}" for k, v in figures.get("baselines", {}).items())
    return f" (baselines: {beside})" if beside else ""


def main_figures(evaluation: Mapping[str, Any]) -> dict[str, Any]:
    """Its single numbers, and the overall ones of a confusion matrix or a fine-tuning's task."""
    figures = {}
    for name, value in evaluation.items():
        if name == "loss" or (isinstance(value, float) and name != "time"):
            figures[name] = value
        elif isinstance(value, dict) and name != "baselines":
            prefix = "" if "chosen_by" in value else f"{name} "
            # A mixture's source may be named as a metric is.
            known = [n for n in METRIC_NAMES if not isinstance(value.get(n, {}), dict)]
            figures |= {prefix + metric_name(n): value[n] for n in known}
    return figures


def metric_name(key: str) -> str:
    return METRIC_NAMES.get(key, key.replace("_", " "))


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
    """A command called from Python. It prints its notices, unless the caller has set up logging."""
    logger = logging.getLogger("orchestra")
    with as_command(), ExitStack() as stack:
        if not logger.hasHandlers():
            handler = logging.StreamHandler()
            logger.addHandler(handler)
            stack.callback(logger.removeHandler, handler)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logger.level or logging.INFO)
        yield


@contextmanager
def as_command() -> Iterator[None]:
    from orchestra.runs.in_use import holding  # Not for --help.

    with output_may_close(), holding():
        yield


@contextmanager
def output_may_close() -> Iterator[None]:
    with ExitStack() as stack:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:
            signal.signal(signal.SIGHUP, signal.SIG_IGN)  # As under nohup, for children too.
            stack.callback(signal.signal, signal.SIGHUP, signal.SIG_DFL)
        for redirect, stream in ((redirect_stdout, sys.stdout), (redirect_stderr, sys.stderr)):
            if stream is not None:
                stack.callback(stack.enter_context(redirect(closable(stream))).flush)
        yield


def closable(stream: TextIO) -> TextIO:
    return cast(TextIO, _Closable(stream))


class _Closable:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._attempt(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        if not self._stream.closed:
            self._attempt(self._stream.flush)

    def _attempt(self, action: Callable[[], object]) -> None:
        try:
            action()
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO, errno.ECONNRESET):
                raise
            with open(os.devnull, "wb") as nowhere:  # For C code and the last flush as well.
                os.dup2(nowhere.fileno(), self._stream.fileno())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
