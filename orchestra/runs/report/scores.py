"""A fine-tuning's test, and any confusion matrix, as the page and the terminal show them."""

from collections.abc import Mapping
from typing import Any

from orchestra.runs.journal import Record, is_number
from orchestra.runs.progress import METRIC_NAMES
from orchestra.runs.report.wording import NOTHING, figure, text

_MOST_CLASSES, _LONGEST_HEADING = 40, 4
_PREDICTORS = {"simple_features": "Linear, on simple features", "constant": "Constant"}


def caption(test: Mapping[str, Any]) -> str:
    unit = "windows" if test["task"] == "positions" else "items"
    by = f", held out by {test['groups']}" if test.get("groups") else ""
    seen = f" {test['also_in_training']:,} of them also occur in training."
    return (
        f"Tested on {test['items']:,} {unit}{by}, with step {test['step']:,} and the head "
        f"'{test['head']}', which validation chose.{seen * bool(test['also_in_training'])}"
    )


def score_rows(test: Mapping[str, Any]) -> list[list[str]]:
    """The header first. The metric that chose comes first too, with its 95% interval."""
    keys = sorted((key for key in METRIC_NAMES if key in test), key=test["chosen_by"].__ne__)

    def cells(name: str, figures: Mapping[str, Any], interval: str = "") -> list[str]:
        shown = [f"{figures[key]:.3f}" if is_number(figures.get(key)) else NOTHING for key in keys]
        return [name, *shown[:1], interval, *shown[1:]]

    names = [METRIC_NAMES[key][0].upper() + METRIC_NAMES[key][1:] for key in keys]
    own = {"simple_features": "Nearest, by simple features"} if test["task"] == "text" else {}
    baselines = [
        (n, test["baselines"][k]) for k, n in (_PREDICTORS | own).items() if k in test["baselines"]
    ]
    return [
        ["Test", *names[:1], "95% interval", *names[1:]],
        cells("Tuned model", test, " to ".join(f"{end:.3f}" for end in test["interval"])),
        *(cells(name, figures) for name, figures in baselines),
    ]


def matrices(summary: Record, evaluation: Record) -> list[Record]:
    """Each cell has its count, and its share of the true class."""
    found = [("test", summary.get("test") or {})]
    found += [(name, one) for name, one in evaluation.items() if isinstance(one, dict)]
    shown = []
    for name, own in found:
        classes, matrix = own.get("classes") or own.get("recall"), own.get("matrix", [])
        if not (isinstance(classes, list | dict) and _is_square(matrix, len(classes))):
            continue
        names = [text(one, 60) for one in classes]
        largest = sorted(range(len(names)), key=lambda at: -sum(matrix[at]))[:_MOST_CLASSES]
        kept = sorted(largest)
        rows = [
            (names[at], [(matrix[at][to], matrix[at][to] / max(1, sum(matrix[at]))) for to in kept])
            for at in kept
        ]
        # All columns or none: a number among names would pass for a class.
        numbered = any(len(names[at]) > _LONGEST_HEADING for at in kept)
        table = {"rows": rows, "numbered": numbered, "left_out": len(names) - len(kept)}
        shown.append({"name": text(name, 60), **table})
    return shown


def scatter(test: Mapping[str, Any]) -> Record | None:
    """Predicted against true, on one scale from 0 to 100."""
    if not (points := [point for point in test.get("points", ()) if len(point) == 2]):
        return None
    low, high = min(map(min, points)), max(map(max, points))
    scaled = [[round(100 * (v - low) / (high - low or 1), 2) for v in point] for point in points]
    return {"points": scaled, "low": figure(low), "high": figure(high)}


def _is_square(matrix: Any, size: int) -> bool:
    rows = matrix if isinstance(matrix, list) and len(matrix) == size else [None]
    return all(isinstance(r, list) and len(r) == size and all(map(is_number, r)) for r in rows)
