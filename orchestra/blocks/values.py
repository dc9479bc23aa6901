"""Hashing any value by its state, with a pickler whose output is the same in every process."""

import copyreg
import functools
import io
import marshal
import os
import pickle
import sys
import threading
import types
import weakref
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import numpy as np
import xxhash

from orchestra.blocks.usage import Authorship, functions_in
from orchestra.config.schema import Config
from orchestra.contract.inputs import InputFile
from orchestra.contract.source import Source
from orchestra.contract.workload import Workload

Code = type | types.FunctionType | types.ModuleType
_PLAIN = {str, bytes, int, float, complex, bool, types.NoneType}
_STATELESS = type(threading.Lock()), type(threading.RLock())
_MANY_ITEMS = 1000
_CHUNK_BYTES = 8 << 20
_LARGE_MAP_BYTES = 1 << 30


@dataclass
class Hashed:
    digest: str = ""
    weights: str = ""
    """The values of torch's parameters are kept apart, since they often start at random."""
    code: list[Code] = field(default_factory=list)
    """The user's classes, functions and modules in it. The digest has only their names."""
    unknown: str | None = None
    """The type of something in it that does not tell its state."""


def hashed(value: Any, authorship: Authorship, root: object = None, arrays: bool = True) -> Hashed:
    """`root` is not entered. Without `arrays` the digest is of no use, but `code` is found soon."""
    pickler = _Hasher(authorship, root, arrays)
    try:
        pickler.dump(value)
    except Exception:  # Too deep, or a __reduce__ gave what cannot be pickled.
        pickler.unknown = type(value).__name__
    if pickler.unknown:
        return Hashed(type(value).__name__, "", pickler.code, pickler.unknown)
    return Hashed(pickler.state.hexdigest(), pickler.weights.hexdigest(), pickler.code)


