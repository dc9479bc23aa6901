"""The verb `export`: one checkpoint as a directory that can be shared."""

import os
import tempfile
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
import xxhash

from orchestra.blocks.format import checksum
from orchestra.config.fields import leaves
from orchestra.errors import ConfigError, InputError, users_code
from orchestra.inference.load import GivenWorkload, Saved, open_saved
from orchestra.inference.portable import portable_form
from orchestra.inference.tuning.workload import Tuned
from orchestra.runs.checkpoints import evaluation_at
from orchestra.runs.model_card import model_card
from orchestra.runs.progress import notices_shown
from orchestra.runs.record import RunRecord
from orchestra.runs.summary import SUMMARY, read_summary
from orchestra.storage import Location
from orchestra.training.checkpoint import WEIGHTS
from orchestra.training.exported import (
    CONFIG,
    EXPORT_RECORD,
    FORMAT_VERSION,
    WEIGHT_MAP,
    ExportedWeights,
)
from orchestra.training.forward import where
from orchestra.training.stock_models import stock_config
from orchestra.training.tensor_files import TensorFiles
from orchestra.training.weights import Weights, saved_model, through_hook

CARD = "README.md"
_SHARED_SETTINGS = ("data.", "model.", "objective.", "train.", "optim.", "run.seed", "finetune.")
_LOCAL_SETTINGS = ("finetune.model", "finetune.labels")
_Digests = dict[str, tuple[torch.Size, torch.dtype, str]]


@dataclass(frozen=True)
class Export:
    """What `orchestra.export` returns."""

    path: str
    step: int | None
    parameters: int
    files: list[str]


def export(
    path: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    checkpoint: str | int | None = None,
    workload: GivenWorkload = None,
    with_code: bool = False,
) -> Export:
    """Write a run's weights, config and model card to `out`, which must be new or empty.

    `with_code` adds a model file, where transformers has no class for the model or its head.
    """
    target, saved = Location.of(out), open_saved(path, checkpoint, workload)
    _require_vacant(target)
    with notices_shown(), tempfile.TemporaryDirectory(prefix="orchestra-") as scratch:
        draft = Location.of(scratch)
        parameters = _write(saved, draft, with_code)
        # The record goes last: until it is there, the directory does not pass for an export.
        files = sorted(draft.children(), key=lambda file: file.name == EXPORT_RECORD)
        _copy(files, target)
    return Export(str(target), saved.step, parameters, sorted(file.name for file in files))


def _require_vacant(target: Location) -> None:
    is_file = not target.is_remote and os.path.isfile(target.uri)
    # A fresh clone of a model hub's repository holds only hidden files.
    if is_file or any(not child.name.startswith(".") for child in target.children()):
        raise InputError(
            f"{target} already {'exists' if is_file else 'holds files'}, and an export "
            "overwrites nothing. Name a new directory, or remove that one."
        )


def _copy(files: list[Location], target: Location) -> None:
    try:
        for file in files:
            (target / file.name).copy_from(file.local())
    except BaseException:
        for file in files:
            if (target / file.name).exists():
                (target / file.name).remove()
        raise


def _write(saved: Saved, draft: Location, with_code: bool) -> int:
    """Fill `draft`, and give the number of trained parameters."""
    workload = saved.workload
    with users_code(f"Exporting {saved.place} failed"):
        model = saved.model()
        merged = workload.merge(model) if isinstance(workload, Tuned) else {}
        own = _digests(model.state_dict())
        parameters = sum(one.numel() for one in model.parameters() if one.requires_grad)
        weights = through_hook(workload.export_weights, _untied(model.state_dict()))
        config = dict(workload.export_config()) or stock_config(model)
        form, is_whole = portable_form(workload, model, config, weights, with_code)
    converted, copies = _digests(weights) != own, dict(form.weights) if form else {}
    written = _write_weights(weights | copies, draft)
    described = ExportedWeights(saved.step, written, converted, list(copies))
    if form:
        config |= form.config
        for name, values in form.files.items():
            (draft / name).write_json(values)
        for name, text in form.code.items():
            (draft / name).write_bytes(text.encode())
    del model, weights  # The round trip builds another.
    record = _without_local_details(saved)
    record.settings.update(merged)
    evaluation = evaluation_at(saved.place.directory, saved.step)
    trained, test = saved.record, _test_of(saved)
    card = model_card(
        record, config, saved.step, parameters, evaluation, form, is_whole, trained, test
    )
    (draft / CARD).write_bytes(card.encode(errors="backslashreplace"))
    try:
        (draft / CONFIG).write_json(config or _model_settings(record))
    except TypeError as error:
        raise ConfigError(f"{where(workload.export_config)} must give JSON: {error}.") from None
    version = FORMAT_VERSION if (draft / WEIGHT_MAP).exists() or record.is_tuned else 1
    record.write(draft, EXPORT_RECORD, format_version=version, weights=asdict(described))
    if described.converted:
        _require_round_trip(saved, draft, own)
    return parameters


