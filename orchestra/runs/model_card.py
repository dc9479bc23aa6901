"""An export's `README.md`: what the model is, how it was trained, and how to load it."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from orchestra import __version__
from orchestra.config.mix import SIZE, WEIGHT
from orchestra.contract.stock import StockForm
from orchestra.runs.mixture import mix_of
from orchestra.runs.progress import main_figures
from orchestra.runs.record import RunRecord
from orchestra.runs.report.scores import caption, score_rows
from orchestra.training.exported import EXPORT_RECORD


def model_card(
    record: RunRecord,
    config: Mapping[str, Any],
    step: int | None,
    parameters: int,
    evaluation: Mapping[str, Any],
    form: StockForm | None,
    is_whole: bool,
    trained: RunRecord,
    test: Mapping[str, Any] | None,
) -> str:
    """`is_whole` says that transformers can run all of the model, by that `form`.

    `record` is the export's. `trained` is the run's, which names files and must not be copied.
    """
    facts = {"Workload": _code(record.workload), "Trained parameters": f"{parameters:,}"}
    # A user's subclass may have another model than its settings name.
    if (architecture := record.settings.get("model.architecture")) and ":" not in record.workload:
        facts["Architecture"] = _code(architecture)
    if step is not None:
        facts["Step"] = f"{step:,} of {record.steps:,}"
    if record.started_from:
        facts["Started from"] = _code(record.started_from)
    for split, label in (("train", trained.training_rows_label), ("valid", "Held-out rows")):
        if split in record.dataset.rows:
            facts[label] = f"{record.dataset.rows[split]:,}"
    for column, shape in record.dataset.shapes.items():
        facts[f"Column {_code(column)}"] = _code(f"{record.dataset.dtypes.get(column)} {[*shape]}")
    stored = dict(record.settings)
    for name, source in (trained.settings.get("mix") or {}).items():
        stored[f"mix.{name}.{WEIGHT}"] = SIZE if (weight := source.get(WEIGHT)) is None else weight
    settings = ((_code(key), _code(json.dumps(value))) for key, value in stored.items())
    sections = [
        "---\n" + "library_name: transformers\n" * is_whole + "tags:\n- orchestra\n---",
        f"# A {'fine-tuned' if record.is_tuned else 'pretrained'} {_code(record.workload)} model",
        f"Exported by Orchestra {__version__}.",
        _table(("Fact", "Value"), facts.items()),
        "## Use",
        *_in_transformers(form, is_whole, config),
        *_use(record),
        *_test_results(test),
        "## Validation results" if record.is_tuned else "## Held-out results",
        *["These rows chose the head and the best step, so they flatter the model."]
        * record.is_tuned,
        *_results(evaluation),
        "## Settings",
        _table(("Key", "Value"), settings),
        "## Data, licence and limits",
        "Not recorded. Before sharing the model, say here what it was trained on, under which "
        "licence it comes, and what it should not be used for.",
    ]
    return "\n\n".join(sections) + "\n"


def _in_transformers(
    form: StockForm | None, is_whole: bool, config: Mapping[str, Any]
) -> Iterable[str]:
    if form and is_whole:
        trust = ", trust_remote_code=True" * bool(form.code)
        yield (
            "```python\nimport torch\nimport transformers\n\n"
            'path = "PATH"  # This folder, or its name on the hub.\n'
            f"model = transformers.{form.auto_class}.from_pretrained(path{trust})"
            f"\n{form.inputs}\nwith torch.no_grad():\n    outputs = model(**inputs)\n```"
        )
    elif form:
        yield "To run all of this model in transformers, export it again with `--with-code`."
    elif isinstance(classes := config.get("architectures"), list):
        names = " and ".join(map(_code, classes))
        yield f"`config.json` and the tensor names are those of {names}."


def _use(record: RunRecord) -> Iterable[str]:
    yield "In Orchestra:"
    yield '```python\nimport orchestra\n\nmodel = orchestra.load("PATH")\n```'
    if record.is_tuned:
        yield "To apply it to files, run `orchestra predict PATH INPUT predictions.csv`."
        if classes := record.dataset.metadata["task"]["classes"]:
            yield f"Its outputs are, in order: {', '.join(map(_code, classes))}."
    else:
        yield "To train further, set `run.init_from=PATH`."
    if ":" in record.workload:
        yield f"The model's code is not included: import {_code(record.workload)} first."
    if record.dataset.metadata and not record.is_tuned:
        names = ", ".join(map(_code, record.dataset.metadata))
        yield f"Encode input as in training, with `metadata` in `{EXPORT_RECORD}`: {names}."


def _test_results(test: Mapping[str, Any] | None) -> Iterable[str]:
    if test:
        header, *rows = score_rows(test)
        about = caption({**test, "groups": test.get("groups") and _code(test["groups"])})
        yield from ("## Test results", about, _table(header, rows), test["verdict"])


def _results(evaluation: Mapping[str, Any]) -> Iterable[str]:
    if not evaluation:
        yield "These weights were not evaluated."
        return
    figures = {_code(k): v for k, v in main_figures(evaluation).items()}
    for name, loss in evaluation.get("baselines", {}).items():
        figures[f"Loss of the baseline {_code(name)}"] = loss
    for name, own in mix_of(evaluation).items():
        figures[f"Loss on {_code(name)}"] = own.get("loss")
    yield f"On {evaluation.get('rows', 0):,} rows."
    numbers = ((name, f"{v:.5g}") for name, v in figures.items() if isinstance(v, int | float))
    yield _table(("Metric", "Value"), numbers)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = header, ["---"] * len(header), *rows
    cells = ([cell.replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def _code(value: object) -> str:
    """A code span, which Markdown shows as text whatever it holds."""
    text = " ".join(str(value).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
