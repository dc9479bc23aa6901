"""The settings in which several runs differ."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

_OF_EVERY_RUN = ("run.name", "run.storage")
_LAST = (
    "cluster.",
    "log.",
    "eval.",
    "checkpoint.",
    "run.time_limit",
    "optim.decay_steps",
    "optim.min_lr",
)
"""They say little about a run, or follow from another setting."""


def spelled_out(settings: Mapping[str, Any]) -> dict[str, Any]:
    """With `mix.NAME.key` in place of `mix`."""
    flat = dict(settings)
    for name, part in flat.pop("mix").items() if isinstance(flat.get("mix"), dict) else ():
        for key, value in part.items() if isinstance(part, dict) else [("path", part)]:
            flat[f"mix.{name}.{key}"] = value
    return flat


def differences(of_runs: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Each run's own values, of the keys on which those that have them do not agree.

    A key of another workload or release is no difference, but a part of a mixture is.
    """
    flat = [spelled_out(settings) for settings in of_runs]
    seen: dict[str, set[str]] = {}
    for own in flat:
        for key, value in own.items():
            seen.setdefault(key, set()).add(json.dumps(value, sort_keys=True))
    for key in (key for key in seen if key.startswith("mix.")):
        seen[key].update("null" for own in flat if own and key not in own)
    keys = [key for key, values in seen.items() if len(values) > 1 and key not in _OF_EVERY_RUN]
    keys.sort(key=lambda key: key.startswith(_LAST))
    return [{key: own[key] for key in keys if key in own} for own in flat]


def as_arguments(settings: Mapping[str, Any], most: int) -> list[str]:
    """`key=value` for the first few, and how many more there are."""
    shown = [
        f"{key}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
        for key, value in list(settings.items())[:most]
    ]
    return shown + [f"and {len(settings) - most:,} more"] * (len(settings) > most)
