"""What lets an export be used with `transformers` alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Head:
    """A tuned head that is one linear layer."""

    kind: str
    """"mean" reads the mean over the positions; "positions" and "text" read each of them."""
    weight: Tensor
    bias: Tensor
    classes: Sequence[str]
    blank: int = 0
    """For text, the class that stands for no letter."""


@dataclass(frozen=True)
class StockForm:
    """What `Workload.stock_form` returns."""

    auto_class: str
    """The one that loads the export, such as "AutoModelForCausalLM"."""
    inputs: str
    """For the model card: Python that makes `inputs` from raw data, given the export's `path`."""
    _: KW_ONLY
    files: Mapping[str, Any] = field(default_factory=dict)
    """JSON values by file name, such as a tokenizer's."""
    config: Mapping[str, Any] = field(default_factory=dict)
    """Changes to `export_config`."""
    weights: Mapping[str, Tensor] = field(default_factory=dict)
    """The head, under the stock class's names."""
    code: Mapping[str, str] = field(default_factory=dict)
    """Python by file name, if transformers lacks the model. `config` then has the `auto_map`."""


def tokenizer_files(
    vocabulary: Sequence[str], special: Mapping[str, str], **pipeline: Any
) -> dict[str, Any]:
    """For whole tokens. `special` has such as "pad_token"; `pipeline`, parts of tokenizer.json.

    With no "unk_token", a token that the vocabulary lacks is an error.
    """
    numbers = {token: number for number, token in enumerate(vocabulary)}
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": numbers[token], "content": token, "special": True, **plain}
        for token in sorted(special.values(), key=numbers.__getitem__)
    ]
    model = {"type": "WordLevel", "vocab": numbers, "unk_token": special.get("unk_token", "")}
    return {
        "tokenizer.json": {"version": "1.0", "added_tokens": added, **pipeline, "model": model},
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", "attention_mask"],
            "padding_side": "right",
            **special,
        },
    }
