"""An actor of the driver's that carries messages between it, the workers and Ray's controller.

What it carries stays pickled, so it imports neither torch nor a user's code.
"""

import asyncio
from contextlib import suppress


class Mailbox:
    def __init__(self) -> None:
        self._group = 0
        self._reports: list[tuple[int, bytes]] = []
        self._commands: list[bytes] = []
        self._arrived = asyncio.Event()
        self._held: asyncio.Future[bool] | None = None
        self._closed = False

    async def join(self) -> int:
        return self._group

    async def exchange(
        self, group: int, rank: int, reports: bytes, seen: int, urgent: bool
    ) -> list[bytes] | None:
        """A worker's call. It gets the commands it has not seen, or None if its group is over.

        What is not urgent waits for the end of the driver's call, which saves it a wake-up.
        """
        if group != self._group:
            return None
        self._post(rank, reports, urgent)
        return self._commands[seen:]

    async def receive(self, timeout_s: float) -> list[tuple[int, bytes]]:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._arrived.wait(), timeout_s)
        self._arrived.clear()
        reports, self._reports = self._reports, []
        return reports

    async def send(self, command: bytes) -> None:
        self._commands.append(command)

    async def hold(self, reports: dict[int, bytes]) -> bool:
        """The controller's call when workers have died. It learns whether to start new ones."""
        if self._closed:
            return False
        for rank, report in reports.items():
            self._post(rank, report)
        self._held = asyncio.get_running_loop().create_future()
        return await self._held

    async def release(self, retry: bool) -> bool:
        """Let the controller go on. False if it is not being held."""
        if self._held is None:
            return False
        if retry:
            await self.open()
        self._held.set_result(retry)
        self._held = None
        return True

    async def open(self) -> None:
        """Begin a new group."""
        self._group += 1
        self._reports, self._commands = [], []

    async def close(self) -> None:
        self._group, self._closed = -1, True
        await self.release(False)

    def _post(self, rank: int, reports: bytes, urgent: bool = True) -> None:
        self._reports.append((rank, reports))
        if urgent:
            self._arrived.set()
