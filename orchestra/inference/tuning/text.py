"""Transcripts: their letters, CTC's loss and best path, and the errors in words and letters."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from orchestra.inference.listing import REASON
from orchestra.inference.pooling import Items
from orchestra.inference.tuning.task import IGNORED, Task

if TYPE_CHECKING:
    from torch import Tensor

BLANK = "<pad>"
Array = NDArray[Any]


def code_points(texts: Sequence[str], length: int) -> Array:
    """Not classes: a held-out transcript may have a letter that no training one has."""
    points = np.array(texts, f"<U{length}").view(np.int32)
    return points.reshape(len(texts), length)


def from_code_points(points: Tensor) -> list[str]:
    return ["".join(map(chr, filter(None, row))) for row in points.tolist()]


def positions_needed(text: str) -> int:
    """CTC puts a blank between the two of a double letter."""
    return len(text) + sum(map(str.__eq__, text, text[1:]))


def loss(task: Task, logits: Tensor, real: Tensor, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
    """The total, and the number of letters."""
    import torch

    places = {letter: place for place, letter in enumerate(task.classes)}
    rows = [[places[letter] for letter in text if letter in places] for text in texts]
    targets = torch.tensor([place for row in rows for place in row], dtype=torch.long)
    sizes, scores = torch.tensor(list(map(len, rows))), logits.log_softmax(-1).transpose(0, 1)
    if torch.are_deterministic_algorithms_enabled():  # The GPU's kernel is not.
        scores = scores.cpu()
    total = torch.nn.functional.ctc_loss(
        scores, targets.to(scores.device), real.sum(1).cpu(), sizes, task.blank, "sum", True
    )
    return total.to(logits.device), sizes.sum()


def best_path(task: Task, logits: Tensor, real: Tensor) -> Tensor:
    """The class at each position where a letter begins; elsewhere `IGNORED`. NaN stays NaN."""
    best = logits.argmax(-1)
    begins = real & (best != task.blank)
    begins[:, 1:] &= best[:, 1:] != best[:, :-1]
    return best.masked_fill(~begins, IGNORED) + 0 * logits.sum(-1)


def spelt(task: Task, paths: Array) -> Array:
    classes = np.array(task.classes, object)
    rows = np.nan_to_num(paths, nan=IGNORED).round().astype(int)
    return np.array(["".join(classes[row[row >= 0]]).strip() for row in rows], object)


def error_sums(found: Iterable[str], true: Iterable[str]) -> Array:
    """Wrong words and true words, then wrong letters and true letters."""
    from rapidfuzz.distance.Levenshtein import distance

    sums = np.zeros(4)
    for ours, theirs in zip(found, true, strict=True):
        words = theirs.split()
        sums += distance(ours.split(), words), len(words), distance(ours, theirs), len(theirs)
    return sums


def transcribed(task: Task, stream: Iterable[Items], kind: str) -> Iterator[pa.Table]:
    """From windows to items, with the column `prediction`. Their texts are joined by a space."""
    held: dict[str, Any] | None = None
    for windows in stream:
        table = windows.table.append_column("prediction", [spelt(task, windows.vectors[kind])])
        done: list[dict[str, Any]] = []
        for row, begins in zip(table.to_pylist(), windows.firsts, strict=True):
            if held is None or begins:
                done, held = [*done, held] if held else done, row
            else:
                text = f"{held['prediction']} {row['prediction']}".strip()
                held |= {"end": row["end"], "prediction": text, REASON: held[REASON] or row[REASON]}
        yield pa.Table.from_pylist(done, table.schema)
    if held:
        yield pa.Table.from_pylist([held], table.schema)
