"""Writing a row for each item of an input to a new file: what `embed` and `predict` share."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import chain
from pathlib import Path

import pyarrow as pa

from orchestra.config.identity import within_upload
from orchestra.contract.inputs import InputFile, find_files
from orchestra.contract.outputs import output_file
from orchestra.contract.registry import is_users
from orchestra.contract.workload import Workload
from orchestra.errors import ConfigError, InputError, StorageError
from orchestra.inference.items import ItemInput
from orchestra.inference.listing import REASON
from orchestra.inference.load import Saved
from orchestra.inference.pooling import Items
from orchestra.inference.predictor import open_predictor
from orchestra.inference.resume import KeptWork, kept_work
from orchestra.inference.tasks import PREDICTED
from orchestra.preparation.input import blocks_root
from orchestra.runs.progress import Progress
from orchestra.storage import Location

Writer = Callable[[Path, Iterable[pa.Table]], None]


def write_items(
    saved: Saved,
    batch_size: int,
    target: Location,
    kind: str,
    windows: bool,
    tables: Callable[[Iterable[Items]], Iterable[pa.Table]],
    writers: Mapping[str, Writer],
    progress: Progress,
) -> None:
    """`tables` makes the output from the items and their vectors of that `kind`.

    `writers` has the formats other than Parquet and the workload's own, by suffix.
    """
    workload = saved.workload
    opening = open_predictor(saved, batch_size, progress)
    with ExitStack() as stack:
        # Only a user's source() may need Ray. For the others, a bad path is refused before it.
        predictor = stack.enter_context(opening) if is_users(workload) else None
        source = ItemInput(saved)
        inputs = [*source.files, *_named_files(workload)]
        file, kept = stack.enter_context(resumable_output(workload, target, inputs))
        write = _writer(workload, target, writers, kind == PREDICTED)
        staged = stack.enter_context(source.staged(predictor or stack.enter_context(opening), kept))
        items = stack.enter_context(closing(staged.items((kind,), windows)))
        with writing(target):
            write(file, tables(items))


@contextmanager
def resumable_output(
    workload: Workload, target: Location, inputs: Iterable[InputFile | str | os.PathLike[str]]
) -> Iterator[tuple[Path, KeptWork]]:
    """The file to fill, and the place for the work that outlasts an interruption."""
    if within_upload(target.uri) is not None:
        raise ConfigError(
            f"{target} is inside the job's working directory, which Ray deletes after the job. "
            "Give an absolute path on shared storage, or an s3:// or gs:// URI."
        )
    with kept_work(blocks_root(workload), target) as kept, output_file(target.uri, inputs) as file:
        kept.note_draft(file)
        yield file, kept


@contextmanager
def writing(target: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Cannot write {target}: {error}. Check that there is room, and permission."
        ) from None


def revision_of(saved: Saved) -> dict[str, str]:
    return {"revision": saved.place.revision} if saved.place.revision else {}


def _named_files(workload: Workload) -> Iterator[InputFile]:
    """A source need not count a list of its files among them, nor their labels."""
    path = workload.config.data.path
    labels = getattr(workload.config.finetune, "labels", None)
    labels = labels if labels and os.path.isfile(labels) else None
    for entry in [*(path if isinstance(path, list) else [path]), labels]:
        with suppress(InputError, ConfigError):
            if entry and len(files := find_files(entry)) == 1 and not os.path.isdir(entry):
                yield from files


def _writer(
    workload: Workload, target: Location, writers: Mapping[str, Writer], predicts: bool
) -> Writer:
    name = target.name.lower()
    # A user's own formats expect embeddings.
    own = {} if predicts and is_users(workload) else workload.embedding_writers()
    for suffix, write in {".parquet": _write_parquet, ".pq": _write_parquet, **writers}.items():
        if name.endswith(suffix):
            return write
    for suffix, write in own.items():
        if name.endswith(suffix) and target.exists():  # It may well be another data set.
            raise InputError(
                f"{target} exists, and only a new one is written. Choose another name."
            )
        if name.endswith(suffix):
            return write
    raise ConfigError(
        f"{target} does not name a format for these {'predictions' if predicts else 'embeddings'}. "
        f"End it in {' or '.join([*writers, '.parquet', *own])}."
    )


def _write_parquet(path: Path, tables: Iterable[pa.Table]) -> None:
    import pyarrow.parquet

    rest = iter(tables)
    first = next(rest)
    repeated = ["file", "name", REASON]
    with pyarrow.parquet.ParquetWriter(path, first.schema, use_dictionary=repeated) as writer:
        for table in chain([first], rest):
            writer.write_table(table)
