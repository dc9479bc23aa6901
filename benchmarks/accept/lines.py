"""What a part is given, what it yields, and the table.

A part is a generator of `Line`s that runs in a process of its own. It fails by raising.
"""

from dataclasses import dataclass

PASSED, FAILED, SKIPPED = "ok", "FAILED", "not run"


@dataclass(frozen=True)
class Machine:
    gpus: int
    """With none, everything is rehearsed on the CPU, at small sizes."""
    storage: str
    genome: str

    @property
    def device(self):
        import torch

        return torch.device("cuda:0" if self.gpus else "cpu")

    def settings(self, name):
        """For a run with no Ray."""
        place = {"run.storage": self.storage, "run.name": name.replace(" ", "-")}
        return place | {"cluster.address": "none", "cluster.device": self.device.type}


@dataclass(frozen=True)
class Line:
    what: str
    detail: str = ""
    result: str = PASSED
    tokens_per_s: float | None = None
    mfu: float | None = None
    plain_tokens_per_s: float | None = None
    plain_mfu: float | None = None


def require(condition, problem):
    if not condition:
        raise AssertionError(problem)


def table(lines, with_speeds):
    def speed(rate, use):
        return [f"{rate:,.0f}" if rate else "", f"{use:.1%}" if use else ""] * with_speeds

    rows = [["What", "Result", *["Tokens/s", "MFU", "Plain form", "MFU"] * with_speeds, "Detail"]]
    for one in lines:
        speeds = *speed(one.tokens_per_s, one.mfu), *speed(one.plain_tokens_per_s, one.plain_mfu)
        rows.append([one.what, one.result, *speeds, one.detail])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
