"""The probe itself: which items it uses, how they are split, and the classifier."""

import logging
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestra.errors import InputError
from orchestra.inference.labels import class_of, named_classes

log = logging.getLogger(__name__)
FOLDS = 5
MOST_ITEMS = 50_000
_MOST_ITERATIONS = 1000

Splits = list[tuple[NDArray[Any], NDArray[Any]]]


@dataclass(frozen=True)
class Sample:
    """The items that the probe uses."""

    places: NDArray[np.int64]
    """Among all items, in order."""
    classes: NDArray[np.str_]
    groups: NDArray[np.str_] | None
    folds: int
    skipped: dict[str, int]


def choose_sample(
    labels: Sequence[str],
    groups: Sequence[str] | None,
    reasons: Sequence[str | None],
    seed: int,
    missing: Collection[str] | None = None,
) -> Sample:
    classes = named_classes(labels, missing)
    sets = [class_of(group).casefold() for group in groups or ()]
    why = [
        reason or ("no label" if not label else "no group" if sets and not sets[place] else None)
        for place, (label, reason) in enumerate(zip(classes, reasons, strict=True))
    ]
    places = [place for place, reason in enumerate(why) if not reason]
    skipped = Counter(filter(None, why))
    if len(places) > MOST_ITEMS:
        skipped[f"beyond a random sample of {MOST_ITEMS:,}"] = len(places) - MOST_ITEMS
        places = sorted(np.random.default_rng(seed).choice(places, MOST_ITEMS, replace=False))
    sizes = Counter(classes[place] for place in places)
    folds = min(FOLDS, [*sorted(sizes.values(), reverse=True), 0, 0][1])
    rare = sum(size for size in sizes.values() if size < folds)
    if skipped["no label"] and not places:
        raise InputError(
            "No item has a label. Choose another column or table; for speakers, set "
            "data.speaker_pattern."
        )
    if folds < 2 or 2 * rare > len(places):
        some = ", ".join(f"{name!r} ({size:,})" for name, size in sizes.most_common(5)) or "none"
        raise InputError(
            f"The {len(places):,} labelled items have {len(sizes):,} classes: {some}. A probe "
            "needs two or more, of several items each. Check the column, or bin a measurement."
        )
    if rare:
        skipped[f"in a class of under {folds} items"] = rare
    places = [place for place in places if sizes[classes[place]] >= folds]
    own_groups = np.array([sets[place] for place in places]) if sets else None
    if own_groups is not None and (folds := min(folds, len(set(own_groups)))) < 2:
        raise InputError("All labelled items are in one group. Choose another column for --groups.")
    own_classes = np.array([classes[place] for place in places])
    return Sample(np.array(places, np.int64), own_classes, own_groups, folds, dict(skipped))


def make_splits(sample: Sample, seed: int) -> Splits:
    from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

    kind = StratifiedKFold if sample.groups is None else StratifiedGroupKFold
    folds = kind(sample.folds, shuffle=True, random_state=seed % 2**32)
    splits = [s for s in folds.split(sample.places, sample.classes, sample.groups) if len(s[1])]
    if any(len(set(sample.classes[train])) < 2 for train, _ in splits):
        raise InputError(
            "With whole groups held out, one class is left to learn from. "
            "Choose --groups that cut across the classes, or --groups none."
        )
    return splits


def cross_validate(vectors: NDArray[Any], classes: NDArray[Any], splits: Splits) -> dict[str, Any]:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import f1_score
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    accuracies, scores = [], []
    for train, test in splits:
        probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=_MOST_ITERATIONS))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            probe.fit(vectors[train].astype(np.float64), classes[train])
        if probe[-1].n_iter_.max() >= _MOST_ITERATIONS:
            log.warning("A probe had not converged after %d iterations.", _MOST_ITERATIONS)
        predicted = probe.predict(vectors[test].astype(np.float64))
        accuracies.append(float(np.mean(predicted == classes[test])))
        scores.append(f1_score(classes[test], predicted, average="macro"))
    return {
        "accuracy": float(np.mean(accuracies)),
        "deviation": float(np.std(accuracies, ddof=1)),
        "macro_f1": float(np.mean(scores)),
        "by_split": accuracies,
        "width": vectors.shape[1],
    }
