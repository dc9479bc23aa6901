"""Telling a stuck rank from those that wait for it."""

from orchestra.training.messages import Beat, Stage

_LONG_STAGES = (Stage.SETUP, Stage.CONNECT, Stage.SAVE, Stage.EVALUATE)
_LONG_FACTOR = 10
_LONG_FLOOR_S = 60.0
_COMPILE_FLOOR_S = 1800.0
_SILENCE_FLOOR_S = 3.0
_CONNECT_SHARE, _CONNECT_FLOOR_S = 0.4, 10.0
_LONGEST_TICK_S = 1.0


class Watchdog:
    def __init__(self, timeout_s: float, compiles: bool = False, workers: int = 0) -> None:
        self.beats: dict[int, Beat] = {}
        self._timeout_s, self._workers = timeout_s, workers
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
        unheard = [rank for rank in range(self._workers) if rank not in self.beats]
        stages = [beat.stage for beat in self.beats.values()]
        if not unheard and set(stages) == {Stage.CONNECT}:
            limit_s = max(_CONNECT_SHARE * self._timeout_s, _CONNECT_FLOOR_S)
        elif unheard or any(b.stage in _LONG_STAGES or not b.warm for b in self.beats.values()):
            limit_s = self.long_s
        else:  # Beats come a few times a second, so a shorter stillness means nothing.
            limit_s = max(self._timeout_s, 1.5)
        if self.still_s <= limit_s:
            return None
        if len(stages) == 1 and not unheard:  # It can be waiting only for its own device.
            return list(self.beats)
        waiting = Stage.WAIT, Stage.CONNECT
        return unheard or sorted(r for r, beat in self.beats.items() if beat.stage not in waiting)
