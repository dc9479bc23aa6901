"""An actor of the driver's that carries letters between it, the hosts and Ray's controller.

What a job says stays pickled, so this imports neither torch nor a user's code.
"""

import asyncio
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

DRIVER = "driver"


@dataclass(frozen=True)
class Start:
    job: int
    entry: bytes
    """A function and its arguments."""
    environment: Mapping[str, str]


@dataclass(frozen=True)
class Message:
    """To a job, or from one."""

    job: int
    data: bytes


@dataclass(frozen=True)
class Kill:
    """The host answers `Heard` at once, and `Exited` when the process is gone."""

    job: int
    dump: bool = False
    """Have it print its stacks first."""


@dataclass(frozen=True)
class Close:
    pass


@dataclass(frozen=True)
class Hello:
    host: str
    node: str
    address: str
    pid: int
    gpus: list[str]
    """Those that it sees. With none, it may use all."""
    group: str | None = None
    """The Ray Train group that it is a worker of, with its rank and what that has reserved."""
    rank: int = 0
    reservation: Any = None


@dataclass(frozen=True)
class Heard:
    host: str


@dataclass(frozen=True)
class Exited:
    job: int
    how: str
    status: int | None = None
    """As `subprocess` gives it; None if it is not known, as when the host was lost too."""
    out_of_memory: bool = False
    output: str = ""
    """The end of what it printed."""


@dataclass(frozen=True)
class Broken:
    """From Ray's controller, which then waits to be told whether to replace those workers."""

    group: str
    errors: Mapping[int, str]


@dataclass
class _Box:
    letters: list[Any] = field(default_factory=list)
    urgent: asyncio.Event = field(default_factory=asyncio.Event)


class Mailbox:
    def __init__(self) -> None:
        self._boxes: dict[str, _Box] = defaultdict(_Box)

    async def post(self, letters: list[tuple[str, Any]], urgent: bool = True) -> None:
        """What is not urgent waits for the end of the reader's call, which saves it a wake-up."""
        for address, letter in letters:
            self._boxes[address].letters.append(letter)
            if urgent:
                self._boxes[address].urgent.set()

    async def take(self, address: str, timeout_s: float | None = None) -> list[Any]:
        box = self._boxes[address]
        with suppress(TimeoutError):
            await asyncio.wait_for(box.urgent.wait(), timeout_s)
        box.urgent.clear()
        letters, box.letters = box.letters, []
        return letters
