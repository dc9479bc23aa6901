"""What the driver and the workers say to each other. Importing this does not import torch."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from orchestra.contract.metrics import MetricState
from orchestra.contract.workload import Workload
from orchestra.storage import Location

# Otherwise NCCL's watchdog would end the survivors before they could save, or report an error.
NCCL_SETTINGS = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2", "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0"}


@dataclass(frozen=True)
class Plan:
    """All that a group of workers needs, with nothing left at `auto`."""

    workload: Workload
    blocks: Location
    run: Location
    steps: int
    decay_steps: int
    micro_batch_size: int
    eval_micro_batch_size: int
    precision: str = "fp32"
    compile: bool = False
    threads: int = 1
    checkpoint: Location | None = None
    initial_weights: Location | None = None
    """Another run's checkpoint, when this run has none."""
    evaluated_step: int = 0
    sampled_rows: int | None = None
    """For an estimate: of its share of each batch, a worker takes no more than these."""
    decay_from: int = 0


class Stage(StrEnum):
    SETUP = "setting up"
    CONNECT = "connecting to its peers"
    DATA = "reading data"
    COMPUTE = "computing"
    WAIT = "waiting for its peers"
    SAVE = "saving"
    EVALUATE = "evaluating"


Meeting = tuple[str, int]
"""The address and port at which the ranks find each other."""


class Report:
    """From a worker to the driver."""


@dataclass(frozen=True)
class Started(Report):
    pid: int
    node: str
    meeting: Meeting | None = None
    """From rank 0, unless the job is the caller's own process."""


@dataclass(frozen=True)
class Built(Report):
    parameters: int


@dataclass(frozen=True)
class Notice(Report):
    text: str


@dataclass(frozen=True)
class Beat(Report):
    step: int
    """The last one completed."""
    ticks: int
    """Rises whenever the training thread moves."""
    stage: Stage
    warm: bool
    """False until the first step is done, which may have had to compile."""


@dataclass(frozen=True)
class Trained(Report):
    record: dict[str, Any]


@dataclass(frozen=True)
class PeakMemory(Report):
    bytes: int


@dataclass(frozen=True)
class UpdateSkipped(Report):
    step: int
    reason: str


@dataclass(frozen=True)
class Saved(Report):
    step: int
    seconds: float
    train_seconds: float


@dataclass(frozen=True)
class SaveFailed(Report):
    step: int
    error: str
    final: bool = False
    """Waiting has not helped, so training must not go on."""
    rescue: bool = False
    """The answer to `Rescue`, and not the end of a save that was under way."""


@dataclass(frozen=True)
class CopyFailed(Report):
    """A rescuer could not get the state off its device. Storage is not to blame."""

    error: str
    blocked: bool = False


@dataclass(frozen=True)
class Measured(Report):
    """A worker's share of an evaluation."""

    step: int
    rows: int
    metrics: dict[str, MetricState]
    baselines: dict[str, MetricState]
    sources: dict[str, "Measured"] = field(default_factory=dict)
    """In a mixture, the same for each source."""


@dataclass(frozen=True)
class Failed(Report):
    """An exception, as text: the object itself may not survive pickling."""

    kinds: tuple[str, ...]
    """The names of its class and that class's bases."""
    message: str
    traceback: str
    step: int
    stage: Stage
    rows: list[int] = field(default_factory=list)
    block: str | None = None


def kinds_of(error: BaseException) -> tuple[str, ...]:
    return tuple(kind.__name__ for kind in type(error).__mro__)


@dataclass(frozen=True)
class Halted(Report):
    step: int
    can_save: bool
    stack: str
    last_save: int = 0
    """The step of the last save that it began, which may still be under way."""


@dataclass(frozen=True)
class Lost(Report):
    """Said by the cluster, for a job that is gone."""

    how: str
    out_of_memory: bool = False
    crashed: bool = False
    """It was not ended from outside."""
    output: str = ""


class Command:
    """From the driver to every worker, in order."""


@dataclass(frozen=True)
class Begin(Command):
    plan: Plan | bytes
    """Pickled, if it travels: loading it runs the user's imports, which may fail or hang."""
    meeting: Meeting | None = None


@dataclass(frozen=True)
class Evaluated(Command):
    step: int
    end_run: bool


@dataclass(frozen=True)
class Halt(Command):
    """Change nothing more, and answer `Halted`."""


@dataclass(frozen=True)
class Rescue(Command):
    rank: int


@dataclass(frozen=True)
class Quit(Command):
    pass


_States = dict[str, MetricState]


def merged(one: Measured, other: Measured) -> Measured:
    metrics, baselines = _added(one.metrics, other.metrics), _added(one.baselines, other.baselines)
    sources = one.sources | {
        name: merged(one.sources[name], new) if name in one.sources else new
        for name, new in other.sources.items()
    }
    return Measured(one.step, one.rows + other.rows, metrics, baselines, sources)


def _added(one: _States, other: _States) -> _States:
    """A share with no rows has no states."""
    return one | {name: one[name] + new if name in one else new for name, new in other.items()}
