"""Whether a run is long enough to repay tuning. Importing this does not import torch."""

import math

from orchestra.contract.workload import Workload

# Hours of a CPU core for the smallest built-in model, and minutes of a GPU.
_LONG_RUN = {"cpu": 2**28, "cuda": 2**31}
# Below this the cost of a step is mostly Python's, whatever its kernels.
_LARGE_STEP = 2**15


def is_long(workload: Workload, steps: int, device: str) -> bool:
    """By the values that it reads from its widest column, and never by a timing."""
    widest = max(math.prod(shape) for shape in workload.dataset.shapes.values())
    each_step = workload.config.train.batch_size * widest
    return bool(each_step >= _LARGE_STEP and each_step * steps >= _LONG_RUN[device])
