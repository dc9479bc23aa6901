"""The path of `predict`, for a command that has rows and an output of its own."""

import logging
import os
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from orchestra.config.recipes import Layer
from orchestra.config.schema import NO_CLUSTER
from orchestra.contract.inputs import InputFile
from orchestra.errors import ConfigError
from orchestra.inference.load import GivenWorkload, open_saved
from orchestra.inference.output import resumable_output, writing
from orchestra.inference.pooling import Vectors
from orchestra.inference.predictor import open_predictor
from orchestra.inference.resume import KeptWork
from orchestra.inference.settings import as_layer, reconfigure
from orchestra.inference.tasks import APPLIED, Application
from orchestra.preparation.input import blocks_root
from orchestra.runs.progress import Progress, notices_shown
from orchestra.runs.settings import Overrides
from orchestra.storage import Location

log = logging.getLogger(__name__)
shown_progress: ContextVar[Progress | None] = ContextVar("shown_progress", default=None)
_KEYS = ("run.storage", "run.time_limit", "train.precision")
_ASKING_FOR_RAY = {"cluster.address", "cluster.workers", "cluster.min_workers"}


class ModelJob:
    """Runs a saved model over your rows, on any number of workers, towards one output file.

    It works in this process, unless `settings` give `cluster.workers` or `cluster.address`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        settings: Overrides = None,
        *,
        checkpoint: str | int | None = None,
        workload: GivenWorkload = None,
    ) -> None:
        layer = as_layer(settings)
        for key in layer.values:
            if not (key.startswith("cluster.") or key in _KEYS):
                raise ConfigError(
                    f"{key} does not apply. Leave it out; here you can set cluster.*, "
                    f"{', '.join(_KEYS)}."
                )
        here = {"cluster.address": NO_CLUSTER} if _ASKING_FOR_RAY.isdisjoint(layer.values) else {}
        self._saved = open_saved(path, checkpoint, workload)
        reconfigure(self._saved, [Layer(here), layer], new_input=True)
        self._needs_no_storage = bool(here) and "run.storage" not in layer.values
        self._open: tuple[ExitStack, KeptWork] | None = None
        self.workload = self._saved.workload

    @contextmanager
    def output(
        self,
        path: str | os.PathLike[str],
        inputs: Iterable[InputFile | str | os.PathLike[str]] = (),
    ) -> Iterator[Path]:
        """As `output_file`. If the block is interrupted, what `map` has finished is kept."""
        target = Location.of(path)
        with notices_shown(), ExitStack() as stack:
            if self._needs_no_storage and not _is_writable(root := blocks_root(self.workload)):
                log.warning("%s is read-only, so this cannot resume. Set run.storage.", root)
                self.workload.config.run.storage = stack.enter_context(
                    tempfile.TemporaryDirectory()
                )
            file, kept = stack.enter_context(resumable_output(self.workload, target, inputs))
            stack.callback(setattr, self, "_open", None)
            self._open = stack, kept
            with writing(target):
                yield file

    def map(
        self,
        function: Callable[[Any, list[Any], Any], Any],
        rows: Iterable[Any],
        count: int,
        *,
        identity: object,
        batch_size: int | Mapping[str, int],
        label: str = "Running",
    ) -> Iterator[NDArray[Any]]:
        """A vector for each of the `count` rows, in order. Call it once, within `output`.

        A worker calls `function(model, some_rows, device)` for a tensor of shape (rows, width).
        Kept vectors are used again while the model and `identity` are the same, so let that stand
        for the rows and the function. `batch_size` may have a number for "cpu" and for "cuda".
        """
        if not self._open:
            raise ConfigError("Call ModelJob.map once, within `with job.output(...)`.")
        (stack, kept), self._open = self._open, None
        if not count:
            return iter(())
        progress = shown_progress.get() or Progress()
        predictor = stack.enter_context(open_predictor(self._saved, 1, progress, False))
        size = batch_size if isinstance(batch_size, int) else batch_size[predictor.pool.device]
        predictor, coming, drawn = replace(predictor, batch_size=size), iter(rows), 0

        def tasks(wanted: range, each: int) -> Iterator[Application]:
            nonlocal drawn
            for first in wanted[::each]:
                end = min(first + each, wanted.stop)
                own, drawn = list(islice(coming, first - drawn, end - drawn)), end
                if len(own) < end - first:
                    raise ConfigError(f"There are fewer than {count:,} rows. Did the input change?")
                yield Application(function, own, first)

        def compute(wanted: range) -> Generator[Vectors]:
            return predictor.map(label, None, len(wanted), lambda each: tasks(wanted, each))

        parts = stack.enter_context(closing(kept.vectors(predictor, count, identity, compute)))
        return (vector for part in parts for vector in part[APPLIED])


def _is_writable(directory: Location) -> bool:
    path = Path(directory.uri)
    existing = (one for one in (path, *path.parents) if os.path.exists(one))
    return directory.is_remote or os.access(next(existing), os.W_OK)
