"""The options that `score` and `track` share."""

from argparse import ArgumentParser, Namespace
from typing import Any

from orchestra.workloads.genome.applying import DEVICES

_SHARED = ("checkpoint", "window", "batch_size", "device", "both_strands", "workload", "settings")


def add_model_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--checkpoint", default="last", metavar="last|best|N", help="which weights (last)")
    add("--window", type=int, metavar="N", help="bases of context (data.length)")
    add("--batch-size", type=int, metavar="N", help="windows at a time")
    add("--device", default="auto", choices=DEVICES, help="auto: a GPU, if any")
    add("--both-strands", action="store_true", help="average them, as a masked model always does")


def model_options(options: Namespace) -> dict[str, Any]:
    return {name: getattr(options, name) for name in _SHARED}
