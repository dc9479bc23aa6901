"""The verb `finetune`: a run that trains a saved model on labels, and tests it once."""

import copy
import math
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from orchestra.cluster.base import Cluster
from orchestra.commands.pretrain import Run, run_pretrain
from orchestra.config.merge import flat_settings
from orchestra.config.recipes import Layer
from orchestra.config.schema import Config
from orchestra.contract.source import Dataset
from orchestra.contract.workload import unwrapped
from orchestra.errors import ConfigError
from orchestra.inference.items import Paths, open_for_input
from orchestra.inference.labelling import Labels
from orchestra.inference.listing import item_source
from orchestra.inference.load import GivenWorkload, Saved, open_saved
from orchestra.inference.predictor import Predictor
from orchestra.inference.settings import as_layer, refuse_mix, require_input_is_read, storage_beside
from orchestra.inference.tuning.stretches import lists_items
from orchestra.inference.tuning.workload import Tuned
from orchestra.nodes.pool import NodePool
from orchestra.runs.progress import Progress, notices_shown
from orchestra.runs.record import begun_record
from orchestra.runs.settings import Overrides, Request
from orchestra.runs.stopping import StopRequest
from orchestra.storage import Location
from orchestra.training.exported import weight_files, weights_digest

_DEFAULTS = {
    "train.compile": False,  # Each batch is cut to its longest row.
    "optim.betas": [0.9, 0.98],
    "optim.weight_decay": 0.1,
    "optim.min_lr": 0.0,
}
_FROM_SIZES = {
    "train.batch_size": (),
    "optim.lr": (),
    "train.steps": ("train.epochs",),
    "eval.every": (),
}
"""With the other keys that take each one's place."""
_EPOCHS, _FEWEST_STEPS, _MOST_EPOCHS, _MOST_ROWS, _FEWEST_EPOCHS = 10, 1000, 60, 1_000_000, 2
_EVALUATIONS = 20
_HIGHEST_RATE = 3e-3


def finetune(
    path: str | os.PathLike[str],
    input: Paths,
    labels: str | os.PathLike[str] | None = None,
    settings: Overrides = None,
    *,
    column: str | None = None,
    groups: str | None = None,
    task: str | None = None,
    from_scratch: bool = False,
    missing: Sequence[str] | None = None,
    checkpoint: str | int | None = None,
    workload: GivenWorkload = None,
) -> Run:
    """Train the model of a run, an export or a release on labelled items, and test it.

    `labels`, `column`, `groups` and `missing` are as for `probe`. The result is as for `pretrain`,
    and its summary has the figures under "test". The same call again resumes.
    """
    layers = [Layer({"data.path": input}), as_layer(settings)]
    wanted = Labels.of(labels, column, groups, missing)
    with notices_shown():
        request = FineTuning(path, layers, wanted, task, from_scratch, checkpoint, workload)
        return run_finetune(request, Progress())


def run_finetune(request: "FineTuning", progress: Progress) -> Run:
    return run_pretrain(request, progress, partial(_test, request, progress))


