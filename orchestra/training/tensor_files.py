"""Tensors as safetensors files in the host's memory, copied one by one to where they belong.

The library would want its own copy of them first, and would then make another for the file.
"""

import json
from collections.abc import Mapping

import torch
from torch import Tensor

from orchestra.errors import ConfigError
from orchestra.training.checkpoint import file_names

FILE_BYTES = 2 * 10**9
"""No file is larger, unless it holds one tensor alone."""
_TYPES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "complex64": "C64",
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}


class TensorFiles:
    """Each `fill` overwrites the last, in the same memory unless the tensors' sizes changed."""

    def __init__(self, stem: str) -> None:
        self._stem = stem
        self._buffers: list[Tensor] = []
        self.places: dict[str, str] = {}
        """The file that holds each tensor."""

    def fill(self, tensors: Mapping[str, Tensor]) -> dict[str, memoryview]:
        parts = _divide(tensors)
        headers = [_header(part) for part in parts]
        sizes = [len(h) + _size(part) for h, part in zip(headers, parts, strict=True)]
        if sizes != list(map(len, self._buffers)):
            self._buffers.clear()
            # Not pinned: pinning waits for the device, which in a rescue may never answer.
            self._buffers += [torch.empty(size, dtype=torch.uint8, device="cpu") for size in sizes]
        files, self.places = {}, {}
        names = file_names(self._stem, len(parts))
        for name, buffer, header, part in zip(names, self._buffers, headers, parts, strict=True):
            files[name] = buffer.numpy().data
            files[name][: len(header)] = header
            _copy(part, buffer[len(header) :])
            self.places |= dict.fromkeys(part, name)
        return files


def _divide(tensors: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    """The widest types come first, so that every tensor is aligned."""
    parts: list[dict[str, Tensor]] = [{}]
    used = 0
    for name, tensor in sorted(tensors.items(), key=lambda item: (-item[1].itemsize, item[0])):
        if parts[-1] and used + tensor.nbytes > FILE_BYTES:
            parts.append({})
            used = 0
        parts[-1][name] = tensor
        used += tensor.nbytes
    return parts


def _size(part: Mapping[str, Tensor]) -> int:
    return sum(tensor.nbytes for tensor in part.values())


def _header(part: Mapping[str, Tensor]) -> bytes:
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}  # transformers asks for it.
    start = 0
    for name, tensor in part.items():
        if (kind := _TYPES.get(str(tensor.dtype).removeprefix("torch."))) is None:
            raise ConfigError(f"'{name}' is {tensor.dtype}, which safetensors cannot store.")
        span = [start, start := start + tensor.nbytes]
        entries[name] = {"dtype": kind, "shape": list(tensor.shape), "data_offsets": span}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _copy(part: Mapping[str, Tensor], into: Tensor) -> None:
    start = 0
    for tensor in part.values():
        place = into[start : (start := start + tensor.nbytes)]
        # Putting it in order on the device would take a kernel, and memory there.
        source = tensor.detach() if tensor.is_contiguous() else tensor.detach().cpu()
        place.view(tensor.dtype).view(tensor.shape).copy_(source)
