"""Reading the weights of an export, or of a model that was released elsewhere."""

from dataclasses import dataclass

from orchestra.blocks.format import checksum
from orchestra.errors import InputError, StorageError
from orchestra.storage import Location
from orchestra.storage.documents import conform, document
from orchestra.training.checkpoint import WEIGHTS

FORMAT_VERSION = 1
EXPORT_RECORD = "orchestra-export.json"
CONFIG = "config.json"


@dataclass(frozen=True)
class ExportedWeights:
    """What an export's record says of its weights."""

    step: int | None
    checksum: str
    converted: bool
    """Whether `Workload.export_weights` changed them, so that `import_weights` must undo it."""

    @classmethod
    def of(cls, directory: Location) -> "ExportedWeights":
        with document(directory / EXPORT_RECORD, FORMAT_VERSION, "Export again.") as stored:
            return conform(cls, stored.get("weights"))


def read_exported(directory: Location) -> tuple[bytes, bool]:
    """The weights' file, and whether it needs `Workload.import_weights`."""
    require_weights(directory)
    content = (directory / WEIGHTS).read_bytes()
    if content.startswith(b"version https://git-lfs"):
        raise InputError(
            f"{directory / WEIGHTS} is a Git LFS pointer. Fetch the file with `git lfs pull`."
        )
    if not (directory / EXPORT_RECORD).exists():
        return content, True
    expected = ExportedWeights.of(directory)
    if checksum(content) != expected.checksum:
        raise StorageError(
            f"{directory / WEIGHTS} is not the file that was exported. Copy or export it again."
        )
    return content, expected.converted


def require_weights(directory: Location) -> None:
    if (directory / WEIGHTS).exists():
        return
    names = [child.name for child in directory.children()]
    if pickles := [name for name in names if name.endswith((".bin", ".ckpt", ".pt", ".pth"))]:
        raise InputError(
            f"{directory} has its weights only in {pickles[0]}, a pickle, which can run code and "
            f"is never opened. Download the release's {WEIGHTS}; or, if you trust the file, load "
            "it in transformers and write it with save_pretrained."
        )
    raise InputError(f"{directory} has no {WEIGHTS}. Copy or download it again, as one file.")
