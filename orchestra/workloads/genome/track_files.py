"""A track's file, written as it grows: bedGraph, bigWig or Parquet."""

from collections.abc import Callable, Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np

from orchestra import ConfigError, InputError
from orchestra.workloads.genome.reference import Reference
from orchestra.workloads.genome.writing import PARQUET, open_text

FORMAT_VERSION = 1
VALUES = ("log_likelihood", "entropy")
BEDGRAPH = (".bedgraph", ".bg", ".bdg", ".bedgraph.gz", ".bg.gz", ".bdg.gz")
_ROW_GROUP = 1 << 17


class Stretch(NamedTuple):
    contig: int
    start: int
    values: np.ndarray
    """A row for each base and a column for each of `VALUES`, with NaN where there is none."""

    def present(self, value: str) -> tuple[np.ndarray, np.ndarray]:
        column = self.values[:, VALUES.index(value)]
        (places,) = np.nonzero(~np.isnan(column))
        return self.start + places, column[places]


Writer = Callable[[Iterable[Stretch], Reference, Path, str, str], None]


def track_writer(name: str) -> Writer:
    if name.lower().endswith(PARQUET):
        return _write_parquet
    if name.lower().endswith(BEDGRAPH):
        return _write_bedgraph
    if not name.lower().endswith((".bw", ".bigwig")):
        raise InputError(f"{name} names no format. End it in .bedgraph (or .gz), .bw or .parquet.")
    if not find_spec("pyBigWig"):
        raise ConfigError(f"To write {name}, run `pip install pyBigWig`; or end it in .bedgraph.")
    return _write_bigwig


def _write_bedgraph(
    stretches: Iterable[Stretch], reference: Reference, path: Path, name: str, value: str
) -> None:
    with open_text(path, name) as file:
        for stretch in stretches:
            contig, (starts, values) = reference.names[stretch.contig], stretch.present(value)
            pairs = zip(starts.tolist(), values.tolist(), strict=True)
            file.write("".join(f"{contig}\t{at}\t{at + 1}\t{one:.6g}\n" for at, one in pairs))


def _write_bigwig(
    stretches: Iterable[Stretch], reference: Reference, path: Path, name: str, value: str
) -> None:
    import pyBigWig

    lengths = dict(zip(reference.names, reference.lengths, strict=True))
    try:
        with pyBigWig.open(str(path), "w") as file:
            file.addHeader(list(lengths.items()))
            for stretch in stretches:
                contig, (starts, values) = reference.names[stretch.contig], stretch.present(value)
                if len(starts):
                    file.addEntries(contig, starts.tolist(), values=values.tolist(), span=1)
    except RuntimeError as error:  # All that the library raises.
        raise OSError(error) from None


def _write_parquet(
    stretches: Iterable[Stretch], reference: Reference, path: Path, name: str, value: str
) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    kinds = {"chrom": pa.string(), "start": pa.int64(), "end": pa.int64(), "base": pa.string()}
    kinds |= dict.fromkeys(VALUES, pa.float32())
    schema = pa.schema(kinds, {"orchestra.format_version": str(FORMAT_VERSION)})
    counted = dict.fromkeys(("start", "end"), "DELTA_BINARY_PACKED")
    options = {"use_dictionary": ["chrom", "base"], "column_encoding": counted}
    with parquet.ParquetWriter(path, schema, **options) as writer:
        waiting, count = [], 0
        for contig, start, values in stretches:
            starts = np.arange(start, end := start + len(values))
            columns = [pa.repeat(reference.names[contig], len(values)), starts, starts + 1]
            columns.append(list(reference.letters(contig, start, end)))
            columns += [pa.array(column, from_pandas=True) for column in values.T]
            waiting.append(pa.table(columns, schema=schema))
            if (count := count + len(values)) >= _ROW_GROUP:
                writer.write_table(pa.concat_tables(waiting))
                waiting, count = [], 0
        if waiting:
            writer.write_table(pa.concat_tables(waiting))
