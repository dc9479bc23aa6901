"""A tiny run of each built-in model, as a release stored it: `version-N/models/NAME.zip`.

`python -m tests.formats.frozen version-N` freezes, once, each of today's that is not frozen yet.
"""

import json
import shutil
import sys
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

import orchestra

HERE = {"cluster.address": "none"}


@dataclass(frozen=True)
class Thawed:
    run: Path
    blocks: Path
    export: Path
    input: Path
    embeddings: Path


def thaw(name, folder):
    shutil.unpack_archive(next(Path(__file__).parent.glob(f"version-*/models/{name}.zip")), folder)
    (run,), (blocks,) = folder.glob("runs/*-*"), folder.glob("runs/blocks/*")
    (given,) = (folder / "input").iterdir()
    return Thawed(run, blocks, folder / "export", given, folder / "embeddings.parquet")


def thaw_tuned(folder):
    """A fine-tuning with LoRA: its `run`, `export`, `table.csv` and `predictions.parquet`."""
    shutil.unpack_archive(Path(__file__).with_name("version-2") / "tuned.zip", folder / "tuned")
    return folder / "tuned"


def edit_json(path, **changes):
    """A dict is merged into the one that is there."""
    stored = json.loads(path.read_text())
    for key, value in changes.items():
        stored[key] = stored.get(key, {}) | value if isinstance(value, dict) else value
    path.write_text(json.dumps(stored))


def freeze(name, archive):
    from tests.results.small_runs import train

    with tempfile.TemporaryDirectory() as scratch, zipfile.ZipFile(archive, "x") as packed:
        folder = Path(scratch)
        (folder / "input").mkdir()
        run = train(name, folder / "input")
        orchestra.export(run.path, folder / "export")
        orchestra.embed(run.path, run.input, folder / "embeddings.parquet", HERE)
        (folder / "input/runs").rename(folder / "runs")
        for path in sorted(folder.rglob("*")):
            inside = path.relative_to(folder)
            is_spare = {"report.html", "step-2"} & {*inside.parts} or "/." in str(inside)
            if path.is_file() and not is_spare:
                packed.write(path, inside, zipfile.ZIP_DEFLATED)


if __name__ == "__main__":
    from tests.results.small_runs import MODELS

    models = Path(__file__).with_name(sys.argv[1]) / "models"
    models.mkdir(parents=True, exist_ok=True)
    for model in MODELS:
        if not any(Path(__file__).parent.glob(f"version-*/models/{model}.zip")):
            freeze(model, models / f"{model}.zip")
