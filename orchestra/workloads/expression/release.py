"""BERT under the names and config of transformers' `BertForMaskedLM`.

The Performer has no such counterpart, and keeps its own names.
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from orchestra import Config, Dataset
from orchestra.workloads.expression.tokens import FIRST_GENE, PAD, RANK_MASK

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


def released_weights(config: Config, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    if config.data.encoding == "bins":
        return weights
    return _renamed(weights, _names(config.model.layers))


def own_weights(config: Config, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """A run's weights already have their own names, and keep them."""
    return _renamed(weights, {theirs: own for own, theirs in _names(config.model.layers).items()})


def released_config(config: Config, dataset: Dataset) -> dict[str, Any]:
    if config.data.encoding == "bins":
        return {}
    model = config.model
    return {
        "model_type": "bert",
        "architectures": ["BertForMaskedLM"],
        "vocab_size": len(dataset.metadata["genes"]) + FIRST_GENE,
        "max_position_embeddings": dataset.shapes["tokens"][0],
        "hidden_size": model.width,
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.heads,
        "intermediate_size": model.feed_forward_width,
        "hidden_act": "relu",
        "hidden_dropout_prob": model.dropout,
        "attention_probs_dropout_prob": model.dropout,
        "layer_norm_eps": 1e-12,
        "type_vocab_size": 2,
        "tie_word_embeddings": True,
        "pad_token_id": PAD,
        "mask_token_id": RANK_MASK,
        "first_gene_token_id": FIRST_GENE,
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
