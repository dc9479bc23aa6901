"""The finished vectors of an output that is not whole yet, kept for the same command to go on."""

import logging
import os
import re
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

import numpy as np
import safetensors.numpy

from orchestra import __version__
from orchestra.blocks.fingerprint import digest
from orchestra.blocks.format import checksum
from orchestra.blocks.user_code import workload_state
from orchestra.config.merge import flat_settings
from orchestra.config.schema import AUTO
from orchestra.contract.workload import unwrapped
from orchestra.errors import ConfigError, InputError, StorageError
from orchestra.inference.pooling import Vectors, count_rows, joined_vectors
from orchestra.inference.predictor import Predictor
from orchestra.runs.claim import LOCK, TakenError, claim
from orchestra.storage import Location
from orchestra.storage.store import PARTIAL
from orchestra.training.exported import needs_importing, weights_digest

log = logging.getLogger(__name__)
Compute = Callable[[range], Generator[Vectors]]

_SAVE_S, _SAVE_BYTES = 2.0, 32 << 20
_VECTORS = "vectors-"
_ROWS = re.compile(r"(\d{12})-(\d{12})")
_FREE_SETTINGS = (
    "cluster.",
    "run.storage",
    "run.time_limit",
    "train.batch_size",
    "train.micro_batch_size",
)


@contextmanager
def kept_work(root: Location, output: Location) -> Iterator["KeptWork"]:
    """Leave it only once `output` is in place. One command at a time may be within it."""
    place = output.uri if output.is_remote else os.path.realpath(output.parent.uri)
    home = root / f".resume-{digest(place, output.name)}"
    work = KeptWork(home / "work", output)
    with ExitStack() as stack:
        if not home.is_remote:
            stack.callback(_remove_if_empty, home)
        try:
            stack.enter_context(claim(home))
        except TakenError:
            raise ConfigError(
                f"Another command is already writing {output}. Wait for it or stop it, or give "
                "the output another name."
            ) from None
        stack.callback((home / LOCK).remove)  # The claim's note holds it for what remains.
        work.clear(keep=_VECTORS)
        try:
            yield work
        except BaseException as error:
            with suppress(StorageError):  # It must not hide the cause.
                work.clear(keep=None if isinstance(error, InputError) else _VECTORS)
            raise
        work.clear()


class KeptWork:
    def __init__(self, directory: Location, output: Location) -> None:
        self._output = output
        self.directory = directory
        """What is put here is deleted by the next command, if this one is killed."""

    def note_draft(self, draft: Path) -> None:
        """So that the next command can delete the half-written output, if this one is killed."""
        if not self._output.is_remote:
            (self.directory / f"draft{draft.name}").write_bytes(b"", durable=False)

    def clear(self, keep: str | None = None) -> None:
        """Delete all but the entries whose names begin with `keep`."""
        entries = self.directory.children()
        unwanted = [entry for entry in entries if not (keep and entry.name.startswith(keep))]
        for entry in unwanted:
            if entry.name.startswith(f"draft{PARTIAL}"):
                (self._output.parent / entry.name.removeprefix("draft")).remove()
            entry.remove()
        self.directory.remove_unpublished(names="", seal="")  # What a killed deletion left.
        if unwanted == entries:
            self.directory.remove()

    def vectors(
        self, predictor: Predictor, count: int, identity: object, compute: Compute
    ) -> Generator[Vectors]:
        """Those of all rows, in order. `compute` is given the ranges that were not kept.

        `identity` stands for the rows, and for what is asked of the model.
        """
        rows, workload = range(count), predictor.saved.workload
        state = workload_state(unwrapped(workload))
        doubts = [f"{part} cannot be pickled by value" for part in state.unknown]
        if workload.config.train.precision == AUTO:
            doubts.append("train.precision=auto depends on the nodes")
        name = None if doubts else _VECTORS + _key(predictor, identity, state.digest)
        for entry in self.directory.children():
            if entry.name.startswith(_VECTORS) and entry.name != name:
                log.info("Starting afresh: the kept vectors may be of another model or input.")
                entry.remove()
        if name is None:
            log.warning("This command cannot resume if it is interrupted, since %s.", doubts[0])
            yield from compute(rows)
            return
        with state.own_changes_ignored():
            yield from _resumed(self.directory / name, rows, compute)


def _key(predictor: Predictor, identity: object, code: str) -> str:
    """Of all that decides the vectors."""
    saved, weights = predictor.saved, predictor.weights
    settings = flat_settings(saved.workload.config)
    return digest(
        (code, __version__, version("torch"), predictor.pool.device),
        (weights_digest(weights), needs_importing(weights), saved.step, saved.workload.dataset),
        {key: value for key, value in settings.items() if not key.startswith(_FREE_SETTINGS)},
        identity,
    )


def _resumed(directory: Location, rows: range, compute: Compute) -> Generator[Vectors]:
    found = (_ROWS.fullmatch(file.name) for file in directory.children())
    kept = [range(int(match[1]), int(match[2])) for match in found if match]
    if kept:
        done = f"{sum(map(len, kept)):,} of {len(rows):,}"
        log.info("Resuming with %s rows done, which were kept in %s", done, directory)
    position = 0
    for span in kept:
        if span.start < position:
            continue
        if (vectors := _read(file := _file(directory, span))) is None:
            log.warning("%s is damaged, so its rows are done again.", file)
            file.remove()
            continue
        if position < span.start:
            yield from _saving(directory, range(position, span.start), compute)
        position = span.stop
        yield vectors
    if position < rows.stop:
        yield from _saving(directory, rows[position:], compute)


def _saving(directory: Location, rows: range, compute: Compute) -> Generator[Vectors]:
    """A thread writes, so that the workers do not wait for their next tasks."""
    waiting: list[Vectors] = []
    first, size, saved_at = rows.start, 0, time.monotonic()
    writing: Future[bool] | None = None

    def save() -> None:
        nonlocal waiting, first, size, saved_at, writing
        may_write = writing is None or writing.result()
        parts, span = waiting, range(first, first + sum(map(count_rows, waiting)))
        waiting, first, size, saved_at = [], span.stop, 0, time.monotonic()
        if parts and may_write:
            writing = thread.submit(_write, _file(directory, span), joined_vectors(parts))

    with ThreadPoolExecutor(1) as thread, closing(compute(rows)) as results:
        try:
            for vectors in results:
                waiting.append(vectors)
                size += sum(values.nbytes for values in vectors.values())
                if size >= _SAVE_BYTES or time.monotonic() - saved_at >= _SAVE_S:
                    save()
                yield vectors
        finally:
            save()


def _file(directory: Location, rows: range) -> Location:
    return directory / f"{rows.start:012d}-{rows.stop:012d}"


def _heading(file: Location, content: bytes) -> bytes:
    """It covers the names too, so that a file in another's place counts as damaged."""
    return digest(file.parent.name, file.name, checksum(content)).encode()


def _write(file: Location, vectors: Vectors) -> bool:
    content = safetensors.numpy.save({k: np.ascontiguousarray(v) for k, v in vectors.items()})
    try:
        file.write_bytes(b"\n".join([_heading(file, content), content]), durable=False)
    except StorageError as error:
        log.warning("No more vectors are kept for resuming. %s", error)
        return False
    return True


def _read(file: Location) -> Vectors | None:
    with suppress(FileNotFoundError):
        heading, _, content = file.read_bytes().partition(b"\n")
        if heading == _heading(file, content):
            return safetensors.numpy.load(content)
    return None


def _remove_if_empty(directory: Location) -> None:
    """Another command may have claimed it already."""
    with suppress(OSError):
        directory.local().rmdir()
