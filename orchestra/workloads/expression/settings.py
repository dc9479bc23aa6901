"""The expression workload's `data.*`, `model.*` and `objective.*` keys."""

from dataclasses import dataclass

from orchestra import ConfigError, DataSettings, setting

MAX_GENES = 1_000_000


@dataclass
class ExpressionData(DataSettings):
    length: int | None = setting(
        None, "Ranks: the genes kept for each cell. Default: 2,048.", minimum=1, fixed=True
    )
    encoding: str = setting(
        "ranks",
        "`ranks`: a cell's genes in order of expression, for BERT. "
        "`bins`: a level for every gene, for the Performer.",
        choices=("ranks", "bins"),
        fixed=True,
    )
    genes: str | None = setting(
        None,
        "The vocabulary, in order: a list of symbols or Ensembl ids, or an HDF5 matrix that has "
        "them. Default: every gene that the training files name.",
        path=True,
        per_input=True,
        fixed=True,
    )
    gene_key: str = setting(
        "auto",
        "What names a file's genes: `symbol`, `ensembl` or a column. `auto`: what matches best.",
    )
    gene_vectors: str | None = setting(
        None,
        "The Performer's gene table: `.npy` in vocabulary order, or word2vec text.",
        path=True,
        per_input=True,
        fixed=True,
    )
    max_missing_vectors: float = setting(
        0.05, "The share of genes that `gene_vectors` may lack.", minimum=0, maximum=1
    )
    min_gene_overlap: float = setting(
        0.1,
        "`embed` and `probe` refuse a file that has less than this share of the model's genes.",
        minimum=0,
        maximum=1,
    )
    layer: str = setting("X", "The matrix of an `.h5ad` file: `X`, `raw`, or a layer's name.")
    genome: str | None = setting(None, "The genome to take from a 10x `.h5` file with several.")
    genes_in: str = setting(
        "auto", "Where a table has its genes.", choices=("auto", "rows", "columns"), per_input=True
    )
    values: str = setting(
        "auto",
        "What a matrix holds, where its numbers do not show it. `counts` stands for any linear "
        "scale; the others are logarithms of 1 + x.",
        choices=("auto", "counts", "log", "log2", "log10"),
        per_input=True,
    )
    min_genes: int = setting(
        200, "Drop cells in which fewer of the vocabulary's genes are detected.", minimum=1
    )
    split_by: str = setting(
        "cell",
        "What is held out whole: `cell`, `file`, or an `obs` column such as a donor.",
        per_input=True,
    )
    obs: list[str] = setting([], "Columns of `obs` to keep with the rows, as text.", per_input=True)
    end_tokens: bool = setting(
        False,
        "Ranks: put <cls> and <eos> around the genes, within `length`, as V2 does.",
        fixed=True,
    )

    def __post_init__(self) -> None:
        if self.end_tokens and (self.encoding == "bins" or (self.length or 3) < 3):
            raise ConfigError(
                "data.end_tokens needs ranks, and a data.length of 3 or more. Set it to false."
            )
        if self.encoding == "bins" and self.length is not None:
            raise ConfigError(
                f"data.length={self.length} does not apply to bins: a row has a position for "
                "every gene. Set data.length=null, and choose the genes with data.genes."
            )
        if self.encoding == "ranks" and self.gene_vectors:
            raise ConfigError(
                "data.gene_vectors serves the Performer, which reads bins. "
                "Remove it, or use the recipe scbert."
            )


@dataclass
class ExpressionModel:
    width: int = setting(256, "The size of a position's state.", minimum=1)
    layers: int = setting(6, "Transformer layers.", minimum=1)
    heads: int = setting(4, "Attention heads.", minimum=1)
    feed_forward_width: int = setting(512, "The inner size of each layer's MLP.", minimum=1)
    dropout: float = setting(0.02, "On states, and in BERT on attention.", minimum=0, below=1)
    activation_checkpointing: bool = setting(
        False, "Recompute each layer in the backward pass, to save memory."
    )
    head_width: int = setting(64, "Performer: the size of a head.", minimum=1)
    random_features: int | None = setting(
        None, "Performer: random features. Default: d ln d, for heads of size d.", minimum=1
    )
    redraw_every: int = setting(
        1000, "Performer: steps between draws of the random features; 0 for never.", minimum=0
    )
    learn_genes: bool = setting(False, "Performer: train the gene table, which is else frozen.")


@dataclass
class ExpressionObjective:
    mask_fraction: float = setting(
        0.15, "The share of a cell's non-zero tokens to predict.", above=0, maximum=1
    )
    warm_restarts: bool = setting(
        False,
        "Use scBERT's cycles between `optim.min_lr` and `optim.lr`, in place of "
        "`optim.schedule` and the warm-up.",
    )
