"""Putting stored weights into a model, and saying exactly what does not fit."""

from collections import defaultdict
from collections.abc import Callable, Mapping

import safetensors.torch
import torch
from safetensors import SafetensorError

from orchestra.contract.workload import Workload
from orchestra.errors import ConfigError, InputError
from orchestra.storage import Location
from orchestra.training.checkpoint import STATE, WEIGHTS, Checkpoint
from orchestra.training.exported import (
    CONFIG,
    EXPORT_RECORD,
    ExportedWeights,
    exported_files,
    needs_importing,
)
from orchestra.training.forward import build_model, where
from orchestra.training.stock_models import STOCK_CONFIG, stock_model

_NAMES_SHOWN = 20

Weights = dict[str, torch.Tensor]


def read_tensors(checkpoint: Checkpoint, stem: str) -> Weights:
    tensors: Weights = {}
    for name in checkpoint.files(stem):
        tensors |= safetensors.torch.load(checkpoint.read(name))
    return tensors


def load_weights(model: torch.nn.Module, checkpoint: Checkpoint) -> None:
    remedy = "Restore the model's code, or start a new run with another run.name."
    put_weights(model, read_tensors(checkpoint, WEIGHTS), checkpoint.directory, remedy)


def put_weights(model: torch.nn.Module, weights: Weights, origin: object, remedy: str) -> None:
    if misfits := _misfits(model, weights):
        raise ConfigError(
            f"The weights in {origin} do not fit the model. {remedy}{_listed(misfits)}"
        )
    model.load_state_dict(weights)


def saved_model(workload: Workload, directory: Location, device: torch.device) -> torch.nn.Module:
    """The model in evaluation mode, with the weights of a checkpoint, an export or a release."""
    model = unweighted_model(workload, directory, device)
    if _is_checkpoint(directory):
        load_weights(model, Checkpoint(directory))
        return model.eval()
    weights = _read_exported(directory)
    if needs_importing(directory):
        weights = through_hook(workload.import_weights, weights)
    if misfits := _follow_ties(model, weights) | _misfits(model, weights):
        raise ConfigError(
            f"The weights in {directory} do not fit the model that its settings describe. Copy "
            f"it again, or restore the model's code.{_listed(misfits)}"
        )
    model.load_state_dict(weights)
    return model.eval()


def unweighted_model(
    workload: Workload, directory: Location, device: torch.device
) -> torch.nn.Module:
    """A model of transformers is built from its stored config, if the user's folder is gone."""
    try:
        return build_model(workload, device)
    except (OSError, ValueError):
        if not _is_checkpoint(directory):
            config = (directory / CONFIG).read_json()
        else:
            has_state = (directory / STATE).exists()
            config = has_state and Checkpoint(directory).state().get(STOCK_CONFIG)
        if not (model := stock_model(config or {})):
            raise
        return model.to(device)


def through_hook(hook: Callable[[Weights], object], weights: Weights) -> Weights:
    given = hook(weights)
    if not isinstance(given, Mapping) or not all(map(torch.is_tensor, given.values())):
        raise ConfigError(f"{where(hook)} must return a dict of tensors.")
    return dict(given)


def initialize(model: torch.nn.Module, workload: Workload, checkpoint: Checkpoint) -> str | None:
    """Start from a run's, an export's or a release's weights. Gives a notice if only some fit."""
    if _is_checkpoint(checkpoint.directory):
        weights = read_tensors(checkpoint, WEIGHTS)
    else:
        weights = _read_exported(checkpoint.directory)
    weights = through_hook(workload.import_weights, weights)
    conflicts = _follow_ties(model, weights)
    misfits = _misfits(model, weights) | conflicts
    fitting = {name: tensor for name, tensor in weights.items() if name not in misfits}
    if misfits and not (fitting and workload.config.run.init_partial):
        remedy = "Match the model's settings, or rename them in Workload.import_weights"
        raise ConfigError(
            f"{'Some' if fitting else 'All'} weights in {checkpoint.directory} do not fit the "
            f"model. {remedy}{'; run.init_partial=true takes the rest' if fitting else ''}."
            + _listed(misfits)
        )
    model.load_state_dict(fitting, strict=False)
    return (
        f"{len(fitting)} weights were taken, but not these:{_listed(misfits)}" if misfits else None
    )


def _is_checkpoint(directory: Location) -> bool:
    return not ((directory / EXPORT_RECORD).exists() or (directory / CONFIG).exists())


def _read_exported(directory: Location) -> Weights:
    weights: Weights = {}
    for file, content in exported_files(directory):
        try:
            weights |= safetensors.torch.load(content)
        except SafetensorError as error:
            raise InputError(
                f"{file} is cut short or damaged ({error}). Download it again."
            ) from None
    if (directory / EXPORT_RECORD).exists():
        for name in ExportedWeights.of(directory).copies:
            weights.pop(name, None)
    return weights


def _follow_ties(model: torch.nn.Module, weights: Weights) -> dict[str, str]:
    """One name's weight serves every name that is tied to it. Gives those that disagree."""
    aliases = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        aliases[id(tensor)].append(name)
    conflicts = {}
    for names in aliases.values():
        if first := next((name for name in names if name in weights), None):
            for name in names:
                if name != first and not weights.setdefault(name, weights[first]).equal(
                    weights[first]
                ):
                    conflicts[name] = f"tied to {first} in the model, but not in the file"
    return conflicts


def _misfits(model: torch.nn.Module, weights: Weights) -> dict[str, str]:
    own = model.state_dict()
    misfits = {name: "only in the model" for name in own if name not in weights}
    for name, tensor in weights.items():
        if name not in own:
            misfits[name] = "only in the file"
        elif tensor.shape != own[name].shape:
            misfits[name] = (
                f"{list(tensor.shape)} in the file, {list(own[name].shape)} in the model"
            )
    return misfits


def _listed(misfits: dict[str, str]) -> str:
    lines = [f"{name}: {why}" for name, why in misfits.items()]
    if len(lines) > 2 * _NAMES_SHOWN:
        lines[_NAMES_SHOWN:-_NAMES_SHOWN] = [f"... and {len(lines) - 2 * _NAMES_SHOWN} more"]
    return "".join(f"\n  {line}" for line in lines)
