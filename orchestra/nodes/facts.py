"""What a node is asked, and what it answers. Verdicts are made from these alone."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from orchestra.cluster.job import Outcome
from orchestra.config.schema import AUTO
from orchestra.storage import Location

CPU = "cpu"
"""The name of a CPU node's one device. A GPU goes by its entry in `CUDA_VISIBLE_DEVICES`."""
OPERATORS = ("matmul", "fft", "conv", "gru", "lstm", "attention", "scan")
_SHORTEST_START_LIMIT_S = 60.0
# The rest is for fragments, and for what libraries allocate themselves.
_USABLE_SHARE = 0.8

Version = tuple[int, int]


@dataclass(frozen=True)
class OwnCheck:
    """A `Check` without its function, which the node gets from the workload."""

    name: str
    remedy: str = ""
    required: bool = True


@dataclass(frozen=True)
class Needs:
    """What the job needs of a node."""

    storage: Location
    device: str = CPU
    device_is_auto: bool = False
    precision: str = AUTO
    compile: bool = False
    packages: tuple[str, ...] = ()
    operators: tuple[str, ...] = ()
    checks: tuple[OwnCheck, ...] = ()
    inputs: Mapping[str, int] = field(default_factory=dict)
    """Some of the input's files, with the sizes that the driver sees."""
    input_required: bool = True
    scratch_dir: str | None = None
    many_hosts: bool = False
    collectives: bool = True
    """False when no worker will talk to another."""
    limit_s: float = 60.0
    """For one check."""

    @property
    def start_limit_s(self) -> float:
        """For an import, which may come over a slow mount."""
        return max(_SHORTEST_START_LIMIT_S, 2 * self.limit_s)


@dataclass(frozen=True)
class Host:
    shared_memory: int | None = None
    """Free bytes in /dev/shm, if there is one."""
    scratch: str = ""
    scratch_free: int = 0
    scratch_writable: bool = True
    open_files: int = 0
    gloo_address: str | None = None
    bf16: bool = False
    """Whether the CPU has instructions that multiply in bf16."""


@dataclass(frozen=True)
class Build:
    """torch, or an extension with kernels of its own."""

    version: str
    cuda: Version | None = None
    targets: tuple[str, ...] = ()
    rocm: bool = False
    machine: str = "x86_64"
    name: str = "torch"

    @property
    def has_gpu_code(self) -> bool:
        return bool(self.cuda or self.rocm)


@dataclass(frozen=True)
class Driver:
    version: tuple[int, ...]
    cuda: Version
    """The newest CUDA that it knows."""


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: Version
    free: int
    total: int
    architecture: str | None = None
    """ROCm's name for it, such as gfx90a."""
    uncorrected_errors: int = 0
    remapping_failed: bool = False


@dataclass
class DeviceFacts:
    build: Build | None = None
    driver: Driver | None = None
    gpu: Gpu | None = None
    start_error: str = ""
    """Why CUDA did not start."""
    operators: dict[str, Outcome] = field(default_factory=dict)
    checks: list[Outcome] = field(default_factory=list)
    """In the order of `Needs.checks`, up to the first required one that failed."""
    kind: str = ""
    flops: float | None = None


@dataclass
class NodeFacts:
    """What is None was not reached, because something before it had failed."""

    unreachable: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    import_errors: dict[str, str] = field(default_factory=dict)
    host: Host | None = None
    storage: Outcome | None = None
    """Its value is the free bytes."""
    input: Outcome | None = None
    workload: Outcome | None = None
    idle_gpus: int = 0
    """GPUs on a node that was checked as a CPU node."""
    devices: dict[str, DeviceFacts] = field(default_factory=dict)


@dataclass(frozen=True)
class Footprint:
    """The memory that training takes on one device, in bytes."""

    fixed: int
    per_row: int
    room: int
    """What was free. The workers on a node's CPUs share it."""

    def rows_that_fit(self, sharers: int = 1) -> int:
        return max(1, int((_USABLE_SHARE * self.room / sharers - self.fixed) // self.per_row))


@dataclass(frozen=True)
class Rehearsed:
    footprint: Footprint | None
    """Measured only if the micro-batch is to be chosen."""
    refusal: str = ""
    """What is wrong with the workload's step, on any device."""
