"""The commands that should answer at once."""

import tempfile
from functools import partial

from benchmarks.harness import Row, alternate, below, seconds
from tests.support import run_cli

COMMANDS = {
    "`orchestra --help`": (["--help"], 0),
    "`orchestra recipes`": (["recipes"], 0),
    "A misspelt setting, to its error": (["pretrain", "demo", "train.stesp=1"], 2),
}


def answer(words, status):
    with tempfile.TemporaryDirectory() as empty:
        done = run_cli(*words, cwd=empty)
    if done.returncode != status:
        raise RuntimeError(f"{words} ended with status {done.returncode}: {done.stderr}")


def rows(quick):
    commands = {what: partial(seconds, answer, *call) for what, call in COMMANDS.items()}
    for what, times in alternate(commands, 1 if quick else 7).items():
        yield Row(what, "s", times, target=below(0.5))
