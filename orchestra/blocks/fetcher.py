"""Bringing blocks from a bucket into the node's cache before they are needed."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress

from orchestra.blocks.format import Block, cache_key, local_copy
from orchestra.storage import Location
from orchestra.storage.cache import node_cache

_THREADS = 8


class Fetcher:
    """It only saves time: whoever opens a block waits for it, or fetches it, and sees any error."""

    def __init__(self, directory: Location, on_fetch: Callable[[], None]) -> None:
        self._directory, self._on_fetch = directory, on_fetch
        self._wanted: deque[Block] = deque()
        self._threads = 0
        self._lock = threading.Lock()

    def want(self, blocks: Iterable[Block]) -> None:
        """These, in order, in place of those wanted before, as far as the cache can hold them."""
        cache, missing, size = node_cache(), deque[Block](), 0
        for block in blocks:
            if (size := size + block.size) > cache.bound:
                break
            if not cache.refresh(cache_key(block)):
                missing.append(block)
        with self._lock:
            self._wanted = missing
            # Unlike an executor's, these threads do not keep the process alive in an outage.
            for _ in range(min(_THREADS - self._threads, len(missing))):
                self._threads += 1
                threading.Thread(target=self._work, name="orchestra-fetch", daemon=True).start()

    def _work(self) -> None:
        while block := self._next():
            with suppress(Exception), local_copy(self._directory, block):
                self._on_fetch()

    def _next(self) -> Block | None:
        with self._lock:
            self._threads -= not self._wanted
            return self._wanted.popleft() if self._wanted else None
