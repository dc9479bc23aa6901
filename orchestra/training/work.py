"""How large a run's work is, which decides its tuning. Importing this does not import torch."""

import math

from orchestra.config.schema import AUTO
from orchestra.contract.workload import Workload

# Hours of a CPU core for the smallest built-in model, and minutes of a GPU.
_LONG_RUN = {"cpu": 2**28, "cuda": 2**31}
# Below this the cost of a step is mostly Python's, whatever its kernels.
_LARGE_STEP = 2**15
# So many tokens' activations stay in a CPU's cache, and still fill its multipliers.
_CPU_TOKENS = 4096


def has_large_steps(workload: Workload) -> bool:
    return _values_each_step(workload) >= _LARGE_STEP


def is_long(workload: Workload, steps: int, device: str) -> bool:
    return has_large_steps(workload) and steps * _values_each_step(workload) >= _LONG_RUN[device]


def largest_micro_batch(workload: Workload, device: str) -> int:
    """If memory allows. Only tokens are split for a cache: other layers want many rows."""
    config, shapes = workload.config, workload.dataset.shapes.values()
    length, size = config.data.length, config.train.micro_batch_size
    if size != AUTO:
        return int(size)
    are_tokens = (length,) in shapes and all(len(shape) <= 1 for shape in shapes)
    are_tokens &= "waveform" not in workload.dataset.shapes
    if device == "cpu" and are_tokens and has_large_steps(workload):
        return int(min(config.train.batch_size, max(1, _CPU_TOKENS // length)))
    return config.train.batch_size


def _values_each_step(workload: Workload) -> int:
    widest = max(math.prod(shape) for shape in workload.dataset.shapes.values())
    return workload.config.train.batch_size * widest
