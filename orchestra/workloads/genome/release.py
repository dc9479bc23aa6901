"""Tensors under the names that the Hugging Face releases of HyenaDNA and Caduceus give them."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from orchestra import Config, ConfigError
from orchestra.workloads.genome.release_config import COMPLEMENTS

if TYPE_CHECKING:
    from torch import Tensor

_TABLE, _HEAD = "embeddings.word_embeddings.weight", "lm_head.weight"
_HYENA, _CADUCEUS = "hyena.backbone.", "caduceus.backbone."
_COMPLEMENT_MAPS = (
    f"{_CADUCEUS}embeddings.word_embeddings.complement_map",
    "lm_head.complement_map",
)
_TO_OWN = {
    # Caduceus-PS wraps its modules.
    r"\.submodule\.": ".",
    r"word_embeddings\.embedding\.": "word_embeddings.",
    r"^lm_head\.lm_head\.": "lm_head.",
    # A release may list a shared tensor under each of its names.
    r"implicit_filter\.[35]\.freq$": "implicit_filter.1.freq",
    r"mamba_rev\.(in_proj|out_proj)\.": r"mamba_fwd.\1.",
}


def released_weights(config: Config, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    if _TABLE not in weights:  # A subclass has wrapped the model.
        return weights
    model = config.model
    if model.architecture == "hyenadna":
        return _released_hyena(weights)
    if model.architecture == "caduceus-ph":
        return {_CADUCEUS + name: tensor for name, tensor in weights.items()}
    return _released_ps(weights, model.fused_add_norm)


def _released_hyena(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    released = {_HYENA + name: tensor for name, tensor in weights.items() if name != _HEAD}
    for name, tensor in list(released.items()):
        if name.endswith(".1.freq"):
            released |= {name.replace(".1.freq", f".{place}.freq"): tensor for place in "35"}
    return {**released, _HEAD: weights.get(_HEAD, weights[_TABLE])}


def _released_ps(weights: dict[str, Tensor], fused: bool) -> dict[str, Tensor]:
    import torch

    wrapped = "mixer" if fused else "mixer|norm|norm_f"
    released = dict.fromkeys(_COMPLEMENT_MAPS, torch.tensor(COMPLEMENTS))
    for name, tensor in weights.items():
        inner = re.sub(rf"\b({wrapped})\.", r"\1.submodule.", name)
        inner = inner.replace("word_embeddings.", "word_embeddings.embedding.")
        released[_CADUCEUS + inner] = tensor
    return released


def own_weights(config: Config, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """From a release's names. A run's weights already have their own, and keep them."""
    is_release = any(name.startswith((_HYENA, _CADUCEUS)) for name in weights)
    own = _from_release(weights) if is_release else dict(weights)
    if _TABLE not in own:
        return own
    is_hyena = config.model.architecture == "hyenadna"
    if is_hyena and not config.model.tie_head:
        own.setdefault(_HEAD, own[_TABLE])
    elif _HEAD in own and not own.pop(_HEAD).equal(own[_TABLE]):
        remedy = "Set model.tie_head=false" if is_hyena else "Use a Caduceus whose head is tied"
        raise ConfigError(f"The weights' {_HEAD} is not their token table. {remedy}.")
    return own


def _from_release(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    own: dict[str, Tensor] = {}
    for name, tensor in weights.items():
        if name in _COMPLEMENT_MAPS:
            if tensor.tolist() != COMPLEMENTS:
                raise ConfigError(
                    f"The release's {name} pairs other tokens than A with T and C with G, so bases "
                    "would be misread. Use a release with the original vocabulary."
                )
            continue
        key = _own_name(name)
        if key in own and not own[key].equal(tensor):
            raise ConfigError(
                f"The release has two different values for {key}, one under {name}. "
                "Use a release that shares them, as the published ones do."
            )
        own[key] = tensor
    return own


def _own_name(name: str) -> str:
    name = name.removeprefix(_HYENA).removeprefix(_CADUCEUS)
    for theirs, own in _TO_OWN.items():
        name = re.sub(theirs, own, name)
    return name
