"""Every setting of the core. A workload adds its own under data, model and objective."""

import os
import re
from dataclasses import dataclass, field
from typing import Any

from orchestra.config.fields import setting
from orchestra.errors import ConfigError

AUTO = "auto"
NO_CLUSTER = "none"
OWN_ADDRESSES = (NO_CLUSTER, "local", AUTO)
"""The values of `cluster.address` that name no other machine."""
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


@dataclass
class RunSettings:
    storage: str | None = setting(
        None,
        "A directory, or an `s3://` or `gs://` URI, that every node sees. "
        "Default: `$ORCHESTRA_STORAGE`, else `~/orchestra-runs`.",
        path=True,
    )
    name: str | None = setting(
        None, "Default: the recipe, and a hash of the settings that shape the result."
    )
    seed: int = setting(0, "Seeds the weights, order, masks and dropout.", minimum=0, below=2**63)
    time_limit: str | None = setting(
        None,
        "When to save and stop: seconds, `90m`, `12h`, `2d` or `H:MM:SS`. "
        "Default: shortly before Slurm's limit, if there is one.",
    )
    init_from: str | None = setting(
        None,
        "A run, export, release or `hf://OWNER/NAME` to start from: its weights, model settings "
        "and metadata.",
        path=True,
    )
    init_partial: bool = setting(
        False, "Let `init_from` take only the weights that fit, as for a new head."
    )
    init_checkpoint: str = setting("last", "The weights of `init_from`: `last`, `best` or a step.")
    init_optimizer: bool = setting(
        False, "Also take the optimiser, the step count and the place in the data."
    )

    def __post_init__(self) -> None:
        if not re.fullmatch(r"last|best|[0-9]{1,18}", self.init_checkpoint):
            raise ConfigError(
                f"run.init_checkpoint={self.init_checkpoint} is not allowed: "
                "it must be last, best or a step."
            )
        if self.init_optimizer and self.init_partial:
            raise ConfigError(
                "run.init_optimizer needs every weight. Leave it out, or run.init_partial."
            )
        self.storage = self.storage or os.environ.get("ORCHESTRA_STORAGE") or "~/orchestra-runs"
        if self.name is not None and (
            self.name == "blocks"
            or not re.fullmatch(r"[^./\\\x00-\x1f][^/\\\x00-\x1f]*", self.name)
        ):
            raise ConfigError(
                f"run.name={self.name} cannot name a run's directory. "
                "Choose a name with no slash and no leading dot, other than 'blocks'."
            )
        self.time_limit_s()

    def time_limit_s(self) -> float | None:
        if self.time_limit is None:
            return None
        if match := re.fullmatch(r"(\d+(?:\.\d*)?) ?([smhd]?)", self.time_limit):
            return float(match[1]) * _SECONDS[match[2] or "s"]
        if match := re.fullmatch(r"(\d+):(\d\d):(\d\d)", self.time_limit):
            return int(match[1]) * 3600 + int(match[2]) * 60 + int(match[3])
        raise ConfigError(
            f"run.time_limit={self.time_limit} is not a duration. "
            "Write seconds, or a form such as 90m, 12h, 2d or 11:30:00."
        )


@dataclass
class DataSettings:
    """The `data.*` keys that every workload has. Subclass it to add more."""

    path: Any = setting(None, "A file, directory, glob or URI, or a list of them.", path=True)
    length: int | None = setting(
        None, "Positions in a row: bases, frames, samples or genes.", minimum=1
    )
    valid_path: Any = setting(None, "Held-out input, in the same forms as `path`.", path=True)
    valid_fraction: float = setting(
        0.05, "The share to hold out when the input names no split; 0 for none.", minimum=0, below=1
    )


@dataclass
class NoSettings:
    """Stands in for a group that a workload does not declare."""


@dataclass
class TrainSettings:
    steps: int | None = setting(1000, "The length of the run. Clears `epochs`.", minimum=1)
    epochs: float | None = setting(None, "The length of the run. Clears `steps`.", above=0)
    batch_size: int = setting(32, "Rows per step, over all workers.", minimum=1)
    micro_batch_size: Any = setting(
        AUTO,
        "Rows a worker holds at once. `auto`: as many as fit, and on CPUs at most 4,096 tokens of "
        "a large batch. Halved if memory runs out.",
    )
    precision: str = setting(
        AUTO,
        "`auto`: bf16 or else fp16 where every GPU has it, bf16 in a long run where every CPU has "
        "it, otherwise fp32.",
        choices=(AUTO, "fp32", "bf16", "fp16"),
    )
    compile: Any = setting(
        AUTO, "Whether to use `torch.compile`. `auto`: in a long run, if the step can be compiled."
    )
    deterministic: bool = setting(False, "Use only deterministic GPU kernels, for exact resumes.")
    group_by_length: bool = setting(
        False, "Give each step rows of like `length`, for a step that trims its padding."
    )

    def __post_init__(self) -> None:
        if self.steps is None and self.epochs is None:
            raise ConfigError("The run has no length. Set train.steps or train.epochs.")
        size = self.micro_batch_size
        if size != AUTO and (type(size) is not int or size < 1):
            raise ConfigError(
                f"train.micro_batch_size={size} is not allowed: it must be auto, or at least 1."
            )
        if self.compile != AUTO and not isinstance(self.compile, bool):
            raise ConfigError(
                f"train.compile={self.compile} is not allowed: it must be auto, true or false."
            )


