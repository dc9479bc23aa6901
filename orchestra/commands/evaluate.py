"""The verb `evaluate`: a saved model's loss and metrics, on its held-out rows or on new data."""

import logging
import math
import os
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from orchestra.blocks.loader import mixed_order
from orchestra.blocks.manifest import MANIFEST, Manifest
from orchestra.config.merge import flat_settings
from orchestra.config.recipes import Layer
from orchestra.config.schema import Config
from orchestra.errors import DamagedBlockError, InputError, users_code
from orchestra.inference.labelling import NO_GROUPS
from orchestra.inference.load import GivenWorkload, Saved, open_saved
from orchestra.inference.predictor import Predictor, open_predictor
from orchestra.inference.settings import (
    as_layer,
    reconfigure,
    require_input_is_read,
    with_batch_size,
)
from orchestra.inference.tasks import Evaluation
from orchestra.inference.tuning.source import labels_of
from orchestra.inference.tuning.stretches import lists_items
from orchestra.inference.tuning.workload import Tuned
from orchestra.preparation.input import blocks_root
from orchestra.preparation.mixture import check_input, input_of, repair
from orchestra.preparation.overlap import has_training_rows
from orchestra.runs.in_use import hold
from orchestra.runs.journal import json_safe
from orchestra.runs.origin import Inherited
from orchestra.runs.progress import Progress, notices_shown
from orchestra.runs.settings import Overrides
from orchestra.runs.versions import Version
from orchestra.training.figures import figures
from orchestra.training.messages import Measured, merged

log = logging.getLogger(__name__)


def evaluate(
    path: str | os.PathLike[str],
    settings: Overrides = None,
    *,
    checkpoint: str | int | None = None,
    workload: GivenWorkload = None,
) -> dict[str, Any]:
    """The loss, metrics and baselines of a run or an export, as `metrics.jsonl` has them.

    With "data.path" among the settings they are of all of that input, read with the run's own
    metadata; otherwise, of the rows that the run held out.
    """
    with notices_shown():
        return run_evaluate(path, as_layer(settings), checkpoint, workload, Progress())


def run_evaluate(
    path: str | os.PathLike[str],
    layer: Layer,
    checkpoint: str | int | None,
    given: GivenWorkload,
    progress: Progress,
) -> dict[str, Any]:
    saved = open_saved(path, checkpoint, given)
    with Version.of(saved.workload):
        return _evaluate(saved, layer, progress)


def _evaluate(saved: Saved, layer: Layer, progress: Progress) -> dict[str, Any]:
    workload, values = saved.workload, dict(layer.values)
    if values.get("data.valid_path") not in (None, "null"):  # No other input would be evaluated.
        values["data.path"] = values.pop("data.valid_path")
    new_input = "data.path" in values
    before = workload.config
    size = reconfigure(saved, [replace(layer, values=values)], new_input)
    if new_input and isinstance(workload, Tuned):
        _choose_labels(workload, before, "finetune.labels" in values)
    settings = flat_settings(workload.config)
    asks_split = any(key.startswith("data.valid_") and settings.get(key) for key in values)
    splits = ("train", "valid") if new_input and not asks_split else ("valid",)
    same_rows = not any(key.startswith("data.") for key in values)
    manifest = _own_blocks(saved) if same_rows else None
    trained_on = False
    if manifest:
        _require_rows(manifest, splits)
    else:
        check_input(with_batch_size(workload, 1))
    with open_predictor(saved, size, progress, input_required=manifest is None) as predictor:
        if manifest is None:
            require_input_is_read(saved, lambda one: one.source())
            given = input_of(workload, Inherited.from_run(saved.record))
            manifest = given.blocks(predictor.cluster, progress)
            _require_rows(manifest, splits)
            trained_on = has_training_rows(
                saved.record, settings, given, manifest, "train" in splits
            )
            if trained_on:
                log.warning(
                    "The model was trained on this input, so the figures include training rows "
                    "and flatter it. With no data.* setting, the held-out rows are evaluated."
                )
        # A release has no counts of its training data, from which baselines are made.
        has_baselines = bool(saved.record.dataset.rows)
        if not has_baselines:
            workload.dataset = replace(workload.dataset, totals=manifest.dataset.totals)
        total = _measure_and_repair(predictor, saved, manifest, splits)
    with users_code("Computing the metrics failed"):
        metrics = figures(total, _weights(saved, manifest))
    result = {
        "path": str(saved.place),
        "step": saved.step,
        "rows": total.rows,
        "skipped": dict(manifest.dataset.skipped),
        "includes_training_rows": trained_on,
        **metrics,
        "baselines": metrics.get("baselines", {}) if has_baselines else {},
    }
    return dict(json_safe(result))


