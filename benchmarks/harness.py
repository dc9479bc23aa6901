"""What a benchmark is made of.

A benchmark is a module of this folder with a function `rows(quick)` that yields `Row`s. It runs in
a process of its own, on one thread, with Ray kept on loopback. With `quick` it does the least that
shows it to work, and its figures are not recorded. Every row is printed with its target;
`figures.py` chooses the few that the manual shows.

    def rows(quick):
        rates = alternate({"ours": ours, "peer": peer}, rounds=1 if quick else 5)
        yield Row("Rows read", "rows/s", rates["ours"], "The peer", rates["peer"], at_least(2))
"""

import multiprocessing
import operator
import resource
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_COMPARISONS = {"≥": operator.ge, ">": operator.gt, "≤": operator.le, "<": operator.lt}


@dataclass(frozen=True)
class Target:
    sign: str
    bound: float

    def holds(self, value):
        return _COMPARISONS[self.sign](value, self.bound)


def at_least(bound):
    return Target("≥", bound)


def above(bound):
    return Target(">", bound)


def at_most(bound):
    return Target("≤", bound)


def below(bound):
    return Target("<", bound)


@dataclass(frozen=True)
class Row:
    """Every repeat of one figure, and of its peer's.

    The target bounds the ratio of our median to the peer's or, with no peer, our median itself.
    """

    what: str
    unit: str
    ours: Sequence[float]
    beside: str = ""
    theirs: Sequence[float] = ()
    target: Target | None = None

    def __post_init__(self):
        if not len(self.ours) or bool(self.beside) != bool(len(self.theirs)):
            raise ValueError(f"'{self.what}' needs figures, and a peer needs a name and figures")
        for side in ("ours", "theirs"):
            object.__setattr__(self, side, [float(value) for value in getattr(self, side)])

    @property
    def ratio(self):
        theirs = statistics.median(self.theirs) if self.theirs else 0
        return statistics.median(self.ours) / theirs if theirs else None

    @property
    def holds(self):
        if self.target is None:
            return None
        value = self.ratio if self.theirs else statistics.median(self.ours)
        return value is not None and self.target.holds(value)


def alternate(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list]:
    """What each contender returned in each round. Every other round goes in reverse order."""
    results = {name: [] for name in contenders}
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            results[name].append(contenders[name]())
    return results


def seconds(function, *arguments, clock=time.perf_counter):
    """How long a call takes. `clock=time.process_time` gives this process's CPU time."""
    started = clock()
    function(*arguments)
    return clock() - started


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def peak_mb():
    """This process's peak resident size."""
    with suppress(FileNotFoundError):  # On Linux, `getrusage` would start from the parent's peak.
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 1e6 if sys.platform == "darwin" else peak * 1024 / 1e6
