"""How fast training goes, and how long it waits, between two of the journal's records."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from orchestra.contract.dataset import Dataset

DATA_WAIT, SAVE_WAIT = "data_wait_s", "save_wait_s"


def tokens_in_a_row(dataset: Dataset) -> int | None:
    """Only a column like that of `token_rows` is known to hold tokens."""
    shape, kind = dataset.shapes.get("tokens", ()), dataset.dtypes.get("tokens", "")
    return shape[0] if len(shape) == 1 and kind.startswith(("int", "uint")) else None


class Meter:
    """`peak_rows_per_s` is the rate at which the group's devices would be fully used."""

    def __init__(
        self,
        step: int,
        batch_size: int,
        length: int | None,
        peak_rows_per_s: float | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._batch_size, self._length, self._peak = batch_size, length, peak_rows_per_s
        self._clock = clock
        self._waits = {DATA_WAIT: 0.0, SAVE_WAIT: 0.0}
        self.restart(step)

    def restart(self, step: int) -> None:
        """Leave the time so far out of the next rate. The waits are kept."""
        self._step, self._since = step, self._clock()

    @contextmanager
    def waiting(self, kind: str) -> Iterator[None]:
        started = self._clock()
        yield
        self._waits[kind] += self._clock() - started

    def read(self, step: int) -> dict[str, float]:
        """The figures since the last reading."""
        rate = (step - self._step) * self._batch_size / (self._clock() - self._since)
        figures = {"rows_per_s": rate}
        if self._length:
            figures["tokens_per_s"] = rate * self._length
        if self._peak:
            figures["mfu"] = rate / self._peak
        figures |= {kind: round(seconds, 6) for kind, seconds in self._waits.items()}
        self._waits = dict.fromkeys(self._waits, 0.0)
        self.restart(step)
        return figures
