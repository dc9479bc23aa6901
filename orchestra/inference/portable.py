"""What an export holds for `transformers`, beyond the weights."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from orchestra.contract.stock import Head, StockForm
from orchestra.contract.workload import Workload, unwrapped
from orchestra.errors import ConfigError
from orchestra.inference.tuning.model import MEAN, TunedModel
from orchestra.inference.tuning.task import LABELS, NUMBER, POSITIONS, Task
from orchestra.inference.tuning.workload import EXPORTED_HEAD, Tuned
from orchestra.training.weights import Weights

log = logging.getLogger(__name__)
_CODE = "modeling_tuned"
_BASE = "from transformers import PreTrainedModel as"


def portable_form(
    workload: Workload, model: Any, config: dict[str, Any], weights: Weights, with_code: bool
) -> tuple[StockForm | None, bool]:
    """The form to write, and whether transformers can run all of the model from it."""
    inner = unwrapped(workload)
    if not (base := inner.stock_form(None)):
        if with_code:
            raise ConfigError(
                "--with-code has no model file for this model, so only Orchestra can run it. "
                "Export without --with-code."
            )
        return None, False
    if base.code:
        own = {n: list(t.shape) for n, t in weights.items() if not n.startswith(EXPORTED_HEAD)}
        base = replace(base, config={**base.config, "tensor_shapes": own})
    form = base
    if isinstance(workload, Tuned):
        head = _linear_head(workload.task, model)
        form = (head and inner.stock_form(head)) or _with_head(base, config, workload.task, model)
        kind = {NUMBER: "regression", LABELS: "multi_label_classification"}.get(workload.task.kind)
        names = workload.classes or ["value"]
        labels = {"id2label": dict(enumerate(names)), "problem_type": kind}
        form = replace(form, config={**labels, **form.config})
    if form.code and not with_code:
        log.info("To use all of this model in transformers, export it elsewhere with --with-code.")
        return replace(base, code={}, config={}), False
    return form, True


def _linear_head(task: Task, model: TunedModel) -> Head | None:
    if not (task.by_position or model.head == MEAN):
        return None
    layer: Any = model.heads[model.head]
    with torch.no_grad():
        weight, bias = layer.weight * task.deviation, layer.bias * task.deviation + task.mean
    return Head(task.kind if task.by_position else MEAN, weight, bias, task.classes, task.blank)


def _with_head(base: StockForm, config: dict[str, Any], task: Task, model: TunedModel) -> StockForm:
    """Our file for a head, over the class of the pretrained model."""
    own = base.config.get("auto_map", {})
    module, _, name = own.get(base.auto_class, config["architectures"][0]).rpartition(".")
    text = (Path(__file__).parent / f"shipped/{_CODE}.py").read_text("utf-8")
    text = text.replace(
        _BASE, f"from {f'.{module}' if module else 'transformers'} import {name} as"
    )
    auto = f"AutoModelFor{'Token' if task.kind == POSITIONS else 'Sequence'}Classification"
    head = {
        "kind": "each" if task.by_position else model.head,
        "shapes": {n: list(one.shape) for n, one in model.heads[model.head].named_parameters()},
        "mean": task.mean,
        "deviation": task.deviation,
    }
    added = {"auto_map": {**own, auto: f"{_CODE}.TunedModel"}, "finetune_head": head}
    return replace(
        base,
        auto_class=auto,
        config={**base.config, **added},
        code={**base.code, f"{_CODE}.py": text},
    )
