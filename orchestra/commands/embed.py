"""The verb `embed`: a vector for each item of an input, in a new file."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from orchestra.config.identity import within_upload
from orchestra.config.recipes import Layer
from orchestra.contract.inputs import InputFile, find_files
from orchestra.contract.outputs import output_file
from orchestra.contract.registry import is_built_in
from orchestra.contract.workload import Workload
from orchestra.errors import ConfigError, InputError, StorageError
from orchestra.inference.items import ItemInput, Paths, count_reasons, open_for_input
from orchestra.inference.listing import REASON
from orchestra.inference.load import GivenWorkload
from orchestra.inference.pooling import Items
from orchestra.inference.predictor import open_predictor
from orchestra.inference.resume import kept_work
from orchestra.inference.settings import as_layer
from orchestra.inference.tasks import PRETRAINED
from orchestra.preparation.input import blocks_root
from orchestra.runs.progress import Progress, notices_shown
from orchestra.runs.settings import Overrides
from orchestra.storage import Location

FORMAT_VERSION = 1
_PARQUET = (".parquet", ".pq")
Writer = Callable[[Path, Iterable[pa.Table]], None]


def embed(
    path: str | os.PathLike[str],
    input: Paths,
    out: str | os.PathLike[str],
    settings: Overrides = None,
    *,
    windows: bool = False,
    checkpoint: str | int = "last",
    workload: GivenWorkload = None,
) -> dict[str, Any]:
    """Write a row for each item of `input` to `out`, or with `windows` one for each window.

    `input` takes the forms of `data.path`; None suits a workload that finds its own data.
    Returns the counts of what was written, as `orchestra embed --json` prints them.
    After an interruption, the same call goes on from the rows that were finished.
    """
    layers = [Layer({"data.path": input}), as_layer(settings)]
    with notices_shown():
        return run_embed(path, layers, out, windows, checkpoint, workload, Progress())


def run_embed(
    path: str | os.PathLike[str],
    layers: Sequence[Layer],
    out: str | os.PathLike[str],
    windows: bool,
    checkpoint: str | int,
    given: GivenWorkload,
    progress: Progress,
) -> dict[str, Any]:
    saved, size = open_for_input(path, layers, checkpoint, given)
    workload, target = saved.workload, Location.of(out)
    if within_upload(target.uri) is not None:
        raise ConfigError(
            f"{target} is inside the job's working directory, which Ray deletes after the job. "
            "Give an absolute path on shared storage, or an s3:// or gs:// URI."
        )
    result: dict[str, Any] = {"path": str(target), "step": saved.step}
    result |= {"rows": 0, "width": 0, "skipped": {}}
    with ExitStack() as stack:
        # Only a user's source() may need Ray. For the others, a bad path is refused before it.
        early = is_built_in(type(workload))
        predictor = None if early else stack.enter_context(open_predictor(saved, size, progress))
        source = ItemInput(saved)
        kept = stack.enter_context(kept_work(blocks_root(workload), target))
        file = stack.enter_context(output_file(out, [*source.files, *_named_files(workload)]))
        kept.note_draft(file)
        write = _writer(workload, target)
        predictor = predictor or stack.enter_context(open_predictor(saved, size, progress))
        staged = stack.enter_context(source.staged(predictor, kept))
        items = stack.enter_context(closing(staged.items((PRETRAINED,), windows)))
        try:
            write(file, _tables(items, result))
        except OSError as error:
            raise StorageError(
                f"Cannot write {target}: {error}. Check that there is room, and permission."
            ) from None
    return result


def _named_files(workload: Workload) -> Iterator[InputFile]:
    """A source need not count a list of its files among them."""
    path = workload.config.data.path
    for entry in path if isinstance(path, list) else [path]:
        with suppress(InputError, ConfigError):
            if entry and len(files := find_files(entry)) == 1 and not os.path.isdir(entry):
                yield from files


def _writer(workload: Workload, target: Location) -> Writer:
    name = target.name.lower()
    if name.endswith(_PARQUET):
        return _write_parquet
    writers = workload.embedding_writers()
    for suffix, write in writers.items():
        if name.endswith(suffix) and target.exists():  # It may well be another data set.
            raise InputError(
                f"{target} exists, and only a new one is written. Choose another name."
            )
        if name.endswith(suffix):
            return write
    raise ConfigError(
        f"{target} does not name a format for these embeddings. "
        f"End it in {' or '.join([_PARQUET[0], *writers])}."
    )


def _tables(stream: Iterable[Items], result: dict[str, Any]) -> Iterator[pa.Table]:
    """The output's rows. They are counted into `result` as they pass."""
    for items in stream:
        table, vectors = items.table, items.vectors[PRETRAINED]
        missing, width = table[REASON].is_valid().to_numpy(), vectors.shape[1]
        # Not of a fixed size: readers disagree about a null among those in Parquet.
        offsets = pa.array(np.append(0, np.cumsum(~missing)) * width, pa.int32())
        values = pa.array(vectors[~missing].ravel())
        embedding = pa.ListArray.from_arrays(offsets, values, mask=pa.array(missing))
        reasons, table = table[REASON], table.drop_columns(REASON)
        table = table.add_column(4, "embedding", embedding).add_column(5, REASON, reasons)
        result.update(rows=result["rows"] + len(table), width=width)
        count_reasons(result["skipped"], table)
        about = {"format_version": FORMAT_VERSION, "step": result["step"], "width": width}
        yield table.replace_schema_metadata({f"orchestra.{k}": str(v) for k, v in about.items()})


def _write_parquet(path: Path, tables: Iterable[pa.Table]) -> None:
    import pyarrow.parquet

    rest = iter(tables)
    first = next(rest)
    repeated = ["file", "name", REASON]
    with pyarrow.parquet.ParquetWriter(path, first.schema, use_dictionary=repeated) as writer:
        for table in chain([first], rest):
            writer.write_table(table)
