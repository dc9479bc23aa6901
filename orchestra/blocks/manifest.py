"""`manifest.json`: what a directory of blocks holds. It is written last."""

from dataclasses import asdict, dataclass
from typing import Any, TypedDict

import numpy as np
from safetensors import SafetensorError

from orchestra.blocks.format import SPLITS, Block, Column
from orchestra.blocks.trees import pack, unpack
from orchestra.contract.source import Dataset
from orchestra.errors import DamagedBlockError, InputError
from orchestra.storage import Location
from orchestra.storage.documents import MisfitError, Name, conform, document
from orchestra.storage.location import RESTORE

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
_ARRAYS = "metadata.safetensors"
_NUMERIC = {np.dtype(code).name for code in "?" + np.typecodes["AllInteger"] + "efd"}


class NoBlocksError(InputError, DamagedBlockError):
    """To a command that is given the directory it is wrong input, and to a run it is damage."""


class _Split(TypedDict):
    blocks: list[Block]


class _Splits(TypedDict):
    train: _Split
    valid: _Split


class _Listing(TypedDict):
    splits: _Splits


@dataclass(frozen=True)
class Manifest:
    directory: Location
    fingerprint: Name
    source: str
    columns: list[Column]
    blocks: dict[str, list[Block]]
    dataset: Dataset
    inherits_metadata: bool

    @property
    def folders(self) -> set[str]:
        """The names of the directories of blocks that it needs, its own among them."""
        files = (block.file.split("/") for blocks in self.blocks.values() for block in blocks)
        return {self.directory.name, *(parts[0] for parts in files if len(parts) > 2)}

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
            # A run shows only the first line, and then makes the blocks again.
            raise NoBlocksError(
                f"{directory} holds no finished blocks: it has no {MANIFEST}.\n"
                "Give the path that `orchestra prepare` printed.",
                MANIFEST,
            )
        with document(location, FORMAT_VERSION, "Delete it and prepare again.") as stored:
            splits = conform(_Listing, stored)["splits"]
            blocks = {"train": splits["train"]["blocks"], "valid": splits["valid"]["blocks"]}
            dataset = read_dataset(directory, stored, f"Delete {location} and prepare again.")
            manifest = conform(cls, stored, directory=directory, blocks=blocks, dataset=dataset)
            manifest._require_agreement()
            return manifest

    def _require_agreement(self) -> None:
        in_batch = [column for column in self.columns if not column.origin]
        follows = {
            "rows": {split: sum(block.rows for block in self.blocks[split]) for split in SPLITS},
            "shapes": {column.name: column.shape for column in in_batch},
            "dtypes": {column.name: column.dtype for column in in_batch},
        }
        for name, expected in follows.items():
            if getattr(self.dataset, name) != expected:
                raise MisfitError("disagrees with the blocks and columns that are listed", name)
        if not in_batch or not _NUMERIC.issuperset(self.dataset.dtypes.values()):
            raise MisfitError("must be of numeric types", "columns")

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


def read_dataset(directory: Location, stored: dict[str, Any], remedy: str = RESTORE) -> Dataset:
    """Call it within the `document` that `stored` is."""
    location = directory / _ARRAYS
    tree = {key: stored[key] for key in Dataset.__match_args__ if key in stored}
    try:
        return conform(Dataset, unpack(tree, location.read_bytes()))
    except (FileNotFoundError, SafetensorError):
        raise DamagedBlockError(f"{location} is missing or damaged. {remedy}", MANIFEST) from None
    except (KeyError, TypeError, RecursionError):
        raise MisfitError(f"names an array that {_ARRAYS} does not hold") from None