def attributes(owner: object) -> dict[str, Any]:
    """What a class or an instance holds, less what Python and Orchestra put there."""
    if isinstance(owner, type | types.ModuleType):
        return {
            name: value
            for name, value in vars(owner).items()
            if (functions_in(value) or not name.startswith(("__", "_abc_")))
        }
    state: Any = object.__getstate__(owner)
    held = {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state or {}
    lent = ("config", "dataset") if isinstance(owner, Workload) else ("workspace",)
    return {name: value for name, value in held.items() if name not in lent}


def name_of_code(item: Code) -> str:
    return item.__name__ if isinstance(item, types.ModuleType) else item.__qualname__


def compiled(code: types.CodeType, doc: str | None = None) -> tuple[object, ...]:
    """What runs, with no file name or line number. The file may have been edited since."""
    constants = tuple(None if isinstance(c, str) and c == doc else c for c in code.co_consts)
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return code.co_code, code.co_exceptiontable, constants, code.co_names, arguments


class _Hasher(pickle.Pickler):
    def __init__(self, authorship: Authorship, root: object, arrays: bool) -> None:
        self.state, self.weights = xxhash.xxh3_64(), xxhash.xxh3_64()
        super().__init__(types.SimpleNamespace(write=self.state.update), protocol=4)
        self.fast = True  # Or the output would show which equal strings are one object.
        self.code: list[Code] = []
        self.unknown: str | None = None
        self._authorship, self._root, self._arrays = authorship, root, arrays
        # The values are kept so that no other takes their ids.
        self._seen: dict[int, tuple[int, object]] = {id(root): (0, root)}

    def persistent_id(self, value: Any) -> object:
        """What stands for a value that pickle would show by its address, name or order."""
        kind = type(value)
        if kind in _PLAIN or kind is tuple:
            return None
        if id(value) in self._seen:
            return "again", self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value
        if isinstance(value, Code):
            return self._code(value)
        if isinstance(value, set | frozenset):
            return self._set(value)
        if kind in (list, dict) and len(value) > _MANY_ITEMS:
            with suppress(ValueError):  # Far quicker; version 2 does not show shared items.
                return xxhash.xxh3_128_digest(marshal.dumps(value, 2))
        return None if kind in (list, dict) else self._object(value)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        with suppress(Exception):  # A __reduce__ may raise anything.
            # Ray's objects stand for what is elsewhere.
            if not kind.__module__.startswith("ray."):
                reduce = copyreg.dispatch_table.get(kind)
                reduced = reduce(value) if reduce else value.__reduce_ex__(4)
                return (str, (reduced,)) if isinstance(reduced, str) else reduced
        self.unknown = kind.__name__
        return str, ()

    def _code(self, item: Code) -> object:
        if self._authorship.is_users(item):
            self.code.append(item)
            return "own", len(self.code)
        name = getattr(item, "__module__", None), name_of_code(item)
        if not isinstance(item, types.FunctionType):
            return name
        cells = []
        for cell in item.__closure__ or ():
            with suppress(ValueError):  # Not yet assigned.
                cells.append(cell.cell_contents)
        if wrapped := getattr(item, "__wrapped__", None):  # A decorator may keep any machinery.
            return item.__code__.co_name, wrapped, [c for c in cells if type(c) in _PLAIN]
        return (name, cells, item.__defaults__) if "<locals>" in item.__qualname__ else name

    def _set(self, items: Any) -> object:
        if _PLAIN.issuperset(map(type, items)):
            return "set", tuple(sorted(map(repr, items)))
        parts = []
        for item in items:
            parts.append(inner := _Hasher(self._authorship, self._root, self._arrays))
            inner.dump(item)
            self.unknown = self.unknown or inner.unknown
        parts.sort(key=lambda part: (part.state.digest(), list(map(name_of_code, part.code))))
        self.code += [item for part in parts for item in part.code]
        return "set", tuple((part.state.digest(), part.weights.digest()) for part in parts)

    def _object(self, value: Any) -> object:
        kind, torch = type(value), sys.modules.get("torch")
        if kind in (np.ndarray, np.memmap):
            return self._array(value)
        if torch and isinstance(value, torch.Tensor):
            return self._tensor(value, torch)
        if isinstance(value, types.CodeType):
            return compiled(value)
        if isinstance(value, types.MethodType):
            return value.__func__, value.__self__
        if isinstance(value, property):
            return value.fget, value.fset
        if isinstance(value, functools.cached_property):
            return kind, value.func
        if callable(value) or isinstance(value, classmethod):
            # A library's wrapper, such as a cache or a compiler, keeps the state of its own work.
            is_wrapper = not (self._authorship.is_users(kind) or kind is functools.partial)
            if is_wrapper and (wrapped := getattr(value, "__wrapped__", None)):
                return kind, wrapped
            if torch and isinstance(value, torch.jit.ScriptFunction):
                return value.code
        if isinstance(value, Workload | Source):
            return kind, attributes(value), getattr(value, "config", None)
        if isinstance(value, Config):  # Less where the run lies and what it runs on.
            groups = value.data, value.model, value.objective
            return *groups, value.run.seed, value.train.batch_size
        if isinstance(value, Enum):
            return kind, value.name, value.value
        if isinstance(value, InputFile):  # Its content is hashed with the source's files.
            return value.name
        if isinstance(value, types.MappingProxyType):
            return kind, dict[Any, Any](value)
        if isinstance(value, weakref.ref):
            return kind, value()
        is_output = isinstance(value, io.IOBase) and (value.closed or not value.readable())
        return kind.__name__ if is_output or isinstance(value, _STATELESS) else None

    def _array(self, array: Any) -> object:
        if array.dtype.hasobject:
            return array.shape, array.tolist()
        if array.nbytes > _LARGE_MAP_BYTES and getattr(array, "mode", None) == "r":
            stat = os.stat(array.filename)
            return stat.st_size, stat.st_mtime_ns, array.shape, array.strides, array[[0, -1]]
        return str(array.dtype), array.shape, self._content(array)

    def _tensor(self, tensor: Any, torch: Any) -> object:
        if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
            return "no values"
        outline = str(tensor.dtype), tuple(tensor.shape), tensor.requires_grad
        values = tensor.detach()
        if not self._arrays:
            return outline
        if values.layout != torch.strided:
            values = values.to_sparse_coo().coalesce()
            return outline, values.indices(), values.values()
        values = values.dequantize() if values.is_quantized else values.resolve_conj()
        content = self._content(values.cpu().contiguous().flatten().view(torch.uint8).numpy())
        if isinstance(tensor, torch.nn.Parameter):
            self.weights.update(content)
            return outline
        return outline, content

    def _content(self, array: Any) -> bytes:
        hasher, rows = xxhash.xxh3_128(), np.atleast_1d(array)
        stride = max(1, _CHUNK_BYTES // max(1, rows[:1].nbytes))
        for start in range(0, len(rows) if self._arrays else 0, stride):
            hasher.update(rows[start : start + stride].tobytes())
        return hasher.digest()
