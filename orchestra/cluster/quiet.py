"""Sending Ray's chatter, and what workers print, to a log file."""

import logging
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO, cast

_LOGGERS = ("ray", "ray.data", "ray.train")
_THREAD_PREFIX = "ray_"
_RELAYED = re.compile(r"(\x1b\[\d+m)*\(\w+ pid=\d+")


@contextmanager
def ray_output_to(path: Path) -> Iterator[None]:
    with ExitStack() as stack:
        file = stack.enter_context(path.open("a", buffering=1, errors="replace"))
        stack.enter_context(redirect_stdout(cast(TextIO, _ByThread(sys.stdout, file))))
        stack.enter_context(redirect_stderr(cast(TextIO, _ByThread(sys.stderr, file))))
        for name in _LOGGERS:
            logger = logging.getLogger(name)
            stack.callback(setattr, logger, "handlers", logger.handlers)
            stack.callback(setattr, logger, "propagate", logger.propagate)
            logger.handlers, logger.propagate = [logging.StreamHandler(file)], False
        yield


class _ByThread:
    """Ray prints from threads of its own. What other threads print passes through."""

    def __init__(self, stream: TextIO, file: TextIO) -> None:
        self._stream, self._file = stream, file
        self._relayed = False

    def write(self, text: str) -> int:
        # At its shutdown Ray prints what it still holds from the caller's thread.
        self._relayed = bool(_RELAYED.match(text)) or (self._relayed and text == "\n")
        if not self._relayed and not threading.current_thread().name.startswith(_THREAD_PREFIX):
            return self._stream.write(text)
        if text.strip():
            with suppress(OSError, ValueError):
                self._file.write(text.rstrip("\n") + "\n")
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
