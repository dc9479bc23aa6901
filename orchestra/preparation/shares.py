"""What a user should know of a mixture before it is trained on."""

import logging

from orchestra.blocks.loader import mixed_order
from orchestra.blocks.manifest import Manifest
from orchestra.config.mix import WEIGHT, history, weight_at
from orchestra.config.schema import Config

log = logging.getLogger(__name__)
_NAMED = 8
_MANY_PASSES = 4
"""Up to about here, repeated text is nearly as good as new (Muennighoff et al., 2023)."""


def announce_shares(manifest: Manifest, config: Config, step: int, steps: int) -> None:
    """For the steps after `step`, of a run of `steps`."""
    if not config.mix or step >= steps:
        return
    order, names = mixed_order(manifest, config), [part.name for part in manifest.mix]
    shares = dict(zip(names, order.quotas.period(step + 1).shares.tolist(), strict=True))
    log.info("Shares from step %s: %s.", f"{step + 1:,}", _largest(shares, "{} {:.3g}%", 100))

    weights = {name: weight_at(history(config.mix[name][WEIGHT]), step + 1) for name in names}
    if any(weights.values()) and (unset := [name for name in names if weights[name] is None]):
        log.warning(
            "%s has no weight, so it weighs its %s rows, against the others' weights. If that is "
            "not meant, set mix.%s.weight.",
            unset[0],
            f"{order.sizes[names.index(unset[0])]:,}",
            unset[0],
        )
    passes = (order.quotas.rows(steps) / order.sizes.clip(min=1)).tolist()
    most = max(_MANY_PASSES, 2 * (config.train.epochs or 0))
    if repeated := {name: own for name, own in zip(names, passes, strict=True) if own > most}:
        log.warning(
            "By the run's end, sources will have been repeated many times: %s. A model may learn "
            "such rows by heart. Lower their weights, or add input.",
            _largest(repeated, "{} {:,.0f} passes"),
        )


def _largest(values: dict[str, float], form: str, scale: float = 1) -> str:
    ranked = sorted(values, key=values.__getitem__, reverse=True)
    more = f", and {len(ranked) - _NAMED:,} more" if len(ranked) > _NAMED else ""
    return ", ".join(form.format(name, values[name] * scale) for name in ranked[:_NAMED]) + more