@dataclass
class OptimSettings:
    name: str = setting(
        "adamw",
        "The optimiser. `muon`: Muon for the layers' matrices and AdamW for the rest, at one rate.",
        choices=("adamw", "adam", "sgd", "muon"),
    )
    lr: float = setting(1e-3, "The peak learning rate.", above=0)
    min_lr: float | None = setting(
        None, "The rate at the end of the decay, and after it. Default: a tenth of `lr`.", minimum=0
    )
    betas: list[float] = setting(
        [0.9, 0.999], "Adam's two betas. SGD takes the first as momentum.", minimum=0, below=1
    )
    eps: float = setting(1e-8, "Adam's epsilon.", above=0)
    weight_decay: float = setting(0.01, "By default, on matrices only.", minimum=0)
    clip: float | None = setting(1.0, "The largest gradient norm; null or 0 for any.", minimum=0)
    warmup: float = setting(
        0.05, "Warm-up steps, or if below 1, a share of `decay_steps`.", minimum=0
    )
    warmup_lr: float = setting(0.0, "The rate from which the warm-up rises.", minimum=0)
    schedule: str = setting(
        "cosine",
        "The rate after the warm-up. `wsd` holds it, then lowers it over `decay_share`.",
        choices=("cosine", "linear", "constant", "wsd"),
    )
    decay_steps: int | None = setting(
        None, "The step at which the decay ends. Default: the run's first length.", minimum=1
    )
    skip_spikes: bool = setting(
        False,
        "Skip an update whose loss or gradient norm is 6 standard deviations above the last 128.",
    )
    decay_share: float = setting(
        0.2, "`wsd`: the share of `decay_steps` over which the rate falls.", above=0, maximum=1
    )

    def __post_init__(self) -> None:
        if len(self.betas) != 2:
            raise ConfigError(f"optim.betas={self.betas} must be two numbers, such as [0.9,0.95].")

    def warmup_steps(self, decay_steps: int) -> int:
        return round(self.warmup * decay_steps if self.warmup < 1 else self.warmup)

    def held_steps(self, decay_steps: int, at_least: int) -> int:
        """The steps before the rate begins to fall."""
        share = 1 - self.decay_share if self.schedule == "wsd" else 0
        return max(self.warmup_steps(decay_steps), round(decay_steps * share), at_least)

    def step_before_decay(self, decay_steps: int, at_least: int) -> int | None:
        """Of `wsd`, whose checkpoint at that step is kept, so that the run can be made longer."""
        return self.held_steps(decay_steps, at_least) if self.schedule == "wsd" else None


@dataclass
class EvalSettings:
    every: int | None = setting(
        1000, "Steps between evaluations. There is always one at the end.", minimum=0
    )
    max_rows: int | None = setting(
        None, "Evaluate this many rows (of each source), evenly spread.", minimum=1
    )


@dataclass
class CheckpointSettings:
    every: int | None = setting(None, "Steps between checkpoints.", minimum=0)
    every_s: float | None = setting(
        None,
        "Seconds between checkpoints. With neither set: as often as costs under 1% of the run, "
        "between 30 seconds and ten minutes apart.",
        minimum=0,
    )
    keep: int = setting(3, "How many to keep. The best is kept as well.", minimum=1)


