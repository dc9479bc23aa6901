from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import orchestra


@dataclass
class Prepared:
    dataset: orchestra.Dataset
    path: Path
    table: pa.Table
    """Both splits, in input order."""

    @property
    def tokens(self):
        return np.stack(self.table["tokens"].to_numpy())

    @property
    def genes(self):
        return self.dataset.metadata["genes"]

    def __getitem__(self, column):
        return self.table[column].to_pylist()


@pytest.fixture
def prepare(tmp_path):
    """Prepare in this process, into new storage, with these `data.*` settings."""
    runs = count()

    def run(path, **data):
        settings = {"path": path, "length": None, "min_genes": 1, "obs": [], **data}
        if settings.get("encoding") != "bins":
            settings["length"] = settings["length"] or 64
        result = orchestra.prepare(
            "demo-expression",
            {
                "cluster.address": "none",
                "run.storage": tmp_path / f".storage-{next(runs)}",
                **{f"data.{key}": value for key, value in settings.items()},
            },
        )
        tables = []
        for block in sorted(Path(result.path).glob("*/*.arrow")):
            table = pa.ipc.open_file(block).read_all()
            tables.append(table.append_column("split", pa.repeat(block.parent.name, len(table))))
        table = pa.concat_tables(tables).sort_by([("file", "ascending"), ("start", "ascending")])
        return Prepared(result.dataset, Path(result.path), table)

    return run
