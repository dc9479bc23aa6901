"""A run on one clock, which stands still between its commands."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate, pairwise

from orchestra.runs.report.history import History
from orchestra.runs.summary import command_spans

PREPARING, STARTING = "Checks and data", "Starting workers"
TRAINING, RECOVERING = "Training", "Recovering from faults"
_BEGINS = {"started": PREPARING, "group_started": STARTING, "model_built": TRAINING}


class Timeline:
    def __init__(self, history: History) -> None:
        self._history = history
        self._spans = command_spans(history.events, history.latest)
        self._offsets = [0.0, *accumulate(end - start for start, end in self._spans)]

    @property
    def length_s(self) -> float:
        return self._offsets[-1]

    def elapsed(self, time: float) -> float:
        """Seconds of work up to that Unix time."""
        index = bisect_right(self._spans, time, key=lambda span: span[0]) - 1
        if index < 0:
            return 0.0
        start, end = self._spans[index]
        return self._offsets[index] + min(time, end) - start

    def phases(self) -> list[tuple[str, float, float]]:
        """Each one's name, start and end. Together they cover the whole run."""
        changes = [(0.0, PREPARING)]
        for time, name in self._changes():
            if name != changes[-1][1]:
                changes.append((max(self.elapsed(time), changes[-1][0]), name))
        return [
            (name, start, end)
            for (start, name), (end, _) in pairwise([*changes, (self.length_s, "")])
            if end > start
        ]

    def time_spent(self) -> dict[str, float]:
        """Seconds by purpose, which add up to the run's length."""
        phases = dict.fromkeys((PREPARING, STARTING, RECOVERING, TRAINING), 0.0)
        for name, start, end in self.phases():
            phases[name] += end - start
        events, seconds = self._history.events, self._history.seconds
        kept_s = next((e["train_s"] for e in reversed(events) if "train_s" in e), 0.0)
        measured = {
            "Training steps": kept_s,
            **{name: phases[name] for name in (PREPARING, STARTING, RECOVERING)},
            "Evaluation": seconds["evaluation_s"],
            "Waiting for data": seconds["data_wait_s"],
            "Waiting for checkpoints": seconds["save_wait_s"],
        }
        # A recovery includes steps that are made again, and their waits. The last parts give way.
        spent, left = {}, self.length_s
        for name, part in {**measured, "Other": left}.items():
            spent[name] = min(max(0.0, part), left)
            left -= spent[name]
        return spent

    def _changes(self) -> Iterator[tuple[float, str]]:
        """A fault's recovery lasts until the run has passed the step that it had reached."""
        recovering = False
        for event in self._history.events:
            name = event["event"]
            if name == "fault" and "since" in event:
                recovering = True
                yield event["since"], RECOVERING
            elif recovering and name in ("recovered", "ended"):
                recovering = False
                yield event["time"], TRAINING
            elif name in _BEGINS and not recovering:
                yield event.get("since") or event["time"], _BEGINS[name]
