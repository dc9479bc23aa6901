"""`orchestra genome score`."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from typing import Any

from orchestra.workloads.genome.command_options import add_model_options, model_options
from orchestra.workloads.genome.scoring import score

HELP = "score a VCF's variants by their log-likelihood ratios"
MODEL_JOB = True


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("run_dir", metavar="RUN_DIR", help="a run, an export, a release or hf://OWNER/NAME")
    add("fasta", metavar="FASTA", help="the genome that the variants refer to")
    add("vcf", metavar="VCF", help="or a table of chrom, pos, ref and alt")
    add("out_file", metavar="OUT_FILE", help=".tsv, .csv, .vcf (or .gz) or .parquet")
    add_model_options(parser)
    add("--info", action="append", metavar="A,B", help="INFO fields to carry into the table")


def run(options: Namespace) -> dict[str, Any]:
    files = options.run_dir, options.fasta, options.vcf, options.out_file
    return asdict(score(*files, info=options.info or (), **model_options(options)))
