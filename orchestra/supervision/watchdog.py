"""Telling a stuck rank from those that wait for it."""

from orchestra.training.messages import Beat, Stage

_LONG_STAGES = (Stage.SETUP, Stage.SAVE, Stage.EVALUATE)
_LONG_FACTOR = 10
_LONG_FLOOR_S = 60.0
_COMPILE_FLOOR_S = 1800.0
_SILENCE_FLOOR_S = 3.0
_LONGEST_TICK_S = 1.0


class Watchdog:
    def __init__(self, timeout_s: float, compiles: bool = False) -> None:
        self.beats: dict[int, Beat] = {}
        self._timeout_s = timeout_s
        self.long_s = max(_LONG_FACTOR * timeout_s, _COMPILE_FLOOR_S if compiles else _LONG_FLOOR_S)
        self.silence_limit_s = max(timeout_s, _SILENCE_FLOOR_S)
        self._clock = self._moved = 0.0
        self._heard: dict[int, float] = {}

    def pass_time(self, seconds: float) -> None:
        """Time for which the driver was itself busy or suspended is held against no rank."""
        self._clock += min(seconds, _LONGEST_TICK_S)

    def hear(self, rank: int, beat: Beat) -> None:
        if rank not in self.beats or beat.ticks != self.beats[rank].ticks:
            self._moved = self._clock
        self.beats[rank], self._heard[rank] = beat, self._clock

    def silence_s(self, rank: int) -> float:
        return self._clock - self._heard.get(rank, 0.0)

    @property
    def still_s(self) -> float:
        return self._clock - self._moved

    def stuck(self) -> list[int] | None:
        """None while all is well. An empty list if every rank is waiting for another."""
        if silent := [rank for rank in self.beats if self.silence_s(rank) > self.silence_limit_s]:
            return silent
        busy = {rank: beat for rank, beat in self.beats.items() if beat.stage is not Stage.WAIT}
        slow = any(beat.stage in _LONG_STAGES or not beat.warm for beat in self.beats.values())
        # Beats come a few times a second, so a shorter stillness means nothing.
        if not self.beats or self.still_s <= (self.long_s if slow else max(self._timeout_s, 1.5)):
            return None
        return sorted(busy)
