"""Reading the HDF5 files that PEPPER writes: a group of images for each region."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from orchestra import InputError, InputFile, Skipped, check_hdf5
from orchestra.workloads.pileup.settings import GENOTYPES

STRETCH = 1_000_000
MAX_IMAGE_VALUES = 1 << 16
"""The model's size grows with the image, which has 546 values in r0.7."""
_DATASETS = ("images", "contigs", "positions", "candidates")
_REMAKE = "Make the file again with PEPPER's make_train_images, or leave it out."

Stretch = tuple[str, int]


@dataclass
class Survey:
    """What a file holds."""

    file: InputFile
    groups: dict[str, int] = field(default_factory=dict)
    """Rows in each group that is to be read."""
    shapes: set[tuple[int, ...]] = field(default_factory=set)
    stretches: set[Stretch] = field(default_factory=set)
    skipped: list[Skipped] = field(default_factory=list)


@dataclass(frozen=True)
class Images:
    images: NDArray[np.int8]
    labels: NDArray[np.uint8]
    """Empty in a file that was made for inference."""
    contigs: list[str]
    positions: NDArray[np.int64]
    candidates: list[str]


@contextmanager
def opened(file: InputFile) -> Iterator[Any]:
    try:
        with h5py.File(file.local(), "r", locking=False) as root:
            yield root
    except (OSError, LookupError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{file} cannot be read as HDF5 ({error}). {_REMAKE}") from None


def summaries(root: Any) -> Any:
    """The file's groups by name. A PEPPER process that found no candidate leaves none."""
    groups = root.get("summaries")
    return groups if isinstance(groups, h5py.Group) else {}


def survey(file: InputFile, labelled_only: bool = True) -> Survey:
    found = Survey(file)
    empty = unlabelled = 0
    with opened(file) as root:
        check_hdf5(file, root)
        groups = summaries(root)
        for name in sorted(groups):
            group = groups[name]
            if not (rows := _rows(file, group, "images")):
                empty += 1
            elif labelled_only and "type_label" not in group:
                unlabelled += rows
            else:
                found.groups[name] = rows
                found.shapes.add(_checked_shape(file, group, rows))
                stretches = group["positions"][:].ravel().astype(np.int64) // STRETCH
                contigs = _text(group["contigs"][:])
                found.stretches.update(zip(contigs, stretches.tolist(), strict=True))
        counts = {
            "files with no summaries": int(not len(groups)),
            "empty groups": empty,
            "images with no label": unlabelled,
        }
    found.skipped = [Skipped(why, count, [file.name]) for why, count in counts.items() if count]
    return found


def read(file: InputFile, group: Any, rows: slice) -> Images:
    images = group["images"][rows]
    labels = group["type_label"][rows].ravel() if "type_label" in group else np.empty(0)
    narrow = images.astype(np.int8)
    for name, wrong, meaning in (
        ("images", (narrow != images).any((1, 2)), "a value beyond int8"),
        ("type_label", (labels < 0) | (labels >= len(GENOTYPES)), "a label other than 0, 1 or 2"),
    ):
        if wrong.any():
            row = rows.start + int(wrong.argmax())
            raise InputError(f"{file}: row {row} of {group.name}/{name} has {meaning}. {_REMAKE}")
    return Images(
        narrow,
        labels.astype(np.uint8),
        _text(group["contigs"][rows]),
        group["positions"][rows].ravel().astype(np.int64),
        _text(group["candidates"][rows]),
    )


def _rows(file: InputFile, group: Any, name: str) -> int:
    dataset = group.get(name) if isinstance(group, h5py.Group) else None
    if not (isinstance(dataset, h5py.Dataset) and dataset.shape):
        raise InputError(f"{file}: {group.name} has no array '{name}'. {_REMAKE}")
    return int(dataset.shape[0])


def _checked_shape(file: InputFile, group: Any, rows: int) -> tuple[int, ...]:
    for name in (*_DATASETS, *({"type_label"} & set(group))):
        has_rows, dataset = _rows(file, group, name) == rows, group[name]
        fits = dataset.ndim == 3 and dataset.size if name == "images" else dataset.size == rows
        kinds = "SOiu" if name in ("contigs", "candidates") else "iu"
        if not (has_rows and fits and dataset.dtype.kind in kinds):
            raise InputError(
                f"{file}: {dataset.name} is {dataset.dtype} of shape {list(dataset.shape)}, which "
                f"is not PEPPER's layout for {rows:,} images. {_REMAKE}"
            )
    shape = tuple(group["images"].shape[1:])
    if math.prod(shape) > MAX_IMAGE_VALUES:
        raise InputError(
            f"{file}: {group.name} has images of shape {list(shape)}, and the limit is "
            f"{MAX_IMAGE_VALUES:,} values in each. {_REMAKE}"
        )
    return shape


def _text(values: NDArray[Any]) -> list[str]:
    return [
        value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
        for value in values.ravel().tolist()
    ]
