"""The one test of a fine-tuning: its best checkpoint on the items that it has never seen."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from orchestra.contract.outputs import output_file
from orchestra.contract.workload import defines
from orchestra.errors import InputError, TrainingError
from orchestra.inference.items import ItemInput, Staged
from orchestra.inference.labelling import Labelling
from orchestra.inference.pooling import WEIGHT, Vectors, count_rows, joined_vectors
from orchestra.inference.predictor import Predictor
from orchestra.inference.tasks import PREDICTED, SIMPLE, SIMPLE_POSITIONS
from orchestra.inference.tuning.examples import Examples, find_examples
from orchestra.inference.tuning.linear import Linear, fit_linear
from orchestra.inference.tuning.predictions import predicted, text_columns, write_text
from orchestra.inference.tuning.scores import CONSTANT, MODEL, Scores, sums_of
from orchestra.inference.tuning.source import EXAMPLES, labels_of
from orchestra.inference.tuning.split import TEST, TRAIN, VALID, Numbers
from orchestra.inference.tuning.task import CLASS, LABELS, NUMBER, POSITIONS, TEXT, Task
from orchestra.inference.tuning.text import spelt
from orchestra.inference.tuning.workload import Tuned
from orchestra.storage import Location

log = logging.getLogger(__name__)
PREDICTIONS = "test-predictions.csv"
_MOST_TARGETS = 20_000
"""That the linear model is fitted to, or chosen on."""
_LONGEST_FLAT_INPUT = 1024
_CONTEXT = 5
"""The positions on each side that the linear model sees, in a task of positions."""
Array = NDArray[Any]


def final_test(run: Location, predictor: Predictor) -> dict[str, Any]:
    saved, workload = predictor.saved, predictor.saved.workload
    assert isinstance(workload, Tuned)
    labelling = Labelling(labels_of(workload.config), workload)
    source = ItemInput(saved, labelling.asked())
    with source.staged(predictor, hashed=True) as staged:
        entries = pa.concat_tables(staged.listing.tables())
        with _said_already():
            found = find_examples(entries, source.files, labelling, workload.config)
        if found.digest() != workload.dataset.metadata[EXAMPLES]["digest"]:
            raise InputError(
                f"The input or its labels have changed since {run} began, so its test items are "
                "not known. Put them back to test it, or choose another run.name."
            )
        test = (_TextTest if found.task.kind == TEXT else _Test)(workload, staged, entries, found)
        with output_file((run / PREDICTIONS).uri) as file:
            write_text(",", file, test.predictions())
    tested = found.content[found.splits == TEST]
    seen = int(np.isin(tested, found.content[found.splits == TRAIN]).sum())
    if seen:
        log.warning("%s of the test's items also occur in training, and flatter it.", f"{seen:,}")
    about = {"items": len(tested), "step": saved.step, "task": found.task.kind}
    about |= {"head": workload.head, "groups": found.grouped_by, "also_in_training": seen}
    return about | test.scores.result()


class _Test:
    def __init__(self, workload: Tuned, staged: Staged, entries: pa.Table, found: Examples) -> None:
        self._staged, self._entries, self._found, self._task = staged, entries, found, found.task
        seed, inner, task = workload.config.run.seed, workload.inner, found.task
        self._random = np.random.default_rng(seed)
        self.scores = Scores(task, found.units[found.splits == TEST], seed)
        is_aligned = task.one_length and task.longest <= _LONGEST_FLAT_INPUT
        suits = {
            SIMPLE: task.kind != POSITIONS,
            SIMPLE_POSITIONS: task.kind == POSITIONS or is_aligned,
        }
        self._kinds = tuple(kind for kind in suits if suits[kind] and defines(inner, kind))

    def predictions(self) -> Iterator[pa.Table]:
        """The scores are taken as these pass."""
        task, linear, first = self._task, self._linear(), 0
        kinds = (PREDICTED, linear.kind) if linear else (PREDICTED,)
        for items, vectors in self._vectors(kinds, np.flatnonzero(self._found.splits == TEST)):
            outputs, targets = vectors[PREDICTED], self._found.targets_of(items)
            table = self._found.items.take(items)
            _require_finite(outputs, table)
            if task.kind == POSITIONS:
                yield predicted(
                    task, table.append_column(WEIGHT, [self._found.targets.sizes[items]]), outputs
                )
                outputs = outputs.reshape(len(items), -1, task.outputs)[:, : task.longest]
            else:
                labels = pa.array(_labels(task, targets))
                yield predicted(task, table, outputs).add_column(5, "label", labels)
            own, first = slice(first, first + len(items)), first + len(items)
            outputs = (outputs - task.mean) / task.deviation
            self.scores.add(MODEL, own, outputs, targets)
            self.scores.add(CONSTANT, own, np.broadcast_to(_constant(task), outputs.shape), targets)
            if linear:
                theirs = np.array([linear(one) for one in self._features(vectors[linear.kind])])
                self.scores.add(SIMPLE, own, theirs, targets)

    def _linear(self) -> Linear | None:
        if not self._kinds:
            return None
        (train, targets), (valid, wanted) = self._sample(TRAIN), self._sample(VALID)
        task = Task(CLASS, self._task.classes) if self._task.kind == POSITIONS else self._task

        def score(outputs: Array) -> float:
            return task.figures(sums_of(task, outputs, wanted))[task.metric]

        return fit_linear(task, train, targets, valid, score)

    def _sample(self, part: int) -> tuple[Vectors, Array]:
        items = self._random.permutation(np.flatnonzero(self._found.splits == part))
        items = np.sort(items[:_MOST_TARGETS])
        share = _MOST_TARGETS / (len(items) * max(1, self._task.longest))
        features, targets = [], []
        for own, vectors in self._vectors(self._kinds, items):
            labels = self._found.targets_of(own)
            if self._task.kind == POSITIONS:
                taken = (labels >= 0) & (self._random.random(labels.shape) < share)
                rows = zip(self._features(vectors[SIMPLE_POSITIONS]), taken, strict=True)
                vectors = {SIMPLE_POSITIONS: np.concatenate([row[at] for row, at in rows])}
                labels = labels[taken]
            features.append({kind: np.nan_to_num(one) for kind, one in vectors.items()})
            targets.append(labels)
        return joined_vectors(features), np.concatenate(targets)

    def _features(self, vectors: Array) -> Iterator[Array]:
        """Each item's; for positions, each position's input with that of its neighbours."""
        for row in vectors:
            if self._task.kind == POSITIONS:
                row = np.pad(row.reshape(self._task.longest, -1), ((_CONTEXT, _CONTEXT), (0, 0)))
                row = np.lib.stride_tricks.sliding_window_view(row, 2 * _CONTEXT + 1, 0)
                row = row.reshape(self._task.longest, -1)
            yield row

    def _vectors(self, kinds: tuple[str, ...], items: Numbers) -> Iterator[tuple[Numbers, Vectors]]:
        wanted, first = np.isin(self._found.item_of, items), 0
        windows = self._task.kind == POSITIONS
        with closing(self._staged.some(kinds, self._entries, wanted, windows)) as stream:
            for vectors in stream:
                yield items[first : (first := first + count_rows(vectors))], vectors


class _TextTest(_Test):
    """Beside the commonest transcript, and that of the training item with the nearest features."""

    def predictions(self) -> Iterator[pa.Table]:
        found, first = self._found, 0
        train = np.flatnonzero(found.splits == TRAIN)
        ((commonest, count),) = Counter(found.targets[train]).most_common(1)
        nearest = self._nearest(train) if SIMPLE in self._kinds else None
        kinds = (PREDICTED, SIMPLE) if nearest else (PREDICTED,)
        for items, vectors in self._vectors(kinds, np.flatnonzero(found.splits == TEST)):
            _require_finite(vectors[PREDICTED], table := found.items.take(items))
            heard, true = spelt(self._task, vectors[PREDICTED]), found.targets[items]
            table = table.append_column("prediction", [heard])
            yield text_columns(table).add_column(5, "label", [true])
            own, first = slice(first, first + len(items)), first + len(items)
            self.scores.add(MODEL, own, heard, true)
            self.scores.add(
                CONSTANT, own, np.full(len(true), commonest * (count > 1), object), true
            )
            if nearest:
                self.scores.add(SIMPLE, own, nearest(vectors[SIMPLE]), true)

    def _nearest(self, train: Numbers) -> Callable[[Array], Array]:
        from sklearn.metrics import pairwise_distances_argmin

        train = np.sort(self._random.permutation(train)[:_MOST_TARGETS])
        known = joined_vectors([one for _, one in self._vectors((SIMPLE,), train)])[SIMPLE]
        scale, texts = known.std(0).clip(min=1e-12), self._found.targets[train]
        return lambda features: texts[pairwise_distances_argmin(features / scale, known / scale)]


def _require_finite(outputs: Array, items: pa.Table) -> None:
    if not (finite := np.isfinite(outputs).all(1)).all():
        raise TrainingError(
            f"The tuned model gives NaN or infinity for {items['name'][finite.argmin()]}. "
            "Mend that item, or start a new run with a lower optim.lr."
        )


def _constant(task: Task) -> Array:
    """The commonest class, the labels that most items have, or the mean."""
    return np.zeros(1) if task.kind == NUMBER else np.array(task.shares) - 0.5


def _labels(task: Task, targets: Array) -> Any:
    classes = np.array(task.classes, object)
    if task.kind == LABELS:
        return [";".join(classes[row > 0]) for row in targets]
    return (
        targets * np.float32(task.deviation) + task.mean
        if task.kind == NUMBER
        else classes[targets]
    )


@contextmanager
def _said_already() -> Iterator[None]:
    logger = logging.getLogger("orchestra")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
