"""A mixture's figures for each source, as the journal and the summary have them."""

from collections.abc import Mapping
from typing import Any

from orchestra.runs.journal import Record, is_number

_UNTRAINED: Record = {"rows": 0, "passes": 0.0, "weight": None}
_UNJUDGED: Record = {"loss": None, "baselines": {}}


def mix_of(record: Mapping[str, Any] | None) -> dict[str, Record]:
    """Nothing for a metric of the workload's own that has the same name."""
    mix = (record or {}).get("mix")
    is_mix = isinstance(mix, dict) and all(isinstance(one, dict) for one in mix.values())
    return mix if mix and is_mix else {}


def without_mix(record: Mapping[str, Any]) -> Record:
    return {key: value for key, value in record.items() if key != "mix" or not mix_of(record)}


def sources(latest: Mapping[str, Record]) -> dict[str, Record]:
    """The summary's `mix`, from each split's last record."""
    trained, held_out = mix_of(latest.get("train")), mix_of(latest.get("valid"))
    return {
        name: {
            **{
                key: value if is_number(value := trained.get(name, {}).get(key)) else default
                for key, default in _UNTRAINED.items()
            },
            "valid": _UNJUDGED | held_out[name] if name in held_out else None,
        }
        for name in trained | held_out
    }


def lowest_baseline(figures: Mapping[str, Any]) -> tuple[str, float] | None:
    given = figures.get("baselines")
    found = [one for one in given.items() if is_number(one[1])] if isinstance(given, dict) else []
    return min(found, key=lambda baseline: baseline[1], default=None)


def beats_baselines(figures: Mapping[str, Any]) -> bool | None:
    """None if it has none."""
    best = lowest_baseline(figures)
    return best and is_number(loss := figures.get("loss")) and loss < best[1]


def by_rows(mix: Mapping[str, Record]) -> list[tuple[str, Record]]:
    """The most trained on first."""
    return sorted(mix.items(), key=lambda one: -one[1].get("rows", 0))


def share(weight: Any) -> str:
    """One in a million is not shown as 0."""
    if not is_number(weight):
        return "n/a"
    return f"{weight:.1%}" if weight >= 0.001 or not weight else f"{weight * 100:.2g}%"


def passes(count: object) -> str:
    if not is_number(count):
        return "n/a"
    return f"{count:,.2f}" if count >= 0.1 or not count else f"{count:.2g}"
