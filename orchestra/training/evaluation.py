"""A worker's share of an evaluation. Only sums of a fixed size are kept."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from orchestra.blocks.manifest import Manifest
from orchestra.blocks.order import derive_key
from orchestra.contract.metrics import MetricState
from orchestra.contract.workload import Workload, defines
from orchestra.errors import ConfigError
from orchestra.training.feed import Share
from orchestra.training.forward import Forward, Metrics, require_states, reseed
from orchestra.training.messages import Measured

_EVALUATION_STREAM = 3


@torch.no_grad()
def measure(
    workload: Workload,
    model: torch.nn.Module,
    forward: Forward,
    shares: Iterable[Share],
    step: int,
    device: torch.device,
    before_batch: Callable[[Share], None],
) -> Measured:
    key = derive_key(workload.config.run.seed, _EVALUATION_STREAM)
    reseed(key, device)
    modes = {module: module.training for module in model.modules()}
    model.eval()
    rows = 0
    metrics: dict[str, MetricState] = {}
    baselines: dict[str, MetricState] = {}
    for share in shares:
        before_batch(share)
        # From a copy, since either method may change its batch in place.
        trivial = workload.baseline(share.copy().batch(device, step, False, key))
        require_states(trivial, workload.baseline)
        _add(baselines, trivial)
        _add(metrics, forward(model, share.batch(device, step, False, key)))
        rows += len(share.ids)
    for module, mode in modes.items():
        module.training = mode
    return Measured(step, rows, _on_host(metrics), _on_host(baselines))


def measure_source(
    workload: Workload, manifest: Manifest, index: int, run: Callable[[Workload], Measured]
) -> Measured:
    """`run` measures rows of that source. Its baselines are made from its own totals."""
    part, own = manifest.mix[index], copy.copy(workload)
    if defines(workload, "baseline"):
        for name in list(vars(own)):
            if isinstance(getattr(type(own), name, None), cached_property):
                delattr(own, name)
        totals = Manifest.read(manifest.directory.parent / part.fingerprint).dataset.totals
        own.dataset = replace(workload.dataset, totals=totals)
    measured = run(own)
    return replace(measured, sources={part.name: measured})


def _add(sums: dict[str, MetricState], states: Metrics) -> None:
    for name, state in states.items():
        wide = state._convert(_widen)
        if name in sums and _shapes(wide) != _shapes(sums[name]):
            raise ConfigError(
                f"The metric '{name}' changed from {_shapes(sums[name])} to {_shapes(wide)}. "
                "A metric state must have one size: sum over the rows."
            )
        sums[name] = sums[name] + wide if name in sums else wide


def _widen(array: Any) -> torch.Tensor:
    return torch.as_tensor(array, dtype=torch.float64).detach().clone()


def _shapes(state: MetricState) -> dict[str, list[int]]:
    return {name: list(array.shape) for name, array in state.arrays.items()}


def _on_host(states: dict[str, MetricState]) -> dict[str, MetricState]:
    return {name: state._convert(lambda a: a.cpu().numpy()) for name, state in states.items()}
