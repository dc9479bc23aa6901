"""An object in a bucket as a seekable file, so that a reader fetches only what it looks at."""

import io
import os
from collections import OrderedDict
from typing import Any

from orchestra.storage.location import Location

PAGE_BYTES = 1 << 20
_MOST_PAGES_AHEAD, _PAGES_KEPT = 16, 32


class ObjectStream(io.RawIOBase):
    """Each request is retried on its own. Requests grow while reading goes straight on."""

    def __init__(self, location: Location, size: int) -> None:
        self._location, self._size = location, size
        self._position = 0
        self._pages: OrderedDict[int, bytes] = OrderedDict()
        self._fetched = range(0)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        number, within = divmod(self._position, PAGE_BYTES)
        target = memoryview(buffer).cast("B")
        part = memoryview(self._page(number))[within : within + len(target)]
        target[: len(part)] = part
        self._position += len(part)
        return len(part)

    def _page(self, number: int) -> bytes:
        if number not in self._pages:
            count = 2 * len(self._fetched) if number == self._fetched.stop else 1
            self._fetched = range(number, number + min(max(1, count), _MOST_PAGES_AHEAD))
            content = self._location.read_range(
                number * PAGE_BYTES, len(self._fetched) * PAGE_BYTES
            )
            for index, page in enumerate(self._fetched):
                self._pages[page] = content[index * PAGE_BYTES : (index + 1) * PAGE_BYTES]
        self._pages.move_to_end(number)
        while len(self._pages) > _PAGES_KEPT:
            self._pages.popitem(last=False)
        return self._pages[number]
