"""`orchestra genome generate`."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from typing import Any

from orchestra import ConfigError
from orchestra.workloads.genome.applying import DEVICES
from orchestra.workloads.genome.generation import generate

HELP = "sample sequences from a model that predicts the next base"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("run_dir", metavar="MODEL", help="a run, an export, a release or hf://OWNER/NAME")
    add("out_file", metavar="OUT_FILE", help=".fa or .fasta (or .gz)")
    add(
        "settings",
        metavar="key=value",
        nargs="*",
        default=[],
        help="data.length=N for bases of context; workload=module:Class for a subclass of your own",
    )
    add("--length", type=int, required=True, metavar="N", help="new bases in each sequence")
    add("--prompt", default="", metavar="BASES", help="what each sequence starts with")
    add("--count", type=int, default=1, metavar="N", help="sequences (1)")
    add("--seed", type=int, default=0, metavar="N", help="the same one gives the same bases (0)")
    add("--temperature", type=float, default=1.0, metavar="T", help="0 takes the likeliest (1)")
    add("--top-k", type=int, metavar="K", help="draw from the K likeliest bases (4)")
    add("--checkpoint", default="last", metavar="last|best|N", help="which weights (last)")
    add("--window", type=int, metavar="N", help="bases of context (data.length)")
    add("--batch-size", type=int, metavar="N", help="sequences drawn at a time")
    add("--device", default="auto", choices=DEVICES, help="auto: a GPU, if any")


def run(options: Namespace) -> dict[str, Any]:
    window, workload = options.window, None
    for setting in options.settings:
        key, _, value = setting.partition("=")
        if key == "data.length" and value.isdecimal():
            window = int(value)
        elif key == "workload" and value:
            workload = value
        else:
            raise ConfigError(
                f"generate takes no '{setting}'. Its settings are data.length=N and "
                "workload=module:Class; `orchestra genome generate --help` lists the options."
            )
    generated = generate(
        options.run_dir,
        options.out_file,
        length=options.length,
        prompt=options.prompt,
        count=options.count,
        seed=options.seed,
        temperature=options.temperature,
        top_k=options.top_k,
        checkpoint=options.checkpoint,
        window=window,
        batch_size=options.batch_size,
        device=options.device,
        workload=workload,
    )
    return asdict(generated)
