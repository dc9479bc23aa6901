"""BERT under the names and config of transformers' `BertForMaskedLM`.

The Performer has no such counterpart, and keeps its own names.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from orchestra import Config, ConfigError, Dataset
from orchestra.workloads.expression.tokens import PAD, RANK_MASK, first_gene

if TYPE_CHECKING:
    from torch import Tensor

_IN_LAYER = {
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "attention_output": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "expand": "intermediate.dense",
    "contract": "output.dense",
    "mlp_norm": "output.LayerNorm",
}
_OUTSIDE = {
    "tokens": "bert.embeddings.word_embeddings",
    "positions": "bert.embeddings.position_embeddings",
    "segments": "bert.embeddings.token_type_embeddings",
    "norm": "bert.embeddings.LayerNorm",
    "head": "cls.predictions.transform.dense",
    "head_norm": "cls.predictions.transform.LayerNorm",
    "head_bias": "cls.predictions.bias",
}
_FIXED = {
    "hidden_act": "relu",
    "layer_norm_eps": 1e-12,
    "position_embedding_type": "absolute",
    "type_vocab_size": 2,
    "tie_word_embeddings": True,
    "pad_token_id": PAD,
}
_SIZES = {
    "data.length": "max_position_embeddings",
    "model.width": "hidden_size",
    "model.layers": "num_hidden_layers",
    "model.heads": "num_attention_heads",
    "model.feed_forward_width": "intermediate_size",
}
# Older transformers stored these too.
_TIED = {
    "cls.predictions.decoder.weight": "tokens.weight",
    "cls.predictions.decoder.bias": "head_bias",
}
_COUNTER = "bert.embeddings.position_ids"


def released_weights(config: Config, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    if config.data.encoding == "bins":
        return weights
    return _renamed(weights, _names(config.model.layers))


def own_weights(config: Config, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """A run's weights already have their own names, and keep them."""
    own = _renamed(weights, {theirs: own for own, theirs in _names(config.model.layers).items()})
    for copy, name in _TIED.items():
        if copy in own and own.setdefault(name, own[copy]).equal(own[copy]):
            del own[copy]
    own.pop(_COUNTER, None)
    return own


def own_settings(released: Mapping[str, Any]) -> dict[str, Any]:
    """Of BERTs, only Geneformer has ReLU."""
    if released.get("model_type") != "bert" or released.get("hidden_act") != "relu":
        return {}
    for key, value in (_FIXED | {"architectures": ["BertForMaskedLM"]}).items():
        if released.get(key) not in (None, value):
            raise ConfigError(
                f"{key}={released[key]} is not supported. Use one with {key}={value}."
            )
    for key in *_SIZES.values(), "vocab_size":
        if type(released.get(key)) is not int:
            raise ConfigError(f"{key} is missing, or is not a size. Download the release again.")
    sizes = {name: released[key] for name, key in _SIZES.items()}
    return sizes | {
        "data.encoding": "ranks",
        "model.dropout": released.get("hidden_dropout_prob", 0.1),
    }


def own_dataset(released: Mapping[str, Any], read: Callable[[str], bytes | None]) -> Dataset:
    from orchestra.workloads.expression.dictionaries import release_metadata

    shapes = {"tokens": (released["max_position_embeddings"],), "length": ()}
    metadata = release_metadata(released["vocab_size"], read)
    return Dataset(shapes, {"tokens": "int32", "length": "int32"}, metadata=metadata)


def released_config(config: Config, dataset: Dataset) -> dict[str, Any]:
    if config.data.encoding == "bins":
        return {}
    model = config.model
    return {
        "model_type": "bert",
        "architectures": ["BertForMaskedLM"],
        "vocab_size": len(dataset.metadata["genes"]) + first_gene(dataset.metadata),
        "max_position_embeddings": dataset.shapes["tokens"][0],
        "hidden_size": model.width,
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.heads,
        "intermediate_size": model.feed_forward_width,
        "hidden_dropout_prob": model.dropout,
        "attention_probs_dropout_prob": model.dropout,
        **_FIXED,
        "mask_token_id": RANK_MASK,
        "first_gene_token_id": first_gene(dataset.metadata),
    }


def _names(layers: int) -> dict[str, str]:
    return _OUTSIDE | {
        f"layers.{layer}.{own}": f"bert.encoder.layer.{layer}.{theirs}"
        for layer in range(layers)
        for own, theirs in _IN_LAYER.items()
    }


def _renamed(weights: dict[str, Tensor], names: dict[str, str]) -> dict[str, Tensor]:
    """`names` maps whole tensors, or the modules that hold a weight and a bias."""

    def rename(name: str) -> str:
        module = re.sub(r"\.(weight|bias)$", "", name)
        return names.get(name) or names.get(module, module) + name.removeprefix(module)

    return {rename(name): tensor for name, tensor in weights.items()}
