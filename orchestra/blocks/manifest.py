"""`manifest.json`: what a directory of blocks holds. It is written last."""

import re
from dataclasses import asdict, dataclass
from typing import Any

from safetensors import SafetensorError

from orchestra.blocks.format import SPLITS, Block, Column
from orchestra.blocks.trees import pack, unpack
from orchestra.contract.dataset import Dataset
from orchestra.errors import InputError, StorageError
from orchestra.storage import Location, require_format

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
_ARRAYS = "metadata.safetensors"
_BLOCK_FILE = re.compile(r"(train|valid)/[\w-]+\.arrow")


@dataclass(frozen=True)
class Manifest:
    directory: Location
    fingerprint: str
    source: str
    columns: list[Column]
    blocks: dict[str, list[Block]]
    dataset: Dataset
    inherits_metadata: bool

    def write(self) -> None:
        dataset = write_dataset(self.directory, self.dataset)
        splits = {
            split: {"rows": self.dataset.rows[split], "blocks": [asdict(b) for b in blocks]}
            for split, blocks in self.blocks.items()
        }
        (self.directory / MANIFEST).write_json(
            {
                "format_version": FORMAT_VERSION,
                "fingerprint": self.fingerprint,
                "source": self.source,
                "inherits_metadata": self.inherits_metadata,
                "columns": [asdict(column) for column in self.columns],
                **dataset,
                "splits": splits,
            }
        )

    @classmethod
    def read(cls, directory: Location) -> "Manifest":
        location = directory / MANIFEST
        if not location.exists():
            raise InputError(
                f"{directory} holds no finished blocks: it has no {MANIFEST}. "
                "Give the path that `orchestra prepare` printed."
            )
        stored = location.read_json()
        require_format(stored, FORMAT_VERSION, location)
        try:
            columns = [
                Column(column["name"], column["dtype"], tuple(column["shape"]), column["origin"])
                for column in stored["columns"]
            ]
            blocks = {s: [_block(b) for b in stored["splits"][s]["blocks"]] for s in SPLITS}
            dataset = read_dataset(directory, stored)
            names, inherits = (stored["fingerprint"], stored["source"]), stored["inherits_metadata"]
            return cls(directory, *names, columns, blocks, dataset, inherits)
        except (KeyError, TypeError, ValueError) as error:
            raise StorageError(
                f"{location} is damaged ({error!r}). Delete it and prepare again."
            ) from None

    def overview(self) -> dict[str, Any]:
        """What `prepare --json` and `inspect --json` print."""
        return {
            "path": str(self.directory),
            "fingerprint": self.fingerprint,
            "splits": {
                split: {"rows": self.dataset.rows[split], "blocks": len(self.blocks[split])}
                for split in SPLITS
            },
            "skipped": dict(self.dataset.skipped),
        }


def write_dataset(directory: Location, dataset: Dataset) -> dict[str, Any]:
    """Write the description's arrays into `directory`, and return the rest as JSON."""
    tree, arrays = pack(vars(dataset), "dataset")
    (directory / _ARRAYS).write_bytes(arrays)
    return dict(tree)


def read_dataset(directory: Location, stored: dict[str, Any]) -> Dataset:
    location = directory / _ARRAYS
    try:
        fields = unpack({key: stored[key] for key in Dataset.__match_args__}, location.read_bytes())
    except (FileNotFoundError, SafetensorError):
        raise StorageError(f"{location} is missing or damaged. Restore it from a copy.") from None
    shapes = {name: tuple(shape) for name, shape in fields["shapes"].items()}
    return Dataset(**{**fields, "shapes": shapes})


def _block(stored: dict[str, Any]) -> Block:
    if not _BLOCK_FILE.fullmatch(stored["file"]):
        raise ValueError(f"{stored['file']} is not a block's name")
    return Block(*(stored[key] for key in Block.__match_args__))