class FineTuning(Request):
    """The model's own settings, under those of the command."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        layers: Sequence[Layer],
        labels: Labels,
        task: str | None,
        from_scratch: bool,
        checkpoint: str | int | None,
        given: GivenWorkload,
    ) -> None:
        source, self._given = layers
        data = {key: v for key, v in self._given.values.items() if key.startswith("data.")}
        _require_usable(self._given)
        saved = open_for_input(
            path, [source, replace(self._given, values=data)], checkpoint, given
        )[0]
        require_input_is_read(saved, item_source)
        self._parameters = sum(file.size() for file in weight_files(saved.weights)) // 4
        where = Location.of(labels.where).uri if labels.where and labels.is_file else labels.where
        model = os.fspath(path) if saved.place.revision else saved.place.directory.uri
        own = {"model": model, "checkpoint": saved.step, "labels": where}
        own |= {"column": labels.column, "groups": labels.groups}
        options: dict[str, Any] = own | {"missing": labels.missing, "from_scratch": from_scratch}
        options |= {"task": task} if task else {}
        inherited = {
            key: value
            for key, value in flat_settings(saved.workload.config).items()
            if key.startswith(("data.", "model.", "objective."))
        }
        if lists_items(labels, task, inherited):
            inherited["data.intervals"] = where
        storage = os.environ.get("ORCHESTRA_STORAGE") or storage_beside(saved.place.directory)
        defaults = inherited | _DEFAULTS | {"run.storage": storage}
        defaults |= {f"finetune.{name}": value for name, value in options.items()}
        inner = copy.copy(unwrapped(saved.workload))
        tuned = Tuned(inner, saved, weights_digest(saved.weights))
        name = re.sub(r"[^\w-]+", "-", model.rstrip("/").rpartition("/")[2]).strip("-")[:80]
        rest = {key: value for key, value in self._given.values.items() if key not in data}
        super().__init__(
            tuned, replace(self._given, values=rest), [Layer(defaults)], f"{name}-tuned"
        )

    def config(self, name: str, first: bool = False) -> Config:
        config = super().config(name, first)
        if (record := begun_record(self.storage / name)) and record.is_tuned:
            for key in _FROM_SIZES:
                self._default(config, key, record.settings[key])
            self._default(config, "train.epochs", record.settings["train.epochs"], "train.steps")
        return config

    def settle(self, dataset: Dataset) -> None:
        config, rows = self.workload.config, dataset.rows["train"]
        size = 128 if rows > 100_000 else 32 if rows > 1000 else 16
        self._default(
            config, "train.batch_size", max(min(size, rows), config.cluster.fewest_workers)
        )
        # About what the published recipes use, from half a million to a billion parameters.
        rate = 0.5 / math.sqrt(self._parameters)
        is_gentle = config.finetune.tune == "all" and not config.finetune.from_scratch
        rate = min(_HIGHEST_RATE, rate if is_gentle else 10 * rate)
        self._default(config, "optim.lr", float(f"{rate:.1g}"))
        epoch = max(1, rows // config.train.batch_size)
        epochs = max(_FEWEST_EPOCHS, min(_EPOCHS, _MOST_ROWS / rows))
        steps = max(epochs * epoch, min(_FEWEST_STEPS, _MOST_EPOCHS * epoch))
        self._default(config, "train.steps", round(steps))
        steps = config.train.steps or (config.train.epochs or 0) * epoch
        self._default(config, "eval.every", math.ceil(steps / _EVALUATIONS))

    def _default(self, config: Config, key: str, value: object, *others: str) -> None:
        if not any(map(self._given.sets, (key, *_FROM_SIZES.get(key, others)))):
            group, name = key.split(".")
            setattr(getattr(config, group), name, value)


def _require_usable(given: Layer) -> None:
    refuse_mix(given.values)
    for key in given.values:
        if key.startswith("run.init_"):
            raise ConfigError(
                f"{key} does not apply: a fine-tuning starts from MODEL. Leave it out."
            )
        if key.startswith(("data.valid_", "data.test_")):
            raise ConfigError(
                f"{key} does not apply. Set finetune.valid_fraction, finetune.test_fraction or "
                "--groups, or give the items a column called split."
            )


def _test(
    request: FineTuning,
    progress: Progress,
    run: Location,
    cluster: Cluster,
    pool: NodePool,
    stop: StopRequest,
) -> dict[str, Any]:
    from orchestra.inference.tuning.final_test import final_test

    saved: Saved = open_saved(run.uri, "best", copy.copy(request.workload))
    saved.workload.config.train.precision = "fp32"  # As `predict` has it.
    size = saved.record.rows_at_once or saved.workload.config.train.batch_size
    cluster.release()  # Or Ray Data might find no CPU free.
    return final_test(run, Predictor(cluster, progress, saved, saved.weights, pool, stop, size))