@dataclass
class ClusterSettings:
    address: str | None = setting(
        None,
        "Default: the job's cluster or `RAY_ADDRESS`, else a private local one (`local`). "
        "`none`: this process, with no Ray.",
    )
    workers: int | None = setting(None, "Default: one per GPU, else a fit to the CPUs.", minimum=1)
    min_workers: int | None = setting(
        None, "The fewest to go on with. Default: `workers` if that is set, else 1.", minimum=1
    )
    device: str = setting(AUTO, "`auto`: GPUs if there are any.", choices=(AUTO, "cpu", "cuda"))
    max_restarts: int = setting(5, "Restarts in a row without progress.", minimum=0)
    stall_timeout_s: float = setting(
        300.0, "Seconds without progress after which a rank counts as stuck.", above=0
    )
    wait_s: float | None = setting(
        None,
        "Seconds to wait for nodes. Default: 600, but a cluster that is too small from the start "
        "is refused at once unless it autoscales or has no worker yet.",
        minimum=0,
    )
    scratch_dir: str | None = setting(
        None,
        "Each node's place for spills and fetched files. Default: its temporary directory.",
        path=True,
    )
    cache_gb: float = setting(
        20.0, "The most that a node keeps of what it fetches from object storage.", above=0
    )

    def __post_init__(self) -> None:
        if self.address and self.address.lower() in OWN_ADDRESSES:
            self.address = self.address.lower()
        if self.workers and self.min_workers and self.min_workers > self.workers:
            raise ConfigError(
                f"cluster.min_workers={self.min_workers} exceeds cluster.workers={self.workers}. "
                "Lower the first or raise the second."
            )

    @property
    def fewest_workers(self) -> int:
        return self.min_workers or self.workers or 1

    @property
    def patience_s(self) -> float:
        return 600.0 if self.wait_s is None else self.wait_s


@dataclass
class LogSettings:
    every: int = setting(10, "Steps between records in `metrics.jsonl`.", minimum=1)
    trackers: list[str] = setting(
        [], "Where else the metrics go.", choices=("tensorboard", "wandb", "mlflow")
    )
    profile: list[int] = setting(
        [], "Steps for which each rank writes a torch profiler trace.", minimum=1
    )


TASKS = ("class", "labels", "number", "positions", "text")
HEADS = ("mean", "max", "position")


@dataclass
class FinetuneSettings:
    model: str | None = setting(None, "MODEL.", path=True)
    checkpoint: int | None = setting(None, "The step that `--checkpoint` came to.", minimum=0)
    from_scratch: bool = setting(False, "`--from-scratch`: leave MODEL's weights out.")
    labels: str | None = setting(None, "`--labels`.")
    column: str | None = setting(None, "`--column`.")
    groups: str | None = setting(None, "`--groups`.")
    missing: list[str] | None = setting(None, "`--missing`.")
    task: str = setting(AUTO, "`--task`.", choices=(AUTO, *TASKS))
    head: str = setting(
        AUTO,
        "How positions become a prediction. `auto`: all that suit, and validation chooses.",
        choices=(AUTO, *HEADS),
    )
    tune: str = setting("all", "The weights that change.", choices=("all", "head", "lora"))
    frozen_layers: int = setting(
        0, "Layers that do not change, from the bottom, with all below them.", minimum=0
    )
    lora_rank: int = setting(8, "The rank of LoRA's change to each matrix.", minimum=1)
    valid_fraction: float = setting(
        0.15, "The share for validation, if the input names none.", above=0, below=0.5
    )
    test_fraction: float = setting(
        0.15, "The share for the test, if the input names none.", above=0, below=0.5
    )

    def __post_init__(self) -> None:
        if self.from_scratch and (self.tune != "all" or self.frozen_layers):
            raise ConfigError(
                "--from-scratch would leave random weights frozen. "
                "Leave out finetune.tune and finetune.frozen_layers."
            )


@dataclass
class Config:
    """A run's settings. `data`, `model` and `objective` are the workload's own dataclasses."""

    workload: str = setting("", "A built-in name, or `package.module:Class`.")
    run: RunSettings = field(default_factory=RunSettings)
    data: Any = field(default_factory=DataSettings)
    model: Any = field(default_factory=NoSettings)
    objective: Any = field(default_factory=NoSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    optim: OptimSettings = field(default_factory=OptimSettings)
    eval: EvalSettings = field(default_factory=EvalSettings)
    checkpoint: CheckpointSettings = field(default_factory=CheckpointSettings)
    cluster: ClusterSettings = field(default_factory=ClusterSettings)
    log: LogSettings = field(default_factory=LogSettings)
    finetune: Any = field(default_factory=NoSettings)
    mix: dict[str, dict[str, Any]] | None = setting(
        None, "In place of `data.path`: sources by name, each with a `path` and a `weight`."
    )

    def __post_init__(self) -> None:
        if self.cluster.fewest_workers > self.train.batch_size:
            raise ConfigError(
                f"{self.cluster.fewest_workers} workers cannot share a batch of "
                f"{self.train.batch_size} rows: each needs at least one. "
                "Lower cluster.workers or raise train.batch_size."
            )


CORE_GROUPS: dict[str, type] = {
    "run": RunSettings,
    "train": TrainSettings,
    "optim": OptimSettings,
    "eval": EvalSettings,
    "checkpoint": CheckpointSettings,
    "cluster": ClusterSettings,
    "log": LogSettings,
}