def _weights(saved: Saved, manifest: Manifest) -> dict[str, float]:
    if not manifest.mix:
        return {}
    period = mixed_order(manifest, saved.workload.config).quotas.period(saved.step or 1)
    return dict(zip((part.name for part in manifest.mix), period.shares.tolist(), strict=True))


def _choose_labels(workload: Tuned, before: Config, are_given: bool) -> None:
    """The table of the earlier input may have the same names for other items."""
    config = workload.config
    config.finetune.groups = NO_GROUPS  # Nothing is split.
    if labels_of(config).is_file and not are_given and config.data.path != before.data.path:
        config.finetune.labels = None
    is_known = workload.task.by_position or getattr(before.data, "intervals", None)
    kind = workload.task.kind if is_known else None
    if lists_items(labels_of(config), kind, flat_settings(config)):
        config.data = replace(config.data, intervals=config.finetune.labels)


def _own_blocks(saved: Saved) -> Manifest | None:
    if name := saved.record.blocks:
        for root in (saved.place.directory.parent / "blocks", blocks_root(saved.workload)):
            hold(root / name)
            if (root / name / MANIFEST).exists():
                return Manifest.read(root / name)
        log.warning("The run's blocks are gone, so its input is read again as it is now.")
    return None


def _require_rows(manifest: Manifest, splits: tuple[str, ...]) -> None:
    if not any(manifest.dataset.rows[split] for split in splits):
        raise InputError("No row is held out. Set data.path to the input to evaluate.")


def _measure_and_repair(
    predictor: Predictor, saved: Saved, manifest: Manifest, splits: tuple[str, ...]
) -> Measured:
    counts = {split: rows for split in splits if (rows := manifest.dataset.rows[split])}
    rows, most = sum(counts.values()), saved.workload.config.eval.max_rows
    wanted = min(rows, most or rows)
    limits = {split: count * wanted // rows for split, count in counts.items()}
    limits[next(iter(limits))] += wanted - sum(limits.values())
    cut, repaired = partial(_tasks, counts, limits), set[str]()
    if sizes := manifest.source_rows("valid"):
        cut, wanted = partial(_source_tasks, sizes, most), sum(min(n, most or n) for n in sizes)
    while True:
        try:
            with closing(predictor.map("Evaluating", manifest, wanted, cut)) as parts:
                total: Measured = next(parts)
                for part in parts:
                    with users_code("Merging the metrics failed"):
                        total = merged(total, part)
                return total
        except DamagedBlockError as error:
            if error.block in repaired:
                raise
            repaired.add(error.block)
            log.warning("%s Making it again.", error)
            predictor.cluster.release()  # Or Ray Data might find no CPU free.
            repair(saved.workload, manifest, error.block, predictor.cluster, predictor.progress)


def _tasks(counts: dict[str, int], limits: dict[str, int], size: int) -> list[Evaluation]:
    parts = {split: math.ceil(limit / size) for split, limit in limits.items()}
    return [
        Evaluation(split, rows, limits[split], part, parts[split])
        for split, rows in counts.items()
        for part in range(parts[split])
    ]


def _source_tasks(sizes: list[int], most: int | None, size: int) -> list[Evaluation]:
    return [
        replace(task, source=source)
        for source, rows in enumerate(sizes)
        for task in _tasks({"valid": rows}, {"valid": min(rows, most or rows)}, size)
    ]
