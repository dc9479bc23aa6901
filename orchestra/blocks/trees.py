"""Nested values as JSON, with their arrays set aside for a safetensors file."""

import json
import os
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy

from orchestra.errors import ConfigError

_ARRAY = "$array"


def split_arrays(value: Any, arrays: dict[str, Any], path: str) -> Any:
    """`value` as JSON. Numeric arrays and tensors go to `arrays`, under their paths."""
    if isinstance(value, np.generic) or (
        isinstance(value, np.ndarray) and value.dtype.kind not in "biuf"
    ):
        value = value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(k): split_arrays(v, arrays, f"{path}/{k}") for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [split_arrays(item, arrays, f"{path}/{i}") for i, item in enumerate(value)]
    if not hasattr(value, "dtype"):
        raise ConfigError(
            f"{path} is a {type(value).__name__}, which cannot be stored without pickle. "
            "Use numbers, text, lists, dicts and arrays."
        )
    while path in arrays:
        path += "'"
    arrays[path] = value
    return {_ARRAY: path}


def join_arrays(value: Any, arrays: Mapping[str, Any]) -> Any:
    if isinstance(value, list):
        return [join_arrays(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    if _ARRAY in value:
        return arrays[value[_ARRAY]]
    return {key: join_arrays(item, arrays) for key, item in value.items()}


def pack(value: Any, name: str) -> tuple[Any, bytes]:
    """The JSON part, and a safetensors file with the arrays."""
    arrays: dict[str, Any] = {}
    tree = split_arrays(value, arrays, name)
    return tree, safetensors.numpy.save({k: np.asarray(v, order="C") for k, v in arrays.items()})


def unpack(tree: Any, arrays: bytes) -> Any:
    return join_arrays(tree, safetensors.numpy.load(arrays))


def to_bytes(value: Any, name: str) -> bytes:
    """For a note that is only kept to save time."""
    tree, arrays = pack(value, name)
    return zlib.compress(json.dumps(tree).encode() + b"\n" + arrays, 1)


def from_bytes(content: bytes) -> Any:
    tree, arrays = zlib.decompress(content).split(b"\n", 1)
    return unpack(json.loads(tree), arrays)


def add_into(sums: dict[str, Any], values: Mapping[str, Any]) -> None:
    """Add named arrays in 64 bits, so that a compact type does not overflow."""
    for name, value in values.items():
        array = np.asarray(value)
        wide = np.float64 if array.dtype.kind == "f" else np.int64
        if name in sums:
            kind = np.result_type(sums[name], wide)
            sums[name] = np.add(sums[name], array, dtype=kind, casting="unsafe")
        else:
            sums[name] = array.astype(wide)[()]
