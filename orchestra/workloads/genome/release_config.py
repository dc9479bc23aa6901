"""`config.json` as the Hugging Face releases of HyenaDNA and Caduceus have it, and Llama."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from orchestra import Config, ConfigError, Dataset
from orchestra.workloads.genome.settings import TRANSFORMERS
from orchestra.workloads.genome.tokens import LOGITS, MASK, PAD, VOCABULARY, A, T

logger = logging.getLogger(__name__)

COMPLEMENTS = [A + T - token if A <= token <= T else token for token in range(LOGITS)]
_RELEASED_SHIFT = 0.05
_RELEASE_LENGTH = 1024
"""Stands for `data.length`, which a release does not record."""

# With another value for any of these, the same weights would compute another function.
_HYENA_FIXED = {
    "emb_dim": 5,
    "num_inner_mlps": 2,
    "hyena_order": 2,
    "short_filter_order": 3,
    "use_bias": True,
    "layer_norm_epsilon": 1e-5,
}
_CADUCEUS_FIXED = {
    "bidirectional": True,
    "bidirectional_strategy": "add",
    "bidirectional_weight_tie": True,
    "rms_norm": True,
    "norm_epsilon": 1e-5,
}
_SCAN_FIXED = {"d_conv": 4, "expand": 2, "conv_bias": True, "bias": False}
_TRANSFORMER_FIXED = {
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "attention_bias": False,
    "mlp_bias": False,
    "tie_word_embeddings": False,
}
# These only shape training.
_HYENA_TRAINING = {
    "activation_freq": 10,
    "train_freq": True,
    "hyena_dropout": 0.0,
    "hyena_filter_dropout": 0.0,
    "initializer_range": 0.02,
}
_CADUCEUS_TRAINING = {
    "residual_in_fp32": False,
    "initializer_cfg": {
        "initializer_range": 0.02,
        "rescale_prenorm_residual": True,
        "n_residuals_per_layer": 1,
    },
}
_SCAN_TRAINING = {
    "dt_min": 0.001,
    "dt_max": 0.1,
    "dt_init": "random",
    "dt_scale": 1.0,
    "dt_init_floor": 1e-4,
    "use_fast_path": True,
}


def released_config(config: Config, dataset: Dataset) -> dict[str, Any]:
    model = config.model
    if model.architecture in TRANSFORMERS:
        return _transformer_config(model, dataset.shapes.get("tokens", [config.data.length])[0])
    common = {"d_model": model.width, "n_layer": model.layers, "pad_vocab_size_multiple": 8}
    if model.architecture == "hyenadna":
        return common | _hyena_config(model, filter_reach(config, dataset))
    return common | _caduceus_config(model)


def filter_reach(config: Config, dataset: Dataset) -> int:
    """The rows of HyenaDNA's position tables. They grow when a later stage has longer rows."""
    stated: int | None = config.model.max_length
    # A release has no rows of its own, and may be given any.
    (length,) = dataset.shapes.get("tokens", (stated or config.data.length,))
    return stated if stated and stated >= length else length + 2


def _transformer_config(model: Any, length: int) -> dict[str, Any]:
    return {
        "model_type": "llama" if model.is_causal else "eurobert",
        "architectures": ["LlamaForCausalLM" if model.is_causal else "EuroBertForMaskedLM"],
        "vocab_size": LOGITS,
        "vocabulary": list(VOCABULARY),
        "hidden_size": model.width,
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.head_count,
        "intermediate_size": model.inner_width,
        "max_position_embeddings": length,
        "rope_theta": model.rope_theta,
        "pad_token_id": PAD,
        "mask_token_id": MASK,
        "bos_token_id": None,
        "eos_token_id": None,
        **_TRANSFORMER_FIXED,
    }


def _hyena_config(model: Any, max_length: int) -> dict[str, Any]:
    shift = {} if model.filter_shift == _RELEASED_SHIFT else {"filter_shift": model.filter_shift}
    if shift:
        logger.warning(
            f"The Hugging Face code fixes the filters' shift at {_RELEASED_SHIFT}, so with "
            f"model.filter_shift={model.filter_shift} only Orchestra gives this model's outputs."
        )
    return {
        "model_type": "hyenadna",
        "architectures": ["HyenaDNAForCausalLM"],
        "vocab_size": len(VOCABULARY),
        "pad_token_id": PAD,
        "d_inner": 4 * model.width,
        "max_seq_len": max_length,
        "filter_order": model.filter_width,
        "embed_dropout": model.dropout,
        "tie_word_embeddings": False,
        **_HYENA_FIXED,
        **_HYENA_TRAINING,
        **shift,
    }


