"""Making a user's values into columns of one shape."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestra.contract.documents import DOCUMENT, PAD, document_key
from orchestra.errors import ConfigError, InputError


def numeric_column(name: str, values: Any) -> NDArray[Any]:
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if "bfloat" in str(values.dtype) else values
    if np.ma.is_masked(values):
        raise InputError(f"The column '{name}' has masked values. Fill them, as .filled(0) does.")
    if hasattr(values, "toarray"):
        raise InputError(f"The column '{name}' is a sparse matrix. Give .toarray() of it.")
    try:
        array = np.asarray(values)
        if array.dtype == object and array.ndim:  # Lists from Arrow come as arrays of arrays.
            array = np.array(_nested(array))
    except ValueError:
        array = np.empty(0, object)
    if array.dtype.kind not in "biuf" or array.ndim == 0 or 0 in array.shape[1:]:
        raise not_one_shape(name)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def not_one_shape(name: str) -> InputError:
    return InputError(
        f"The column '{name}' is not rows of numbers of one shape. Give ragged rows a fixed "
        "length, as orchestra.token_rows does; encode text as numbers, or leave it out."
    )


def single_precision(array: NDArray[Any]) -> NDArray[Any]:
    """numpy's default float is not torch's, and a model would refuse it."""
    return array.astype(np.float32) if array.dtype.kind == "f" and array.itemsize > 4 else array


def token_rows(
    sequences: Iterable[Sequence[int]],
    length: int,
    *,
    pack: bool = False,
    separator: int | None = None,
    pad: int = 0,
) -> dict[str, NDArray[Any]]:
    """Token sequences as the columns `tokens`, of `length` each, and `length`, the real ones.

    A long sequence becomes several rows, so no token is lost. With `pack`, sequences run on from
    one another. `separator` follows each sequence, and `pad` fills a row's end. Pass on the
    columns that begin with an underscore too: they keep a sequence on one side of the split.
    """
    if length < 1:
        raise ConfigError(f"token_rows cannot make rows of {length} tokens. Give at least 1.")
    end = np.array([] if separator is None else [separator], np.int32)
    runs = [np.concatenate([_tokens(*numbered), end]) for numbered in enumerate(sequences)]
    keys, sizes = np.array(list(map(document_key, runs)), np.uint16), list(map(len, runs))
    if pack and runs:
        runs = [np.concatenate(runs)]
    rows = [run[start : start + length] for run in runs for start in range(0, len(run), length)]
    tokens = np.full((len(rows), length), pad, np.int32)
    for target, row in zip(tokens, rows, strict=True):
        target[: len(row)] = row
    columns = {"tokens": tokens, "length": np.array([len(row) for row in rows], np.int32)}
    if not pack:
        return {**columns, DOCUMENT: np.repeat(keys, [-(-size // length) for size in sizes])}
    owners = np.repeat(keys, sizes)
    owners = np.append(owners, np.repeat(owners[-1:], tokens.size - len(owners)))
    pads = np.full(len(rows), pad, np.int32)
    return {**columns, DOCUMENT: owners.reshape(tokens.shape), PAD: pads}


def _tokens(index: int, sequence: Any) -> NDArray[np.int32]:
    with suppress(ValueError):
        given = np.asarray(bytearray(sequence) if isinstance(sequence, bytes) else sequence)
        if given.ndim == 1 and (given.dtype.kind in "iu" or not given.size):
            tokens = given.astype(np.int32)
            if (tokens == given).all():
                return tokens
    raise InputError(
        f"token_rows was given {sequence!r:.60} as sequence {index}. "
        "Give it a list of sequences, each of whole numbers that fit 32 bits, or bytes."
    )


def _nested(value: Any) -> Any:
    is_objects = isinstance(value, np.ndarray) and value.dtype == object and value.ndim
    return [_nested(item) for item in value] if is_objects else value
