"""Did it learn? The answer in a sentence or two."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from orchestra.runs.journal import Record, has_collapsed, is_number, scalars
from orchestra.runs.mixture import beats_baselines, mix_of, without_mix
from orchestra.runs.report.history import BASELINE, History
from orchestra.runs.report.wording import figure, some, text

_NOTABLE_RISE = 0.02
_UNJUDGED = " The workload gives no baseline to judge it by."
_UNITS = {"genome": "nats a base", "expression": "nats a gene", "pileup": "nats a candidate"}
_Tone = Literal["good", "warn", "bad", "open"]
_OUTCOMES: dict[str, tuple[_Tone, str]] = {
    "won": ("good", "The tuned model beats every baseline"),
    "level": ("warn", "The tuned model is level with a baseline"),
    "lost": ("bad", "A baseline beats the tuned model"),
}


class Verdict(NamedTuple):
    tone: _Tone
    headline: str
    reason: str
    is_broken: bool = False
    """More steps would not help."""


def loss_unit(settings: Mapping[str, Any]) -> str:
    """Only a built-in workload's is known."""
    workload = str(settings.get("workload"))
    if "finetune.task" in settings:
        return ""
    if workload == "audio":
        is_contrastive = settings.get("model.architecture") == "wav2vec2"
        return "nats a masked frame" if is_contrastive else "(mean absolute error of a bin)"
    return _UNITS.get(workload, "")


def has_risen(history: History) -> bool:
    if not (curve := history.comparable):
        return False
    return curve.last.value - curve.lowest.value > _NOTABLE_RISE * abs(curve.lowest.value)


def best_baseline(history: History) -> tuple[str, float] | None:
    return min(_baselines(history).items(), key=lambda baseline: baseline[1], default=None)


def _baselines(history: History) -> dict[str, float]:
    return {
        name.removeprefix(BASELINE): loss
        for name, loss in scalars(without_mix(history.latest.get("valid", {})))
        if name.startswith(BASELINE)
    }


def tested(test: Record) -> Verdict:
    tone, headline = _OUTCOMES.get(test["outcome"], _OUTCOMES["level"])
    return Verdict(tone, headline, text(test["verdict"]))


def verdict(history: History, unit: str = "") -> Verdict:
    """A mixture's mean can hide a source on which a baseline wins."""
    said = _of_the_whole(history, unit)
    outcomes = {n: beats_baselines(own) for n, own in mix_of(history.latest.get("valid")).items()}
    judged = [name for name, outcome in outcomes.items() if outcome is not None]
    if said.is_broken or not judged:
        return said
    if not (lost := [name for name in judged if not outcomes[name]]):
        headline = "The model beats every baseline on every source"
        return Verdict("good", headline, said.reason.removesuffix(_UNJUDGED))
    if len(lost) == len(judged):
        return said
    won = f"{len(judged) - len(lost):,} of {len(judged):,}"
    reason = f"{said.reason.removesuffix(_UNJUDGED)} It has not won on {some(lost, 3)}."
    return Verdict("warn", f"The model beats every baseline on {won} sources", reason)


def _of_the_whole(history: History, unit: str) -> Verdict:
    if "valid" not in history.latest:
        return _without_evaluation(history)
    loss, step = history.latest["valid"].get("loss"), history.last_step("valid")
    if not is_number(loss):
        reason = f"The held-out loss at step {step:,} is not a finite number."
        return Verdict("bad", "The last evaluation gave no loss", reason, is_broken=True)
    if has_collapsed(history.latest["valid"]):
        reason = f"At step {step:,} most frames have one code, so the low loss means nothing."
        reason += " Try a lower optim.lr."
        return Verdict("bad", "The codebook has collapsed", reason, is_broken=True)
    curve, opening = history.comparable, f"The held-out loss is {figure(loss)} {unit}".rstrip()
    assert curve
    lowest, rise = curve.lowest, ""
    if has_risen(history):
        rise = (
            f" It was lower at step {lowest.step:,} ({figure(lowest.value)}), "
            "so the model may be overfitting or unstable."
        )
    if baseline := best_baseline(history):
        name, mark = baseline
        reason = f"{opening}, {_beside(loss, mark)} the best baseline ({name}, {figure(mark)})."
        if loss < mark:
            return Verdict("good", "The model beats every baseline", reason + rise)
        marks = _baselines(history).values()
        if beaten := sum(loss < other for other in marks):
            headline = f"The model beats {beaten} of its {len(marks)} baselines"
            return Verdict("warn", headline, reason + rise)
        return Verdict("bad", "The model has not beaten a baseline", reason + rise)
    if curve.first.step == step:
        return Verdict("open", "One evaluation, and no baseline", f"{opening}.{_trend(history)}")
    start = curve.first
    reason = (
        f"{opening}, {_beside(loss, start.value)} that of step {start.step:,} "
        f"({figure(start.value)}).{rise}{_UNJUDGED}"
    )
    if loss < start.value:
        return Verdict("open", "The held-out loss has fallen", reason)
    return Verdict("bad", "The held-out loss has not fallen", reason)


def _without_evaluation(history: History) -> Verdict:
    if "train" not in history.latest:
        return Verdict("open", "No step has been recorded", "")
    reason = f"Only held-out rows can tell whether the model learned.{_trend(history)}"
    return Verdict("open", "Not evaluated", reason)


def _trend(history: History) -> str:
    curve = history.curves["train"].get("loss")
    if not curve or curve.first == curve.last:
        return ""
    return (
        f" The training loss went from {figure(curve.first.value)} to {figure(curve.last.value)}."
    )


def _beside(loss: float, mark: float) -> str:
    if loss == mark:
        return "equal to"
    if loss > 2 * mark > 0:
        return f"{loss / mark:,.1f} times"
    side = "below" if loss < mark else "above"
    share = abs(loss - mark) / abs(mark) if mark else 0.0
    return f"{share:.1%} {side}" if share >= 0.0005 else side
