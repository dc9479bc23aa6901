"""A cell as a vector: from the model, and without one."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestra import Batch, Positions

SIMPLE_GENES = 2000


def gene_states(model: Any, batch: Batch, genes: int, first: int) -> Positions:
    """The last layer's, for the genes that are expressed: those that the loss trains."""
    tokens = batch["tokens"].long()
    if "length" not in batch:
        return Positions(model.encode(tokens), tokens != 0)
    tokens = tokens[:, : int(batch["length"].max())]
    return Positions(model.encode(tokens), tokens >= first, places=tokens, count=genes + first)


def gene_levels(batch: Batch, frequencies: Any, first: int) -> Tensor:
    """The model's own input, for the genes that were seen most in training.

    For bins that is each gene's bin. For ranks it falls from 1 for a cell's first gene towards 0
    for its last, and is 0 for a gene that the row lacks.
    """
    tokens = batch["tokens"].long()
    if frequencies.ndim == 2:
        levels, seen = tokens.float(), frequencies.sum(1)
    else:
        places = torch.arange(tokens.shape[1], device=tokens.device)
        falling = 1 - places / batch["length"][:, None]
        levels = falling.new_zeros(len(tokens), len(frequencies)).scatter_(1, tokens, falling)
        levels, seen = levels[:, first:], frequencies[first:]
    return levels[:, torch.from_numpy(np.argsort(-seen, kind="stable")[:SIMPLE_GENES])]
