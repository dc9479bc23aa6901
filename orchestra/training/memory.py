"""How much memory a worker has and uses, and the ways in which running out is reported.

Importing this does not import torch.
"""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

if TYPE_CHECKING:
    import torch

# Only torch's own allocator raises OutOfMemoryError. Each of NVIDIA's libraries has its own words.
_RAN_OUT = (
    "out of memory",
    "can't allocate memory",
    "alloc_failed",
    "allocation_failed",
    "failed to cuda calloc",
    "failed to cuda malloc",
    "failed to cuda host alloc",
    "std::bad_alloc",
)
_MAY_HAVE_RUN_OUT = (
    "cufft_internal_error",
    "cudnn_status_internal_error",
    "cudnn_status_not_initialized",
    "cublas_status_not_initialized",
    "unable to find a valid cudnn algorithm",
    "unable to find an engine to execute this computation",
)
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def ran_out(kinds: Collection[str], message: str) -> bool:
    """`kinds` are the names of an error's class and its bases."""
    by_class = "MemoryError" in kinds or "OutOfMemoryError" in kinds
    return by_class or _says(_RAN_OUT, kinds, message)


def may_have_run_out(kinds: Collection[str], message: str) -> bool:
    """Errors that a library gives when little memory is free, but for other reasons too."""
    return _says(_MAY_HAVE_RUN_OUT, kinds, message)


def _says(fragments: Collection[str], kinds: Collection[str], message: str) -> bool:
    return "RuntimeError" in kinds and any(one in message.lower() for one in fragments)


def peak_bytes(device: torch.device) -> int:
    """On a GPU, of the tensors there. On a CPU, the process's resident size."""
    if device.type == "cuda":
        import torch

        return torch.cuda.max_memory_allocated(device)
    # `getrusage` would start from the peak of the process that started this one.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def free_bytes(device: torch.device) -> int:
    """On a CPU, the node's, which its workers share."""
    if device.type == "cuda":
        import torch

        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        return min(free, int(total * torch.cuda.get_per_process_memory_fraction(device)))
    limits = [psutil.virtual_memory().available]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)