def _caduceus_config(model: Any) -> dict[str, Any]:
    return {
        "model_type": "caduceus",
        "architectures": ["CaduceusForMaskedLM"],
        "vocab_size": LOGITS,
        "rcps": model.architecture == "caduceus-ps",
        "complement_map": {str(token): other for token, other in enumerate(COMPLEMENTS)},
        "fused_add_norm": model.fused_add_norm,
        "ssm_cfg": {
            "d_state": model.state_size,
            "dt_rank": "auto",
            **_SCAN_FIXED,
            **_SCAN_TRAINING,
        },
        **_CADUCEUS_FIXED,
        **_CADUCEUS_TRAINING,
    }


def own_settings(released: Mapping[str, Any]) -> dict[str, Any]:
    kind = released.get("model_type")
    if kind in ("llama", "eurobert"):
        return _transformer_settings(released)
    if kind not in ("hyenadna", "caduceus"):
        return {}
    _require_our_tokens(released)
    width, layers = _size(released, "d_model"), _size(released, "n_layer")
    settings = (_hyena_settings if kind == "hyenadna" else _caduceus_settings)(released, width)
    return {"model.width": width, "model.layers": layers, **settings}


def _transformer_settings(released: Mapping[str, Any]) -> dict[str, Any]:
    """Of one that was exported, and perhaps trained on in transformers."""
    if released.get("vocabulary") != list(VOCABULARY):
        raise ConfigError(
            f"it does not say that its tokens are {' '.join(VOCABULARY)}, so bases would be "
            'misread. If they are, list them under "vocabulary".'
        )
    for name in released.get("architectures") or ():
        if not name.endswith(("CausalLM", "MaskedLM")):
            raise ConfigError(
                f"it is a {name}, which does not predict bases. Give the pretrained model, or a "
                "tuned one as `orchestra export` wrote it."
            )
    width, heads = _size(released, "hidden_size"), _size(released, "num_attention_heads")
    rotation = released.get("rope_parameters") or released.get("rope_scaling") or {}
    sizes = {"num_key_value_heads": heads, "head_dim": width // heads}
    _require({**released, **rotation}, _TRANSFORMER_FIXED | sizes | {"rope_type": "default"})
    return {
        "data.length": _size(released, "max_position_embeddings"),
        "model.architecture": "llama" if released["model_type"] == "llama" else "encoder",
        "model.width": width,
        "model.layers": _size(released, "num_hidden_layers"),
        "model.heads": heads,
        "model.feed_forward_width": _size(released, "intermediate_size"),
        "model.rope_theta": {**released, **rotation}.get("rope_theta", 10000.0),
    }


def _hyena_settings(released: Mapping[str, Any], width: int) -> dict[str, Any]:
    _require(released, {**_HYENA_FIXED, "d_inner": 4 * width})
    max_length = _size(released, "max_seq_len")
    return {
        "data.length": min(_RELEASE_LENGTH, max(2, max_length - 2)),
        "model.architecture": "hyenadna",
        "model.max_length": max_length,
        "model.filter_width": released.get("filter_order", 64),
        "model.filter_shift": released.get("filter_shift", _RELEASED_SHIFT),
        "model.dropout": released.get("embed_dropout", 0.1),
        "model.tie_head": released.get("tie_word_embeddings", False),
    }


def _caduceus_settings(released: Mapping[str, Any], width: int) -> dict[str, Any]:
    scan = released.get("ssm_cfg") or {}
    _require(released, _CADUCEUS_FIXED)
    _require(scan, _SCAN_FIXED)
    if scan.get("dt_rank") != "auto":
        _require(scan, {"dt_rank": math.ceil(width / 16)})
    return {
        "data.length": _RELEASE_LENGTH,
        "model.architecture": "caduceus-ps" if released.get("rcps") else "caduceus-ph",
        "model.state_size": scan.get("d_state", 16),
        "model.fused_add_norm": released.get("fused_add_norm", True),
        "model.dropout": 0.0,
    }


def _require_our_tokens(released: Mapping[str, Any]) -> None:
    complements = released.get("complement_map") or {}
    agrees = {
        "vocab_size": released.get("vocab_size", LOGITS) in (len(VOCABULARY), LOGITS),
        "pad_token_id": released.get("pad_token_id") in (None, PAD),
        "complement_map": all(
            complements.get(str(token), other) == other for token, other in enumerate(COMPLEMENTS)
        ),
    }
    for key in (key for key, agreed in agrees.items() if not agreed):
        raise ConfigError(
            f"{key}={released[key]} shows that its tokens are not {' '.join(VOCABULARY)}, so "
            "bases would be misread. Use a release with the original vocabulary."
        )


def _require(released: Mapping[str, Any], fixed: Mapping[str, Any]) -> None:
    for key, value in fixed.items():
        if released.get(key) not in (None, value):
            raise ConfigError(
                f"{key}={released[key]} is not supported. Use a release with {key}={value}."
            )


def _size(released: Mapping[str, Any], key: str) -> int:
    if not isinstance(size := released.get(key), int) or size < 1:
        raise ConfigError(f"{key} is missing, or is not a size. Download the release again.")
    return size
