"""`orchestra genome track`."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from typing import Any

from orchestra.workloads.genome.command_options import add_model_options, model_options
from orchestra.workloads.genome.track_files import VALUES
from orchestra.workloads.genome.tracks import track

HELP = "write each base's log-likelihood and entropy"
MODEL_JOB = True


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("run_dir", metavar="MODEL", help="a run, an export, a release or hf://OWNER/NAME")
    add("fasta", metavar="FASTA", help="the genome")
    add("regions", metavar="REGION_OR_BED", help="all, chr1, chr1:1,001-2,000 or a BED file")
    add("out_file", metavar="OUT_FILE", help=".bedgraph (or .gz), .bw or .parquet")
    add_model_options(parser)
    add("--value", default=VALUES[0], choices=VALUES, help="what a bedGraph or a bigWig holds")
    add("--mask-every", type=int, metavar="N", help="masked models: hide every Nth base at once")


def run(options: Namespace) -> dict[str, Any]:
    files = options.run_dir, options.fasta, options.regions, options.out_file
    own = model_options(options) | {"value": options.value, "mask_every": options.mask_every}
    return asdict(track(*files, **own))
