"""`orchestra genome score`."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from typing import Any

from orchestra import ConfigError
from orchestra.workloads.genome.scoring import DEVICES, score

HELP = "score a VCF's substitutions by their log-likelihood ratios"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN_DIR", help="a run, an export or a release")
    parser.add_argument("fasta", metavar="FASTA", help="the genome that the variants refer to")
    parser.add_argument("vcf", metavar="VCF", help="or a table of chrom, pos, ref and alt")
    parser.add_argument("out_file", metavar="OUT_FILE", help=".tsv, .csv (or .gz) or .parquet")
    parser.add_argument(
        "workload", metavar="workload=module:Class", nargs="?", help="a subclass of your own"
    )
    parser.add_argument(
        "--checkpoint", default="last", metavar="last|best|N", help="which weights (last)"
    )
    parser.add_argument("--window", type=int, metavar="N", help="bases of context (data.length)")
    parser.add_argument("--batch-size", type=int, metavar="N", help="sites scored at a time")
    parser.add_argument("--device", default="auto", choices=DEVICES, help="auto: a GPU, if any")


def run(options: Namespace) -> dict[str, Any]:
    workload = options.workload
    if workload and not workload.startswith("workload="):
        raise ConfigError(
            f"score takes no '{workload}'. Give one FASTA and one VCF; "
            "`orchestra genome score --help` lists the options."
        )
    scores = score(
        options.run_dir,
        options.fasta,
        options.vcf,
        options.out_file,
        checkpoint=options.checkpoint,
        window=options.window,
        batch_size=options.batch_size,
        device=options.device,
        workload=workload and workload.removeprefix("workload="),
    )
    return asdict(scores)
