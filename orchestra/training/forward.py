"""Calling `Workload.step`: precision, compilation, seeds, and checks on what it returns."""

import inspect
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import torch

from orchestra.config.schema import AUTO
from orchestra.contract.batch import Batch
from orchestra.contract.metrics import Mean, MetricState
from orchestra.contract.workload import Workload
from orchestra.errors import ConfigError

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
_RESERVED_NAMES = {"step", "split", "time", "rows", "baselines"}

Metrics = Mapping[str, MetricState]
Forward = Callable[[torch.nn.Module, Batch], Metrics]


def build_model(workload: Workload, device: torch.device) -> torch.nn.Module:
    if isinstance(workload.model, torch.nn.Module) or not callable(workload.model):
        raise ConfigError(
            f"{where(type(workload).model)} is hidden by the attribute self.model. Rename that."
        )
    states = random.getstate(), np.random.get_state()
    reseed(workload.config.run.seed, device)
    model = workload.model(workload.dataset)
    random.setstate(states[0])
    np.random.set_state(states[1])
    if not isinstance(model, torch.nn.Module):
        raise ConfigError(
            f"{where(workload.model)} returned {type(model).__name__}. Return a torch.nn.Module."
        )
    for name, flaw in _flaws(model):
        raise ConfigError(f"{where(workload.model)} returned a model whose '{name}' {flaw}.")
    return model.to(device)


def _flaws(model: torch.nn.Module) -> Iterator[tuple[str, str]]:
    for name, value in model.state_dict(keep_vars=True).items():
        if not isinstance(value, torch.Tensor):
            yield name, "is not a tensor, and cannot be saved without pickle. Make it a buffer"
        elif torch.nn.parameter.is_lazy(value):
            yield name, "has no shape yet. Call the model once on an example before returning it"
    for name, module in model.named_modules():
        is_table = isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag)
        if is_table and module.sparse and any(p.requires_grad for p in module.parameters()):
            yield name, "has sparse gradients, which are not supported. Set sparse=False"


def make_forward(
    workload: Workload, device: torch.device, precision: str, compiled: bool = False
) -> Forward:
    step: Forward = _compiled(workload) if compiled else workload.step
    dtype = _AUTOCAST.get(precision)

    def forward(model: torch.nn.Module, batch: Batch) -> Metrics:
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            metrics = step(model, batch)
        require_states(metrics, workload.step)
        if not isinstance(metrics.get("loss"), Mean):
            raise ConfigError(
                f"{where(workload.step)} returned no usable 'loss'. Return "
                "{'loss': orchestra.Mean(total, count)}: the sum over targets and their number."
            )
        return metrics

    return forward


def _compiled(workload: Workload) -> Forward:
    """Under `auto` every shape has its own code, so no result depends on the shapes before it.

    A step whose shapes keep changing then raises, and the driver goes on without compiling.
    """
    _keep_draws_uncompiled()
    torch.compiler.reset()  # An earlier group's shapes, in this process, count against the limit.
    train = workload.config.train
    step = torch.compile(workload.step, dynamic=False if train.compile == AUTO else None)
    limits = torch._dynamo.config.patch(fail_on_recompile_limit_hit=train.compile == AUTO)
    # The step's number is an input, and not a constant to compile each step for.
    numbered = torch.compiler.config.patch(dynamic_sources=r"L\[.*\]\.step$")  # type: ignore[attr-defined]
    if hasattr(gradients := torch._functorch.config, "backward_pass_autocast"):  # From torch 2.9.
        # The backward pass runs outside autocast, so what left autocast must keep its precision.
        step = gradients.patch(backward_pass_autocast="off")(step)
    compiled: Forward = limits(numbered(step))
    return compiled


@cache
def _keep_draws_uncompiled() -> None:
    """Their hash relies on integers that wrap, which compiled C++ leaves undefined."""
    Batch.uniform = torch.compiler.disable(Batch.uniform)  # type: ignore[method-assign]


def require_states(metrics: Any, method: Callable[..., Any]) -> None:
    if not isinstance(metrics, Mapping):
        raise ConfigError(
            f"{where(method)} returned {type(metrics).__name__}. "
            "Return a dict such as {'loss': orchestra.Mean(total, count)}."
        )
    for name, state in metrics.items():
        if not isinstance(state, MetricState):
            raise ConfigError(
                f"{where(method)} returned a bare {type(state).__name__} for '{name}', which "
                "cannot be merged across workers. Wrap it: orchestra.Mean(total, count)."
            )
        if not hasattr(state, "arrays"):
            raise ConfigError(
                f"{where(type(state).__init__)} gave '{name}' no arrays. "
                "Call super().__init__(name=array, ...)."
            )
        if isinstance(state, Mean) and any(map(np.ndim, state.arrays.values())):
            shapes = " and ".join(str(list(np.shape(part))) for part in state.arrays.values())
            raise ConfigError(
                f"{where(method)} returned a Mean of shapes {shapes} for '{name}'. "
                "Sum over the targets, so that its total and count are single values."
            )
        if name in _RESERVED_NAMES:
            raise ConfigError(
                f"{where(method)} returned a metric called '{name}', "
                "which the journal uses. Rename it."
            )


def where(method: Callable[..., Any]) -> str:
    """A method's name, file and line."""
    with suppress(AttributeError):
        code = inspect.unwrap(method).__code__
        return f"{method.__qualname__} ({code.co_filename}, line {code.co_firstlineno})"
    return repr(method)


def reseed(seed: int, device: torch.device) -> None:
    """Cheaper than `torch.manual_seed`, which visits every kind of device."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