def _test_of(saved: Saved) -> dict[str, Any] | None:
    """A fine-tuning's test, if it was of these weights."""
    run = saved.place.directory
    test = read_summary(run).get("test") if (run / SUMMARY).exists() else None
    return test if test and test["step"] == saved.step else None


def _write_weights(weights: Weights, draft: Location) -> str:
    """Gives their checksum."""
    layout, digest = TensorFiles(WEIGHTS), xxhash.xxh3_128()
    files = layout.fill(weights)
    for name, content in files.items():
        digest.update(content)
        (draft / name).write_bytes(content, durable=False)
    if len(files) > 1:
        size = {"total_size": sum(tensor.nbytes for tensor in weights.values())}
        (draft / WEIGHT_MAP).write_json({"metadata": size, "weight_map": layout.places})
    return digest.hexdigest()


def _require_round_trip(saved: Saved, draft: Location, own: _Digests) -> None:
    workload = saved.workload
    problem = f"{where(workload.import_weights)} must undo {where(workload.export_weights)}"
    try:
        with users_code(problem), torch.random.fork_rng(devices=[]):
            back = saved_model(workload, draft, torch.device("cpu")).state_dict()
    except ConfigError as error:
        misfits = "".join(f"\n{line}" for line in str(error).splitlines()[1:])
        raise ConfigError(f"{problem}, or the export could not be loaded.{misfits}") from None
    if _digests(back) != own:
        raise ConfigError(f"{problem}, but the weights come back changed.")


def _without_local_details(saved: Saved) -> RunRecord:
    """An export travels, so it names no input file, directory or cluster."""
    record, data = saved.record, saved.workload.config.data
    # A path with no default must stay, or the settings could not be read again.
    paths = {
        f"data.{key}" for key, rule, _ in leaves(data) if rule.path and hasattr(type(data), key)
    }
    settings = {
        key: value
        for key, value in record.settings.items()
        if key.startswith(_SHARED_SETTINGS) and key not in (*paths, *_LOCAL_SETTINGS)
    }
    dataset = replace(record.dataset, skipped_names={})
    choices = {"eval_micro_batch_size": record.rows_at_once} if record.rows_at_once else {}
    started_from = saved.place.revision or record.started_from
    return replace(
        record, settings=settings, dataset=dataset, choices=choices, started_from=started_from
    )


def _model_settings(record: RunRecord) -> dict[str, Any]:
    settings = record.settings.items()
    return {key.removeprefix("model."): v for key, v in settings if key.startswith("model.")}


def _untied(weights: Weights) -> Weights:
    """A hook may change each tensor in place, so no two may share memory."""
    first = {one.untyped_storage().data_ptr(): name for name, one in weights.items()}
    alone = set(first.values())
    return {name: one if name in alone else one.clone() for name, one in weights.items()}


def _digests(weights: Weights) -> _Digests:
    """For telling whether weights have changed, without keeping a copy."""

    def content(tensor: torch.Tensor) -> str:
        dense = tensor.detach().clone(memory_format=torch.contiguous_format)
        return checksum(dense.view(-1).view(torch.uint8).numpy().data)

    return {name: (one.shape, one.dtype, content(one)) for name, one in weights.items()}
