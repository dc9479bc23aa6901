"""Whether a run is long enough to repay tuning. Importing this does not import torch."""

import math

from orchestra.contract.workload import Workload

# Hours of a CPU core for the smallest built-in model, and minutes of a GPU.
_LONG_RUN = {"cpu": 2**28, "cuda": 2**31}
# Below this the cost of a step is mostly Python's, whatever its kernels.
_LARGE_STEP = 2**15


def has_large_steps(workload: Workload) -> bool:
    return _values_each_step(workload) >= _LARGE_STEP


def is_long(workload: Workload, steps: int, device: str) -> bool:
    return has_large_steps(workload) and steps * _values_each_step(workload) >= _LONG_RUN[device]


def _values_each_step(workload: Workload) -> int:
    widest = max(math.prod(shape) for shape in workload.dataset.shapes.values())
    return workload.config.train.batch_size * widest
