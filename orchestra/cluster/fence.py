"""Keeping workers off single GPUs.

Ray cannot be told to avoid a GPU, or asked for a certain one. So an idle actor takes each free
GPU of the node, and those that got a good one let go again.
"""

import time
from collections.abc import Mapping
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_SEIZE_S = 30.0


@ray.remote(num_cpus=0, num_gpus=1)
class _Holder:
    def gpu(self) -> str:
        return str(ray.get_gpu_ids()[0])


class Fence:
    def __init__(self) -> None:
        self._holders: dict[tuple[str, str], Any] = {}

    def lacks(self, gpus: frozenset[tuple[str, str]]) -> bool:
        return gpus != self._holders.keys()

    def hold(self, gpus: frozenset[tuple[str, str]], gpus_on: Mapping[str, int]) -> None:
        """Hold just these, each a node and a GPU's name. One that another job has is missed."""
        for freed in self._holders.keys() - gpus:
            ray.kill(self._holders.pop(freed))
        asked = {}
        for node in {node for node, _ in gpus - self._holders.keys()}:
            here = NodeAffinitySchedulingStrategy(node, soft=False)
            for _ in range(gpus_on.get(node, 0) - sum(node == held for held, _ in self._holders)):
                holder = _Holder.options(scheduling_strategy=here).remote()  # type: ignore[attr-defined]
                asked[holder.gpu.remote()] = node, holder
        deadline, waiting = time.monotonic() + _SEIZE_S, list(asked)
        try:
            while waiting and self.lacks(gpus) and time.monotonic() < deadline:
                answered, waiting = ray.wait(waiting, timeout=0.2)
                for answer in answered:
                    node, holder = asked[answer]
                    try:
                        gpu = node, ray.get(answer)
                    except ray.exceptions.RayError:  # The node has gone.
                        continue
                    if gpu in gpus:
                        self._holders[gpu] = holder
                        del asked[answer]
        finally:
            for _, holder in asked.values():
                ray.kill(holder)

    def close(self) -> None:
        self.hold(frozenset(), {})
