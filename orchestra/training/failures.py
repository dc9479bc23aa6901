"""The kinds of fault, and which of them an error is. Importing this does not import torch."""

from enum import StrEnum

from orchestra.training.memory import ran_out
from orchestra.training.messages import Failed


class Kind(StrEnum):
    WORKER_DIED = "worker_died"
    HANG = "hang"
    PREEMPTED = "preempted"
    OUT_OF_MEMORY = "out_of_memory"
    DEVICE = "device"
    NETWORK = "network"
    STORAGE = "storage"
    DAMAGED_BLOCK = "damaged_block"
    START = "start"
    RAY_DIED = "ray_died"
    ERROR = "error"


# In this order, and after memory: NCCL's errors may wrap the others.
_FRAGMENTS = {
    Kind.DEVICE: (
        "no kernel image is available",
        "ptx was compiled with an unsupported toolchain",
        "driver on your system is too old",
        "system not yet initialized",
        "failed to initialize nvml",
        "uncorrectable ecc error",
        "uncorrectable nvlink error",
        "peer gpu memory over nvlink",
        "unspecified launch failure",
        "cuda error: unknown error",
        "cuda unknown error",
        "the launch timed out",
        "busy or unavailable",
        "error while creating shared memory segment",
        "insufficient shared memory",
        "unable to allocate shared memory",
    ),
    Kind.ERROR: (
        "device-side assert",
        "illegal memory access",
        "ncclinvalidusage",
        "multiple ranks are using the same gpu",
        "duplicate gpu detected",
    ),
    Kind.NETWORK: (
        "gloo",
        "nccl",
        "connection closed by peer",
        "timed out waiting",
        "collective operation timeout",
    ),
}
_CLASSES = {
    "DamagedBlockError": Kind.DAMAGED_BLOCK,
    "StorageError": Kind.STORAGE,
    "PeerLostError": Kind.NETWORK,
}


def classify(failure: Failed) -> Kind:
    if by_class := [_CLASSES[name] for name in failure.kinds if name in _CLASSES]:
        return by_class[0]
    if ran_out(failure.kinds, failure.message):
        return Kind.OUT_OF_MEMORY
    text = failure.message.lower()
    if "RuntimeError" in failure.kinds:
        for kind, fragments in _FRAGMENTS.items():
            if any(fragment in text for fragment in fragments):
                return kind
    return Kind.ERROR


def may_be_device(failure: Failed) -> bool:
    """Any error of CUDA's may come of a broken GPU, except an assertion of the kernel's own."""
    text = failure.message.lower()
    is_cudas = any(name in text for name in ("cuda error", "cublas_", "cudnn_", "cufft_"))
    return "RuntimeError" in failure.kinds and is_cudas and "device-side assert" not in text
