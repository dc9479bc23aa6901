"""What the report keeps of a run's metrics. Its size does not depend on the run's length."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence

from orchestra.runs.journal import SPLITS, Record, is_number, scalars
from orchestra.runs.report.curve import Curve, Point

BASELINE = "baselines/"
_TRAINING_CURVES = ("loss", "lr", "grad_norm", "rows_per_s", "tokens_per_s", "mfu")
_WAITS = ("data_wait_s", "save_wait_s")
_MOST_HELD_OUT_CURVES = 16


class History:
    def __init__(self, events: Sequence[Record], records: Iterable[Record] = ()) -> None:
        self.events = events
        self.curves: dict[str, dict[str, Curve]] = {split: {} for split in SPLITS}
        self.latest: dict[str, Record] = {}
        self.seconds: dict[str, float] = defaultdict(float)
        """Spent in `data_wait_s`, in `save_wait_s` and in `evaluation_s`."""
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
        self.latest[record["split"]] = record
        if record["split"] == "train":
            self._add_training(record)
        else:
            self._add_held_out(record)

    def _add_training(self, record: Record) -> None:
        for name in _TRAINING_CURVES:
            if name in record and is_number(record[name]):
                self._extend(name, record, record[name])
        for name in _WAITS:
            if is_number(value := record.get(name)):
                self.seconds[name] += value

    def _add_held_out(self, record: Record) -> None:
        curves = self.curves["valid"]
        for name, value in sorted(scalars(record), key=lambda item: _rank(item[0])):
            has_room = name == "loss" or len(curves) < _MOST_HELD_OUT_CURVES
            if name != "rows" and (name in curves or has_room):
                self._extend(name, record, value)
        # An evaluation follows its checkpoint, or the loading of it.
        index = bisect_right(self.events, record["time"], key=lambda event: event["time"])
        for event in map(self.events.__getitem__, reversed(range(index)[-1000:])):
            if event["event"] in ("checkpoint", "model_built"):
                self.seconds["evaluation_s"] += record["time"] - event["time"]
                break

    def _extend(self, name: str, record: Record, value: float) -> None:
        curves = self.curves[record["split"]]
        if name in curves:
            curves[name].add(record["step"], record["time"], value)
        else:
            curves[name] = Curve(Point(record["step"], record["time"], value))


def _rank(name: str) -> int:
    """Baselines and overall figures come before those of each class."""
    return 0 if name.startswith(BASELINE) else name.count("/")
