"""To and from the files of transformers' `Wav2Vec2ForPreTraining` and `Wav2Vec2ForCTC`."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from orchestra import Config, ConfigError, Dataset, Head, InputError, StockForm
from orchestra.workloads.audio.settings import CODE_GROUPS, AudioData, AudioModel

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger(__name__)

_PRETRAINING, _CTC = "Wav2Vec2ForPreTraining", "Wav2Vec2ForCTC"
_ROW_SAMPLES, _ROWS_AT_ONCE = 250_000, 4
_SIZES = {
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "feed_forward_width": "intermediate_size",
    "codes": "num_codevectors_per_group",
    "code_width": "codevector_dim",
}
# With another value for any of these, the same weights would compute another function.
_FIXED = {
    "conv_kernel": [10, 3, 3, 3, 3, 2, 2],
    "conv_stride": [5, 2, 2, 2, 2, 2, 2],
    "feat_extract_activation": "gelu",
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-5,
    "num_codevector_groups": CODE_GROUPS,
    "num_conv_pos_embeddings": 128,
    "add_adapter": False,
    "adapter_attn_dim": None,
}
_NEWER_NAMES = {
    "parametrizations.weight.original0": "weight_g",
    "parametrizations.weight.original1": "weight_v",
}
_MASK = "wav2vec2.masked_spec_embed"
_INPUTS = """\
import soundfile

