"""A run's last words: the report's verdict, and the likely next command."""

import shlex
import shutil
import sys
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from orchestra.cli.command import printable
from orchestra.errors import OrchestraError
from orchestra.runs.journal import read_events, read_metrics
from orchestra.runs.record import RunRecord
from orchestra.runs.report.history import History
from orchestra.runs.report.verdict import Verdict, has_risen, loss_unit, verdict
from orchestra.storage import Location

_LONGER = 4


def show_closing(summary: Mapping[str, Any], words: Sequence[str]) -> None:
    """`words` are the command's own."""
    run = Location.of(summary["path"])
    if summary["status"] == "stopped":
        print(printable(f"\nTo resume: {shlex.join(['orchestra', *words])}"))
        return
    with suppress(OrchestraError):  # The run's result stands without it.
        record = RunRecord.read(run)
        if record.is_tuned:  # Its verdict follows the table of its test.
            advice = "Next, apply it", ["predict", run.uri, "INPUT", "predictions.csv"]
        else:
            history = History(read_events(run), read_metrics(run))
            said = verdict(history, loss_unit(record.settings))
            width = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
            print("\n" + textwrap.fill(printable(f"{said.headline}. {said.reason}"), width))
            advice = _advice(run, record, history, said, words)
        purpose, command = advice
        if command[0] != "pretrain" and ":" in record.workload:
            command.append(f"workload={record.workload}")
        print(printable(f"{purpose}: {shlex.join(['orchestra', *command])}"))


def _advice(
    run: Location, record: RunRecord, history: History, said: Verdict, words: Sequence[str]
) -> tuple[str, list[str]]:
    settings = record.settings
    if said.is_broken:
        lower = {"optim.lr": f"{settings['optim.lr'] / _LONGER:.3g}"}
        return "Next, try a lower rate", _with(words, {**lower, "run.name": f"{run.name}-slower"})
    if has_risen(history):
        return "Next, look at its best weights", ["evaluate", run.uri, "--checkpoint", "best"]
    if said.tone in ("bad", "warn"):
        # Only wsd goes on at the full rate.
        name = run.name if settings.get("optim.schedule") == "wsd" else f"{run.name}-longer"
        longer = {"train.steps": str(record.steps * _LONGER), "run.name": name}
        return "Next, train for longer", _with(words, longer)
    if record.workload == "pileup" or ":" in record.workload:
        return "Next, export it", ["export", run.uri, "OUT_DIR"]
    return "Next, fine-tune it", ["finetune", run.uri, "INPUT", "--labels", "labels.csv"]


def _with(words: Sequence[str], settings: Mapping[str, str]) -> list[str]:
    replaced = {*settings, *["train.epochs"] * ("train.steps" in settings)}
    kept = [word for word in words if word.partition("=")[0] not in replaced]
    return kept + [f"{key}={value}" for key, value in settings.items()]
