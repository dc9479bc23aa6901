"""What the report keeps of a run's metrics. Its size does not depend on the run's length."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence

from orchestra.runs.journal import MIX_SINCE, SPLITS, Record, is_number, note_latest, scalars
from orchestra.runs.mixture import mix_of, without_mix
from orchestra.runs.report.curve import Curve, Point

BASELINE = "baselines/"
_TRAINING_CURVES = ("loss", "lr", "grad_norm", "rows_per_s", "tokens_per_s", "mfu")
_WAITS = ("data_wait_s", "save_wait_s")
_MOST_HELD_OUT_CURVES = 16
_FIRST_SOURCES, _MOST_SOURCES = 6, 8
"""Of a mixture, the heaviest have curves. Room is left for some that are added later."""


class History:
    def __init__(self, events: Sequence[Record], records: Iterable[Record] = ()) -> None:
        self.events = events
        self.curves: dict[str, dict[str, Curve]] = {split: {} for split in SPLITS}
        self.latest: dict[str, Record] = {}
        self.seconds: dict[str, float] = defaultdict(float)
        """Spent in `data_wait_s`, in `save_wait_s` and in `evaluation_s`."""
        self.sources: dict[str, dict[str, Curve]] = {}
        """The `weight` and held-out `loss` of each."""
        self.comparable: Curve | None = None
        """The held-out loss since the weights last changed."""
        self._seen: set[str] = set()
        for record in records:
            self.add(record)

    @property
    def step(self) -> int:
        return max(map(self.last_step, SPLITS))

    def last_step(self, split: str) -> int:
        return int(self.latest[split]["step"]) if split in self.latest else 0

    def add(self, record: Record) -> None:
        """A step that is here already is passed over."""
        if record["step"] <= self.last_step(record["split"]):
            return
        if record["split"] == "train":
            self._add_training(record)
        else:
            self._add_held_out(record)
        note_latest(self.latest, record)

    def _add_training(self, record: Record) -> None:
        for name in _TRAINING_CURVES:
            if name in record and is_number(record[name]):
                self._extend(name, record, record[name])
        for name in _WAITS:
            if is_number(value := record.get(name)):
                self.seconds[name] += value
        if "mix" in record:
            self._add_weights(record)

    def _add_weights(self, record: Record) -> None:
        mix = mix_of(record)
        unseen = ((name, own.get("weight")) for name, own in mix.items() if name not in self._seen)
        new = {name: weight for name, weight in unseen if is_number(weight) and weight}
        self._seen.update(new)
        most = _MOST_SOURCES if self.sources or len(new) <= _MOST_SOURCES else _FIRST_SOURCES
        for name in sorted(new, key=lambda name: -new[name])[: most - len(self.sources)]:
            self.sources[name] = {}
        self._extend_sources("weight", record)

    def _extend_sources(self, figure: str, record: Record) -> None:
        mix = mix_of(record)
        for name, curves in self.sources.items():
            if is_number(value := mix.get(name, {}).get(figure)):
                curves[figure] = _extended(curves.get(figure), record, value)

    def _add_held_out(self, record: Record) -> None:
        curves = self.curves["valid"]
        for name, value in sorted(scalars(without_mix(record)), key=lambda item: _rank(item[0])):
            has_room = name == "loss" or len(curves) < _MOST_HELD_OUT_CURVES
            if name not in ("rows", MIX_SINCE) and (name in curves or has_room):
                self._extend(name, record, value)
        self._extend_sources("loss", record)
        if record.get(MIX_SINCE) != self.latest.get("valid", {}).get(MIX_SINCE):
            self.comparable = None
        if is_number(loss := record.get("loss")):
            self.comparable = _extended(self.comparable, record, loss)
        # An evaluation follows its checkpoint, or the loading of it.
        index = bisect_right(self.events, record["time"], key=lambda event: event["time"])
        for event in map(self.events.__getitem__, reversed(range(index)[-1000:])):
            if event["event"] in ("checkpoint", "model_built"):
                self.seconds["evaluation_s"] += record["time"] - event["time"]
                break

    def _extend(self, name: str, record: Record, value: float) -> None:
        curves = self.curves[record["split"]]
        curves[name] = _extended(curves.get(name), record, value)


def _extended(curve: Curve | None, record: Record, value: float) -> Curve:
    if curve is None:
        return Curve(Point(record["step"], record["time"], value))
    curve.add(record["step"], record["time"], value)
    return curve


def _rank(name: str) -> int:
    """Baselines and overall figures come before those of each class."""
    return 0 if name.startswith(BASELINE) else name.count("/")
