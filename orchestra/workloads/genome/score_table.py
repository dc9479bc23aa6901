"""The table of variant scores, written as it grows: tab-separated, CSV or Parquet."""

import csv
import gzip
import os
import re
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from orchestra import InputError, escape_formula, find_files

_ROW_GROUP = 1 << 16
_TABLE = re.compile(r"\.([tc]sv(\.gz)?|parquet|pq)$", re.IGNORECASE)


class ScoreRow(NamedTuple):
    chrom: str
    pos: int
    id: str
    ref: str
    alt: str
    score: float | None
    reason: str | None


def is_table_name(name: str) -> bool:
    return bool(_TABLE.search(name))


def require_table_name(name: str) -> None:
    if name.lower().removesuffix(".gz").endswith((".vcf", ".bcf", ".bgz", ".xlsx", ".json")):
        raise InputError(f"{name}: scores are a table. End its name in .tsv, .csv or .parquet.")
    if name.lower().endswith((".parquet.gz", ".pq.gz")):
        raise InputError(f"{name}: Parquet is compressed already. Leave out the .gz.")
    if not is_table_name(name) and _exists(name):
        raise InputError(
            f"{name} exists, and only a .tsv, .csv or .parquet file is replaced. "
            "Give the output another name."
        )


def _exists(name: str) -> bool:
    try:  # It may be in a bucket.
        return os.path.isfile(name) or bool(find_files(name))
    except InputError:
        return False


def write_table(rows: Iterable[ScoreRow], path: Path, name: str) -> None:
    """`name` is what the file at `path` will be called, and chooses the format."""
    name = name.lower()
    if name.endswith((".parquet", ".pq")):
        _write_parquet(rows, path)
        return
    separator = "," if name.removesuffix(".gz").endswith(".csv") else "\t"
    opener = gzip.open if name.endswith(".gz") else open
    with opener(path, "wt", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=separator, lineterminator="\n")
        writer.writerow(ScoreRow._fields)
        writer.writerows(map(escape_formula, row) for row in rows)


def _write_parquet(rows: Iterable[ScoreRow], path: Path) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    numbers = {"pos": pa.int64(), "score": pa.float64()}
    schema = pa.schema([(name, numbers.get(name, pa.string())) for name in ScoreRow._fields])
    remaining = iter(rows)
    with parquet.ParquetWriter(path, schema) as writer:
        while group := list(islice(remaining, _ROW_GROUP)):
            writer.write_table(pa.table(list(zip(*group, strict=True)), schema=schema))
