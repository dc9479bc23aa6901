"""The table of variant scores, written as it grows: tab-separated, CSV or Parquet."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from orchestra import InputError, escape_formula
from orchestra.workloads.genome.info import Carried
from orchestra.workloads.genome.vcf import Record
from orchestra.workloads.genome.writing import PARQUET, existing, open_text

_ROW_GROUP = 1 << 14
_TABLE = re.compile(r"\.([tc]sv(\.gz)?|parquet|pq)$", re.IGNORECASE)
_COLUMNS = {"chrom": str, "pos": int, "id": str, "ref": str, "alt": str, "score": float}
_COLUMNS["reason"] = str


class Scored(NamedTuple):
    record: Record
    cells: list[str]
    scores: list[float | str]
    """For each ALT, its score or the reason that it has none."""


def is_table_name(name: str) -> bool:
    return bool(_TABLE.search(name))


def require_table_name(name: str) -> None:
    if name.lower().removesuffix(".gz").endswith((".bcf", ".bgz", ".xlsx", ".json")):
        raise InputError(f"{name} names no format. End it in .tsv, .csv, .parquet or .vcf.")
    if name.lower().endswith((".parquet.gz", ".pq.gz")):
        raise InputError(f"{name}: Parquet is compressed already. Leave out the .gz.")
    if not is_table_name(name) and existing(name):
        raise InputError(
            f"{name} exists, and only a .tsv, .csv or .parquet file is replaced. "
            "Give the output another name."
        )


def write_table(records: Iterable[Scored], carried: Carried, path: Path, name: str) -> None:
    """`name` is what the file at `path` will be called, and chooses the format."""
    more = {f"info.{key}" if key in _COLUMNS else key: kind for key, kind in carried.kinds.items()}
    name, columns, rows = name.lower(), _COLUMNS | more, _rows(records, carried)
    if name.endswith(PARQUET):
        _write_parquet(rows, columns, path)
        return
    separator = "," if name.removesuffix(".gz").endswith(".csv") else "\t"
    with open_text(path, name) as file:
        writer = csv.writer(file, delimiter=separator, lineterminator="\n")
        writer.writerow(map(escape_formula, columns))
        writer.writerows(map(escape_formula, row) for row in rows)


def _rows(records: Iterable[Scored], carried: Carried) -> Iterator[tuple[Any, ...]]:
    for record, cells, scores in records:
        for alt, score, more in zip(record.alts, scores, carried.of(record, cells), strict=True):
            result = (None, score) if isinstance(score, str) else (score, None)
            yield record.chrom, record.pos, record.id, record.ref, alt, *result, *more


def _write_parquet(rows: Iterator[tuple[Any, ...]], columns: dict[str, type], path: Path) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    types = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
    schema = pa.schema([(name, types[kind]) for name, kind in columns.items()])
    with parquet.ParquetWriter(path, schema) as writer:
        while group := list(islice(rows, _ROW_GROUP)):
            writer.write_table(pa.table(list(zip(*group, strict=True)), schema=schema))
