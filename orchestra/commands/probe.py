"""The verb `probe`: how well a linear classifier reads labels from a model's embeddings."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from orchestra.config.recipes import Layer
from orchestra.contract.registry import is_users
from orchestra.contract.workload import defines, unwrapped
from orchestra.errors import ConfigError, InputError
from orchestra.inference.items import ItemInput, Paths, Staged, open_for_input
from orchestra.inference.labelling import Labelling, Labels
from orchestra.inference.linear import choose_sample, cross_validate, make_splits
from orchestra.inference.listing import REASON, file_paths
from orchestra.inference.load import GivenWorkload
from orchestra.inference.predictor import open_predictor
from orchestra.inference.settings import as_layer
from orchestra.inference.tasks import PRETRAINED, SIMPLE, UNTRAINED
from orchestra.runs.progress import Progress, notices_shown
from orchestra.runs.settings import Overrides


def probe(
    path: str | os.PathLike[str],
    input: Paths,
    labels: str | os.PathLike[str] | None = None,
    settings: Overrides = None,
    *,
    column: str | None = None,
    groups: str | None = None,
    checkpoint: str | int | None = None,
    workload: GivenWorkload = None,
    missing: Sequence[str] | None = None,
) -> dict[str, Any]:
    """Cross-validate a linear classifier on the model, an untrained one and simple features.

    `labels` is a table, of which `column` may choose one, or a column that the input itself has.
    Items with the same value in the column `groups` are held out together: by default those of one
    speaker or donor, and with "none" no two. `missing` lists the labels that stand for none.
    """
    layers = [Layer({"data.path": input}), as_layer(settings)]
    wanted = Labels.of(labels, column, groups, missing)
    with notices_shown():
        return run_probe(path, layers, wanted, checkpoint, workload, Progress())


def run_probe(
    path: str | os.PathLike[str],
    layers: Sequence[Layer],
    labels: Labels,
    checkpoint: str | int | None,
    given: GivenWorkload,
    progress: Progress,
) -> dict[str, Any]:
    saved, size = open_for_input(path, layers, checkpoint, given)
    workload = saved.workload
    labelling = Labelling(labels, workload)
    asked = labelling.asked()
    kinds: tuple[str, ...] = (PRETRAINED, UNTRAINED)
    if defines(unwrapped(workload), "simple_features"):
        kinds += (SIMPLE,)
    seed = workload.config.run.seed
    with ExitStack() as stack:
        # Only a user's source() may need Ray.
        source = ItemInput(saved, asked) if not is_users(workload) else None
        predictor = stack.enter_context(open_predictor(saved, size, progress))
        source = source or ItemInput(saved, asked)
        staged = stack.enter_context(source.staged(predictor))
        items = pa.concat_tables(staged.tables())
        found = labelling.of(items, file_paths(source.files))
        if len(found.columns) > 1:
            raise ConfigError("A probe reads one column of labels. Name one.")
        (classes,) = found.columns.values()
        reasons = items[REASON].to_pylist()
        sample = choose_sample(classes, found.groups, reasons, seed, labels.missing)
        splits = make_splits(sample, seed)
        vectors = _vectors(staged, kinds, sample.places)
    sizes = Counter(sample.classes.tolist())
    result: dict[str, Any] = {
        "path": str(saved.place),
        "step": saved.step,
        "items": len(sample.places),
        "classes": dict(sizes.most_common()),
        "splits": len(splits),
        "groups": found.grouped_by,
        "skipped": sample.skipped,
        "largest_class": max(sizes.values()) / len(sample.places),
        SIMPLE: None,
    }
    for done, kind in enumerate(kinds, 1):
        result[kind] = cross_validate(vectors[kind], sample.classes, splits)
        progress.advance("Probing", done, len(kinds))
    return result


def _vectors(
    staged: Staged, kinds: tuple[str, ...], places: NDArray[np.int64]
) -> dict[str, NDArray[Any]]:
    """Only those of the sample are kept."""
    parts: dict[str, list[NDArray[Any]]] = {kind: [] for kind in kinds}
    first = 0
    with closing(staged.items(kinds)) as stream:
        for items in stream:
            low, high = np.searchsorted(places, [first, first + len(items.table)])
            own = places[low:high] - first
            first += len(items.table)
            for kind in kinds:
                parts[kind].append(vectors := items.vectors[kind][own])
                if len(failed := own[~np.isfinite(vectors).all(1)]):
                    raise InputError(
                        f"The {kind.replace('_', ' ')} vector of {items.table['name'][failed[0]]} "
                        "has NaN or infinity. Choose another checkpoint, or mend or unlabel it."
                    )
    return {kind: np.concatenate(found) for kind, found in parts.items()}
