"""Which of the benchmarks' rows docs/performance.md shows, and in what order.

To add one, list it here and run its benchmark. Give its method under the page's table.
"""

import statistics
from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    benchmark: str
    what: str
    """As the benchmark's rows have it."""
    title: str = ""
    """For the page, if not `what`. No two figures may share one."""
    beside: str = ""
    """Only peers whose names begin so are considered."""
    lower_is_better: bool = False
    charted: bool = False

    def __post_init__(self):
        object.__setattr__(self, "title", self.title or self.what)

    def pick(self, rows):
        """The row with the strongest peer."""
        found = [r for r in rows if r.what == self.what and r.beside.startswith(self.beside)]
        if not found:
            raise LookupError(f"it gave no '{self.what}', which benchmarks/figures.py asks for")
        strongest = min if self.lower_is_better else max
        with_peers = [row for row in found if row.theirs]
        return strongest(with_peers, key=lambda r: statistics.median(r.theirs), default=found[0])


def cost(*arguments, **options):
    return Figure(*arguments, lower_is_better=True, **options)


_SPARE = "on one worker, with a core to spare"
_PASS = "forward and backward"
_KILL = "From the kill to the next completed step"
_GENOME_ROWS = "Genome rows into batches, one core"
_CELL_ROWS = "Shuffled cells into batches"

FIGURES = [
    Figure("loop", "Training HyenaDNA tiny", "Training HyenaDNA tiny, two workers", charted=True),
    Figure("loop", f"Training HyenaDNA tiny {_SPARE}", "Training HyenaDNA tiny, one worker"),
    Figure("loop", "Training the demo's model", "Training the demo's model, two workers"),
    Figure("stock", "genome-llama, 0.8M: a step", charted=True),
    Figure("stock", "wav2vec2, 95M: a step", charted=True),
    Figure("models", f"HyenaDNA: {_PASS}"),
    Figure("models", f"Caduceus-PS: {_PASS}"),
    Figure("models", f"APC: {_PASS}"),
    Figure("models", f"scBERT: {_PASS}"),
    Figure("models", f"Geneformer: {_PASS}", charted=True),
    Figure("mixtures", "APC on LibriSpeech's lengths, grouped by length: real frames"),
    Figure(
        "variants", "Variants scored with `hyenadna`", "Scoring variants, HyenaDNA", charted=True
    ),
    Figure("variants", "Variants scored with `genome-llama`", "Scoring variants, genome-llama"),
    Figure(
        "generation",
        "Generating 1,000 bases, `genome-llama`",
        "Generating, genome-llama",
        charted=True,
    ),
    cost("start", "Command to first step of `demo`, checks on", "Start to step 1", charted=True),
    cost("restart", _KILL, "A killed worker, to the next step", charted=True),
    cost("restart", _KILL, "A killed worker, to the next full batch", "torchft, ", charted=True),
    cost("restart", "Steps lost to it", "Steps lost to a killed worker"),
    cost(
        "restart",
        "From a node's loss to the next completed step, on a spare",
        "A lost node, to the next step",
    ),
    Figure("loader", _GENOME_ROWS, "Loading genome rows", charted=True),
    Figure("loader", _GENOME_ROWS, "Loading genome rows, among loaders", "Ray Data", charted=True),
    Figure("mixtures", "Loading a mixture of 10 genomes"),
    Figure("expression_loader", _CELL_ROWS, "Loading cells", charted=True),
    Figure(
        "genome_prepare", "Preparing 300 Mb of FASTA, one core", "Preparing FASTA", charted=True
    ),
    cost("genome_prepare", "Memory in preparing 3 Gb"),
    cost(
        "mixtures",
        "Preparing a tenth more genome, as a file of data.path",
        "Preparing a tenth more genome",
    ),
    Figure("audio", "Audio files to stored features, one core", "Preparing audio", charted=True),
    cost("expression_prepare", "Preparing a million cells, with Ray's start"),
    cost("expression_prepare", "Its largest task, resident", "Memory of its largest task"),
]
