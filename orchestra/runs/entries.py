"""What readers rely on in the journals' records and in the summary. The rest may be anything."""

from typing import Any, NotRequired, TypedDict

from orchestra.storage.documents import Seconds


class AnyEvent(TypedDict, total=False):
    since: Seconds
    step: int
    steps_lost: int
    train_s: Seconds


class _Check(TypedDict):
    name: str
    status: str
    detail: str
    remedy: str


class _NodeChecked(TypedDict):
    node: str
    host: str
    checks: list[_Check]


class _Excluded(TypedDict):
    node: str


class _GroupStarted(TypedDict):
    workers: int
    device: str
    precision: str


class _ModelBuilt(TypedDict):
    parameters: int


class _PeakMemory(TypedDict):
    bytes: int


class _Checkpoint(TypedDict):
    train_s: Seconds


class _Fault(TypedDict):
    kind: str
    rows: NotRequired[list[Any]]


class _Resumed(TypedDict):
    step: int
    steps_lost: int


class _MixChanged(TypedDict):
    step: int
    weights: dict[str, float]
    added: list[str]


class _Extended(TypedDict):
    step: int
    from_steps: int
    steps: int


class _Ended(TypedDict):
    status: str


class _Test(TypedDict):
    """Of a fine-tuning. The task's metrics stand beside these."""

    items: int
    step: int
    task: str
    head: str
    chosen_by: str
    interval: list[float]
    also_in_training: int
    baselines: dict[str, dict[str, float | None]]
    outcome: str
    verdict: str
    classes: NotRequired[list[str]]
    matrix: NotRequired[list[list[int]]]
    points: NotRequired[list[list[float]]]


class _Tested(TypedDict):
    step: int
    test: _Test


EVENT_FIELDS: dict[str, type] = {
    "node_checked": _NodeChecked,
    "node_excluded": _Excluded,
    "gpu_excluded": _Excluded,
    "group_started": _GroupStarted,
    "model_built": _ModelBuilt,
    "peak_memory": _PeakMemory,
    "checkpoint": _Checkpoint,
    "fault": _Fault,
    "resumed": _Resumed,
    "mix_changed": _MixChanged,
    "extended": _Extended,
    "tested": _Tested,
    "ended": _Ended,
}


class Figures(TypedDict):
    """Of one step and split. A figure that was not finite is null."""

    step: int
    loss: float | None
    rows: NotRequired[int]
    baselines: NotRequired[dict[str, Any]]
    mix_since: NotRequired[int]


class _HeldOut(TypedDict):
    loss: float | None
    baselines: dict[str, Any]


class _Source(TypedDict):
    rows: int
    passes: float
    weight: float | None
    valid: _HeldOut | None


class _CostedFault(TypedDict):
    kind: str
    time: Seconds
    cost_s: Seconds


class Summary(TypedDict):
    status: str
    step: int
    parameters: int | None
    workers: int
    peak_memory_bytes: NotRequired[int | None]
    restarts: int
    steps_lost: int
    train: Figures | None
    valid: Figures | None
    mix: NotRequired[dict[str, _Source]]
    test: NotRequired[_Test]
    faults: list[_CostedFault]
    wall_s: Seconds
    kept_share: float
