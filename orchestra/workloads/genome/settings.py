"""The genome workload's `data.*`, `model.*` and `objective.*` keys."""

from dataclasses import dataclass
from typing import Any

from orchestra import ConfigError, DataSettings, setting

TRANSFORMERS = ("llama", "encoder")


@dataclass
class GenomeData(DataSettings):
    length: int = setting(1024, "Bases in a row.", minimum=2, maximum=1 << 26)
    split_by: str = setting(
        "stretch",
        "What `valid_fraction` holds out: long stretches, whole contigs or whole files.",
        choices=("stretch", "contig", "file"),
        per_input=True,
    )
    valid_contigs: Any = setting([], "Contigs to hold out, instead of a fraction.", per_input=True)
    test_contigs: Any = setting([], "Contigs to leave out of both splits.", per_input=True)
    intervals: str | None = setting(
        None,
        "A BED file or a table of the regions to use. A column may name their split.",
        path=True,
        per_input=True,
    )
    valid_labels: Any = setting(
        ["valid", "validation", "val"], "The labels in that column that are held out."
    )
    test_labels: Any = setting(["test"], "The labels in that column that enter neither split.")
    max_n_fraction: float = setting(
        0.5, "Drop a row if more than this share of it is not A, C, G or T.", minimum=0, maximum=1
    )

    def __post_init__(self) -> None:
        for kind in ("contigs", "labels"):
            for key in (f"valid_{kind}", f"test_{kind}"):
                setattr(self, key, _names(key, getattr(self, key)))
            if both := set(getattr(self, f"valid_{kind}")) & set(getattr(self, f"test_{kind}")):
                raise ConfigError(
                    f"'{min(both)}' is in both data.valid_{kind} and data.test_{kind}. "
                    "Remove it from one."
                )


@dataclass
class GenomeModel:
    architecture: str = setting(
        "hyenadna",
        "`hyenadna` and `llama` predict the next base; the others predict masked ones.",
        choices=("hyenadna", "caduceus-ps", "caduceus-ph", *TRANSFORMERS),
    )
    width: int = setting(128, "Channels at each position.", minimum=1)
    layers: int = setting(2, "The number of layers.", minimum=1)
    dropout: float = setting(0.0, "Dropout on the embeddings.", minimum=0, below=1)
    activation_checkpointing: bool = setting(
        False, "Recompute each layer in the backward pass, to save memory."
    )
    tie_head: bool = setting(
        True, "HyenaDNA: use the token table as the output head. The releases do not."
    )
    filter_width: int = setting(64, "HyenaDNA: the width of the filters' network.", minimum=1)
    filter_shift: float = setting(
        0.05, "HyenaDNA: added to the filters' decay. The Hugging Face code fixes it at 0.05."
    )
    max_length: int | None = setting(
        None,
        "HyenaDNA: how far back its filters reach. Default, or if rows outgrow it: "
        "`data.length` + 2.",
        minimum=2,
    )
    state_size: int = setting(16, "Caduceus: the scan's states for each channel.", minimum=1)
    triton: bool = setting(True, "Caduceus: use the Triton scan on GPUs where it passes its check.")
    fused_add_norm: bool = setting(
        True, "Caduceus-PS: exchange the strands at each layer, as the released models do."
    )
    heads: int | None = setting(
        None, "Transformer: attention heads. Default: one for each 64 channels.", minimum=1
    )
    feed_forward_width: int | None = setting(
        None, "Transformer: the gated layer's size. Default: about 8/3 of `width`.", minimum=1
    )
    rope_theta: float = setting(
        10000.0, "Transformer: the base of the rotary positions. Raise it for long rows.", above=1
    )

    def __post_init__(self) -> None:
        if self.architecture in TRANSFORMERS and self.width % (2 * self.head_count):
            raise ConfigError(
                f"model.width={self.width} cannot be shared among model.heads={self.head_count} "
                "in pairs of channels. Make it a multiple of twice the heads."
            )

    @property
    def is_causal(self) -> bool:
        return self.architecture in ("hyenadna", "llama")

    @property
    def is_caduceus(self) -> bool:
        return self.architecture.startswith("caduceus")

    @property
    def head_count(self) -> int:
        return self.heads or max(1, self.width // 64)

    @property
    def inner_width(self) -> int:
        return self.feed_forward_width or -(-self.width // 12) * 32


@dataclass
class GenomeObjective:
    mask_fraction: float = setting(
        0.15, "Masked models: the share of bases that are targets.", above=0, maximum=1
    )
    repeat_weight: float = setting(1.0, "The loss's weight on lower-case bases.", minimum=0)
    reverse_complement: bool = setting(False, "Train on the other strand of half the rows.")


def _names(key: str, value: Any) -> list[str]:
    """A list of names from a list, one name, or names with commas between them."""
    if isinstance(value, str):
        value = value.split(",")
    items = [] if value is None else value if isinstance(value, list | tuple) else [value]
    if not all(type(item) in (str, int) for item in items):
        raise ConfigError(
            f"data.{key}={value} is not a list of names. "
            "Write it as [chr8,chr9], with quotes around a name such as '1.1'."
        )
    return [name for item in items if (name := str(item).strip())]
