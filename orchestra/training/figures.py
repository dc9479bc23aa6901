"""From an evaluation's merged states to its record's figures. This does not import torch."""

import math
from collections.abc import Mapping
from typing import Any

from orchestra.contract.metrics import Mean, MetricState
from orchestra.training.messages import Measured


def figures(total: Measured, weights: Mapping[str, float] | None = None) -> dict[str, Any]:
    """In a mixture, a mean is that of the sources' by `weights`. The rest is of all rows."""
    found: dict[str, Any] = {"rows": total.rows}
    sources = {name: one for name, one in total.sources.items() if one.rows}
    shares = [(weights or {}).get(name, 0.0) for name in sources]
    found |= _computed(total.metrics, [one.metrics for one in sources.values()], shares)
    if total.baselines:
        own = [one.baselines for one in sources.values()]
        found["baselines"] = _computed(total.baselines, own, shares)
    return found | (
        {"mix": {name: figures(one) for name, one in sources.items()}} if sources else {}
    )


def _computed(
    pooled: Mapping[str, MetricState], sources: list[dict[str, MetricState]], shares: list[float]
) -> dict[str, Any]:
    found = {}
    for name, state in pooled.items():
        means = [
            (share, one.compute())
            for share, states in zip(shares, sources, strict=True)
            if isinstance(one := states.get(name), Mean) and one.arrays["count"]
        ]
        # If only sources with no weight hold anything out, they count alike.
        means = [pair for pair in means if pair[0]] or [(1.0, mean) for _, mean in means]
        total = math.fsum(share for share, _ in means)
        found[name] = (
            sum(share / total * mean for share, mean in means) if means else state.compute()
        )
    return found
