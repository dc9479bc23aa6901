"""Trying a workload in the process that will then train it, without leaving a mark on it."""

import copy
import pickle
import types
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch

from orchestra.blocks.user_code import reached, worker_hooks
from orchestra.blocks.values import Code
from orchestra.contract.workload import Workload, unwrapped

_COPIED_BYTES = 256 << 20


@contextmanager
def stand_in(workload: Workload) -> Iterator[Workload]:
    """A copy. Meanwhile every variable that the workers' hooks use holds a copy too.

    What cannot be copied stays shared, as do arrays beyond `_COPIED_BYTES`.
    """
    double = copy.copy(workload)
    own = unwrapped(double)
    variables = reached(own, worker_hooks(type(own)))[1].variables()
    copier = _Copier({id(unwrapped(workload)): own, id(own): own})
    with ExitStack() as undo:
        for holder, name, value in variables:
            undo.callback(_assign, holder, name, value)
            _assign(holder, name, copier.copy(value))
        yield double


def _assign(holder: Any, name: str, value: object) -> None:
    if isinstance(holder, types.CellType):
        holder.cell_contents = value
    elif isinstance(holder, dict):
        holder[name] = value
    elif isinstance(holder, type):
        if vars(holder).get(name) is not value:  # An enum refuses even its own members.
            with suppress(AttributeError, TypeError):
                setattr(holder, name, value)
    else:
        object.__setattr__(holder, name, value)


class _Copier(pickle.Pickler):
    """It pickles only to find, at any depth, what `deepcopy` is to leave alone."""

    def __init__(self, copies: dict[int, Any]) -> None:
        super().__init__(types.SimpleNamespace(write=len))
        self._copies, self._room = copies, _COPIED_BYTES

    def copy(self, value: object) -> object:
        with suppress(Exception):  # A __reduce__ may raise anything.
            self.dump(value)
            copies = dict(self._copies)  # A failure leaves half-made objects in it.
            value, self._copies = copy.deepcopy(value, copies), copies
        return value

    def persistent_id(self, value: Any) -> object:
        if isinstance(value, Code) or id(value) in self._copies:
            return 0
        if not isinstance(value, np.ndarray | torch.Tensor):
            return None
        if value.nbytes > self._room:
            self._copies[id(value)] = value
        else:
            self._room -= value.nbytes
        return 0
