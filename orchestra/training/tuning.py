"""Settings of a worker's whole process: threads, determinism, and what makes it faster."""

import ctypes
import os
import platform
from pathlib import Path

import torch

from orchestra.config.schema import NO_CLUSTER
from orchestra.training.messages import Plan
from orchestra.training.work import is_long

_CACHE = "TORCHINDUCTOR_CACHE_DIR"
# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4
_THREAD_HEAP = 64 << 20


def configure_torch(plan: Plan) -> None:
    torch.set_num_threads(plan.threads)
    if plan.workload.config.train.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)


def tune_process(plan: Plan, device: torch.device) -> None:
    if device.type == "cuda":
        set_precision(plan.precision)
    elif _has_own_process(plan) or is_long(plan.workload, plan.steps, device.type):
        keep_freed_memory()
    if plan.compile:
        _place_compile_cache(plan.workload.config.cluster.scratch_dir)
    if plan.compile and device.type == "cpu" and not torch.are_deterministic_algorithms_enabled():
        # Or compiled code would let threads add into a gradient in any order.
        torch.use_deterministic_algorithms(True, warn_only=True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def set_precision(precision: str) -> None:
    """On a GPU, for the parts that leave autocast. Whoever asks for fp32 gets all its bits."""
    torch.backends.cuda.matmul.allow_tf32 = precision != "fp32"
    torch.backends.cudnn.allow_tf32 = precision != "fp32"


def _has_own_process(plan: Plan) -> bool:
    """A change to the allocator cannot be undone, so a short run spares its caller's."""
    return plan.workload.config.cluster.address != NO_CLUSTER


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, and each step then faults their pages in."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
        mallopt(_M_TOP_PAD, _THREAD_HEAP)


def _place_compile_cache(scratch_dir: str | None) -> None:
    """On the node, never in the run: the cache holds code, and a run may be someone else's."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # torch writes its own default into the environment.
    default = default_cache_dir()
    if scratch_dir and os.environ.get(_CACHE, default) == default:
        os.environ[_CACHE] = str(Path(scratch_dir, Path(default).name))
