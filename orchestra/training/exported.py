"""Reading the weights of an export, or of a model that was released elsewhere."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import xxhash

from orchestra.errors import InputError, StorageError
from orchestra.storage import Location
from orchestra.storage.documents import conform, document
from orchestra.training.checkpoint import WEIGHTS, file_names

FORMAT_VERSION = 2
"""Version 2 allows several files of weights, and a tuned head. Any other is written as 1."""
EXPORT_RECORD = "orchestra-export.json"
CONFIG = "config.json"
WEIGHT_MAP = "model.safetensors.index.json"
"""Tells transformers which of several files holds each tensor."""
_READ_BYTES = 16 << 20
(_ONE_FILE,) = file_names(WEIGHTS, 1)
_NUMBERED = re.compile(rf"{WEIGHTS}-\d{{5}}-of-(\d{{5}})\.safetensors")


@dataclass(frozen=True)
class ExportedWeights:
    """What an export's record says of its weights."""

    step: int | None
    checksum: str
    """Of the files, one after another."""
    converted: bool
    """Whether `Workload.export_weights` changed them, so that `import_weights` must undo it."""
    copies: list[str] = field(default_factory=list)
    """Tensors that repeat a tuned head, for a class of transformers."""

    @classmethod
    def of(cls, directory: Location) -> "ExportedWeights":
        with document(directory / EXPORT_RECORD, FORMAT_VERSION, "Export again.") as stored:
            return conform(cls, stored.get("weights"))


def needs_importing(directory: Location) -> bool:
    """Whether the weights have to go through `Workload.import_weights`."""
    return not (directory / EXPORT_RECORD).exists() or ExportedWeights.of(directory).converted


def exported_files(directory: Location) -> Iterator[tuple[Location, bytes]]:
    """The weights, a file at a time. An export's checksum is checked before the last is given."""
    files, digest = weight_files(directory), xxhash.xxh3_128()
    is_export = (directory / EXPORT_RECORD).exists()
    for file in files:
        digest.update(content := file.read_bytes())
        if content.startswith(b"version https://git-lfs"):
            raise InputError(f"{file} is a Git LFS pointer. Fetch the file with `git lfs pull`.")
        if is_export and file == files[-1]:
            _require_checksum(files, digest.hexdigest())
        yield file, content


def weights_digest(directory: Location) -> str:
    """Of a checkpoint too. No file is held whole."""
    digest = xxhash.xxh3_128()
    for file in weight_files(directory):
        for start in range(0, file.size(), _READ_BYTES):
            digest.update(file.read_range(start, _READ_BYTES))
    return digest.hexdigest()


def _require_checksum(files: list[Location], found: str) -> None:
    if found != ExportedWeights.of(files[0].parent).checksum:
        which = files[0] if len(files) == 1 else f"One of the weights' files in {files[0].parent}"
        raise StorageError(f"{which} is not the file that was exported. Copy or export it again.")


def weight_files(directory: Location) -> list[Location]:
    names = [child.name for child in directory.children()]
    counts = (int(found[1]) for name in names if (found := _NUMBERED.fullmatch(name)))
    wanted = file_names(WEIGHTS, 1 if _ONE_FILE in names else max([1, *counts]))
    if not (missing := sorted(set(wanted) - set(names))):
        return [directory / name for name in wanted]
    pickles = [name for name in names if name.endswith((".bin", ".ckpt", ".pt", ".pth"))]
    if pickles and len(wanted) == 1:
        raise InputError(
            f"{directory} has its weights only in {pickles[0]}, a pickle, which can run code and "
            f"is never opened. Download the release's {_ONE_FILE}; or, if you trust the file, "
            "load it in transformers and write it with save_pretrained."
        )
    raise InputError(f"{directory} has no {missing[0]}. Copy or download it again.")
