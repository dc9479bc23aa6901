"""A mixture's books: what each source has given, and when the weights changed."""

from typing import Any

from orchestra.blocks.loader import mixed_order
from orchestra.blocks.manifest import Manifest
from orchestra.config.schema import Config
from orchestra.runs.journal import Journal, Record, mix_changes
from orchestra.runs.record import RunRecord

_FEW_SOURCES = 20


class MixProgress:
    def __init__(
        self, manifest: Manifest, config: Config, record: RunRecord, journal: Journal
    ) -> None:
        order = mixed_order(manifest, config)
        self._names = [part.name for part in manifest.mix]
        self._quotas, self._sizes, self._journal = order.quotas, order.sizes.tolist(), journal
        self._last, self._every = record.steps, config.eval.every
        self._ahead = [p for p in self._quotas.periods[1:] if p.steps.start > record.first_step]

    def weights(self, step: int) -> dict[str, float]:
        return dict(zip(self._names, self._quotas.period(step).shares.tolist(), strict=True))

    def at(self, step: int) -> dict[str, Any]:
        counts, weights = self._quotas.rows(step).tolist(), self.weights(step)
        return {
            name: {"rows": rows, "passes": rows / size if size else 0.0, "weight": weights[name]}
            for name, rows, size in zip(self._names, counts, self._sizes, strict=True)
        }

    def added_to(self, record: Record) -> Record:
        """Many sources would swell the journal, so they are counted only beside evaluations."""
        step = record["step"]
        is_evaluated = step == self._last or (self._every and step % self._every == 0)
        is_due = is_evaluated or len(self._names) <= _FEW_SOURCES
        return record | {"mix": self.at(step)} if is_due else record

    def reach(self, step: int) -> None:
        while self._ahead and (start := self._ahead[0].steps.start) <= step:
            del self._ahead[0]
            weights, before = self.weights(start), self._quotas.rows(start - 1)
            changes = mix_changes(self._journal.events)
            known = (one["weights"] for one in changes if one["step"] == start)
            # Sources that joined later have no weight at this step.
            if not any(_positive(one) == _positive(weights) for one in known):
                added = [
                    n
                    for n, rows in zip(self._names, before, strict=True)
                    if weights[n] and not rows
                ]
                self._journal.event("mix_changed", step=start, weights=weights, added=added)


def _positive(weights: dict[str, float]) -> dict[str, float]:
    return {name: weight for name, weight in weights.items() if weight}