samples, rate = soundfile.read("speech.wav")  # One channel, at {rate:,} Hz.
extractor = transformers.AutoFeatureExtractor.from_pretrained(path)
inputs = extractor(samples, sampling_rate=rate, return_tensors="pt")"""


def released_config(config: Config) -> dict[str, Any]:
    model, objective = config.model, config.objective
    return {
        "model_type": "wav2vec2",
        "architectures": [_PRETRAINING],
        **_shape(model),
        **dict.fromkeys(
            ("hidden_dropout", "attention_dropout", "feat_proj_dropout"), model.dropout
        ),
        "activation_dropout": 0.0,
        "layerdrop": 0.0,
        "mask_time_length": objective.mask_span,
        "num_negatives": objective.negatives,
        "diversity_loss_weight": objective.diversity_weight,
    }


def _shape(model: AudioModel) -> dict[str, Any]:
    return _FIXED | {
        "hidden_size": model.width,
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.head_count,
        "intermediate_size": model.inner_width,
        "conv_dim": [model.channels] * 7,
        "conv_bias": model.norm_first,
        "feat_extract_norm": "layer" if model.norm_first else "group",
        "do_stable_layer_norm": model.norm_first,
        "num_conv_pos_embedding_groups": model.position_groups,
        "num_codevectors_per_group": model.code_count,
        "codevector_dim": model.target_width,
        "proj_codevector_dim": model.target_width,
    }


def own_settings(released: Mapping[str, Any]) -> dict[str, Any]:
    if released.get("model_type") != "wav2vec2":
        return {}
    if (classes := released.get("architectures")) not in ([_PRETRAINING], [_CTC]):
        raise ConfigError(f"its class is {classes}. Use a {_PRETRAINING} or a {_CTC}.")
    own: dict[str, Any] = {name: released.get(key) for name, key in _SIZES.items()}
    own |= {"conv_width": (released.get("conv_dim") or [512])[0]}
    own |= {"codes": own["codes"] or 320, "code_width": own["code_width"] or 256}
    for name in (name for name, size in own.items() if type(size) is not int or size < 1):
        raise ConfigError(f"{_SIZES.get(name, 'conv_dim')} is not a size. Download it again.")
    own |= {"architecture": "wav2vec2", "dropout": released.get("hidden_dropout", 0.1)}
    own |= {"norm_first": bool(released.get("do_stable_layer_norm"))}
    for key, value in _shape(AudioModel(**own)).items():
        if released.get(key, value) != value:
            raise ConfigError(
                f"{key}={released[key]} is not supported. Use one with {key}={value}."
            )
    return {
        **{f"data.{name}": value for name, value in _data(released).items()},
        **{f"model.{name}": value for name, value in own.items()},
        **({"finetune.task": "text"} if classes == [_CTC] else {}),
        "train.batch_size": _ROWS_AT_ONCE,
    }


def _data(released: Mapping[str, Any]) -> dict[str, Any]:
    extractor = released.get("preprocessor_config", {})
    return {
        "features": "waveform",
        "length": _ROW_SAMPLES,
        "channel": None,
        "sample_rate": extractor.get("sampling_rate", 16000),
        "normalize": "recording" if extractor.get("do_normalize", True) else "none",
    }


def own_dataset(released: Mapping[str, Any], read: Callable[[str], bytes | None]) -> Dataset:
    metadata = AudioData(**_data(released)).meaning()
    if released["architectures"] == [_CTC]:
        metadata |= {"classes": _letters(released, read), "blank": released.get("pad_token_id", 0)}
    shapes = {"waveform": (_ROW_SAMPLES,), "scale": (), "length": ()}
    return Dataset(
        shapes, {"waveform": "int16", "scale": "float32", "length": "int32"}, metadata=metadata
    )


def _letters(released: Mapping[str, Any], read: Callable[[str], bytes | None]) -> list[str]:
    try:
        tokens = {number: token for token, number in json.loads(read("vocab.json") or b"").items()}
        options = json.loads(read("tokenizer_config.json") or b"{}")
    except (ValueError, TypeError, AttributeError):
        raise InputError("its letters need a vocab.json beside it. Download that too.") from None
    letters = [tokens.get(number, f"<{number}>") for number in range(released["vocab_size"])]
    space, lower = options.get("word_delimiter_token", "|"), options.get("do_lower_case")
    return [" " if one == space else one.lower() if lower else one for one in letters]


def own_weights(config: Config, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """What a model that transcribes has shed is drawn anew, the same in every process."""
    import torch

    from orchestra.workloads.audio.wav2vec2.model import pretraining_parts

    own = {name: tensor for name, tensor in weights.items() if not name.startswith("lm_head.")}
    for theirs, ours in _NEWER_NAMES.items():
        own = {name.replace(theirs, ours): tensor for name, tensor in own.items()}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.run.seed)
        own.setdefault(_MASK, torch.rand(config.model.width))
        if "lm_head.weight" not in weights or "quantizer.codevectors" in own:
            return own
        if config.run.init_from:
            logger.warning(f"{config.run.init_from} has no quantiser, so a new one is trained.")
        return pretraining_parts(config.model).state_dict() | own


def stock_form(config: Config, head: Head | None) -> StockForm:
    import torch

    data = config.data
    extractor = {
        "feature_extractor_type": "Wav2Vec2FeatureExtractor",
        "feature_size": 1,
        "padding_value": 0.0,
        "sampling_rate": data.sample_rate,
        "do_normalize": data.normalize == "recording",
        "return_attention_mask": config.model.norm_first,
    }
    files, inputs = {"preprocessor_config.json": extractor}, _INPUTS.format(rate=data.sample_rate)
    if head is None:
        return StockForm("AutoModelForPreTraining", inputs, files=files)
    layer, width = "lm_head" if head.kind == "text" else "classifier", head.weight.shape[1]
    weights = {f"{layer}.weight": head.weight, f"{layer}.bias": head.bias}
    own: dict[str, Any] = {}
    if head.kind == "text":
        task = auto = "CTC"
        own = {"vocab_size": len(head.classes), "pad_token_id": head.blank}
        files |= _tokenizer(head)
    elif head.kind == "positions":
        task = auto = "AudioFrameClassification"
    else:
        task, auto, own = (
            "SequenceClassification",
            "AudioClassification",
            {"classifier_proj_size": width},
        )
        weights |= {"projector.weight": torch.eye(width), "projector.bias": torch.zeros(width)}
    own["architectures"] = [f"Wav2Vec2For{task}"]
    return StockForm(f"AutoModelFor{auto}", inputs, files=files, config=own, weights=weights)


def _tokenizer(head: Head) -> dict[str, Any]:
    space = "|" if "|" not in head.classes else "<space>"
    tokens = [space if letter == " " else letter for letter in head.classes]
    return {
        "vocab.json": {token: number for number, token in enumerate(tokens)},
        "tokenizer_config.json": {
            "tokenizer_class": "Wav2Vec2CTCTokenizer",
            "processor_class": "Wav2Vec2Processor",
            "pad_token": tokens[head.blank],
            "word_delimiter_token": space,
            "clean_up_tokenization_spaces": False,
        },
    }
