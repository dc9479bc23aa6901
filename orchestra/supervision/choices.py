"""What each `auto` comes to: by the hardware and the work to be done, never by a timing."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from orchestra.config.schema import AUTO
from orchestra.contract.workload import Workload
from orchestra.nodes.devices import common_precision, compiles_well
from orchestra.nodes.facts import CPU, Gpu
from orchestra.supervision.faults import Fault
from orchestra.training.failures import Kind
from orchestra.training.work import is_long, largest_micro_batch

_COMPILER_ERRORS = frozenset({"TorchDynamoException", "FailOnRecompileLimitHit"})
_CHOSEN_FOR = (("micro_batch_size", "eval_micro_batch_size"), ("precision",), ("compile",))


@dataclass(frozen=True)
class Hardware:
    name: str = CPU
    gpus: Sequence[Gpu] = ()
    cpus_have_bf16: bool = False
    rows_that_fit: int | None = None
    """On every device, if the rehearsal measured it."""
    torch: str = ""
    """Its version."""

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else CPU

    def __str__(self) -> str:
        return f"{self.name} with bf16" if self.cpus_have_bf16 and not self.gpus else self.name


def choose(
    workload: Workload, steps: int, hardware: Hardware, earlier: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """An earlier choice stands until the hardware or its own setting changes."""
    train, long = workload.config.train, is_long(workload, steps, hardware.device)
    asked = [train.micro_batch_size, train.precision, train.compile]
    size = largest_micro_batch(workload, hardware.device)
    # By halves, so that a little more or less free memory seldom changes the choice.
    while hardware.rows_that_fit and size > hardware.rows_that_fit:
        size = math.ceil(size / 2)
    _, precision, compiled = asked
    if precision == AUTO:
        on_cpus = "bf16" if long and hardware.cpus_have_bf16 else "fp32"
        precision = common_precision(AUTO, hardware.gpus) if hardware.gpus else on_cpus
    if compiled == AUTO:
        # That torch would compile every gradient in half precision, also of what leaves autocast.
        loses_bits = precision != "fp32" and hardware.torch.startswith("2.8.")
        compiled = long and all(map(compiles_well, hardware.gpus)) and not loses_bits
    choices = {
        "basis": [str(hardware), *asked],
        "micro_batch_size": size,
        "eval_micro_batch_size": size,
        "precision": precision,
        "compile": compiled,
    }
    if earlier and earlier.get("basis", [None])[0] == str(hardware):
        for names, now, before in zip(_CHOSEN_FOR, asked, earlier["basis"][1:], strict=True):
            choices |= {name: earlier[name] for name in names if now == before}
    return choices


def blames_compiler(fault: Fault) -> bool:
    """For a compiled step. In a run's first step any error or crash may be the compiler's."""
    if fault.failure and not _COMPILER_ERRORS.isdisjoint(fault.failure.kinds):
        return fault.kind is not Kind.OUT_OF_MEMORY
    return fault.step == 1 and (fault.kind is Kind.ERROR or fault.crashed)
