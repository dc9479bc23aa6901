"""`manifest.json`: what a directory of blocks holds. It is written last."""

from dataclasses import asdict, dataclass, field
from typing import Annotated, Any, TypedDict

import numpy as np
from safetensors import SafetensorError

from orchestra.blocks.format import SPLITS, Block, Column
from orchestra.blocks.order import Indices
from orchestra.blocks.trees import pack, unpack
from orchestra.contract.source import Dataset
from orchestra.errors import DamagedBlockError, InputError
from orchestra.storage import Location
from orchestra.storage.documents import MisfitError, Name, Rule, conform, document
from orchestra.storage.location import RESTORE

FORMAT_VERSION = 2
"""Version 2 is a mixture. The blocks of one input are written as 1."""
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


_Edges = Annotated[
    list[int],
    Rule("pairs of rising numbers", lambda edges: len(edges) % 2 == 0 and edges == sorted(edges)),
]


@dataclass(frozen=True)
class Part:
    """One source of a mixture. Its blocks follow those of the source before it."""

    name: str
    fingerprint: Name
    """Of its own blocks."""
    input: str
    """The fingerprint that its input has by itself."""
    turn: int
    """Sources that join at the same step have the same turn, from 0."""
    blocks: dict[str, int]
    """How many, in each split."""
    left_out: dict[str, _Edges]
    """Each stretch of its rows that another source has on the other side: its start and stop."""


@dataclass(frozen=True)
class Manifest:
    directory: Location
    fingerprint: Name
    source: str
    columns: list[Column]
    blocks: dict[str, list[Block]]
    dataset: Dataset
    """In a mixture, the training rows and totals are of the sources that it begins with."""
    inherits_metadata: bool
    mix: list[Part] = field(default_factory=list)

    def spans(self, split: str) -> list[slice]:
        """Each source's place among the split's blocks."""
        ends = np.cumsum([0, *(part.blocks[split] for part in self.mix)]).tolist()
        return list(map(slice, ends, ends[1:]))

    def left_out(self, split: str) -> Indices:
        """`(stretches, 2)`, in rows counted through all of the split's blocks."""
        starts = np.cumsum([0, *(block.rows for block in self.blocks[split])])
        edges = [
            starts[span.start] + edge
            for part, span in zip(self.mix, self.spans(split), strict=True)
            for edge in part.left_out[split]
        ]
        return np.array(edges, np.int64).reshape(-1, 2)

    def block_rows(self, split: str) -> Indices:
        """Those that are not left out. Rows are numbered without the others."""
        ends = np.cumsum([0, *(block.rows for block in self.blocks[split])])
        if len(gaps := self.left_out(split)):
            gone = np.cumsum([0, *np.diff(gaps)[:, 0]])
            begun = np.searchsorted(gaps[:, 0], ends)
            ends -= gone[begun] - np.maximum(0, np.append(0, gaps[:, 1])[begun] - ends)
        return np.diff(ends)

    def source_rows(self, split: str) -> list[int]:
        rows = self.block_rows(split)
        return [int(rows[span].sum()) for span in self.spans(split)]

    def counted_rows(self) -> dict[str, int]:
        """What `dataset.rows` must be."""
        rows = {split: int(self.block_rows(split).sum()) for split in SPLITS}
        if self.mix:
            sizes = zip(self.mix, self.source_rows("train"), strict=True)
            rows["train"] = sum(size for part, size in sizes if part.turn == 0)
        return rows

    @property
    def folders(self) -> set[str]:
        """The names of the directories of blocks that it needs, its own among them."""
        return {self.directory.name, *(part.fingerprint for part in self.mix)}

    def write(self) -> None:
        dataset = write_dataset(self.directory, self.dataset)
        splits = {
            split: {"rows": self.dataset.rows[split], "blocks": [asdict(b) for b in blocks]}
            for split, blocks in self.blocks.items()
        }
        (self.directory / MANIFEST).write_json(
            {
                "format_version": FORMAT_VERSION if self.mix else 1,
                "fingerprint": self.fingerprint,
                "source": self.source,
                "inherits_metadata": self.inherits_metadata,
                "columns": [asdict(column) for column in self.columns],
                **dataset,
                **({"mix": list(map(asdict, self.mix))} if self.mix else {}),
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
        self._require_own_blocks()
        follows = {
            "rows": self.counted_rows(),
            "shapes": {column.name: column.shape for column in in_batch},
            "dtypes": {column.name: column.dtype for column in in_batch},
        }
        for name, expected in follows.items():
            if getattr(self.dataset, name) != expected:
                raise MisfitError("disagrees with the blocks and columns that are listed", name)
        if not in_batch or not _NUMERIC.issuperset(self.dataset.dtypes.values()):
            raise MisfitError("must be of numeric types", "columns")

    def _require_own_blocks(self) -> None:
        for split, blocks in self.blocks.items():
            folders = [block.file.rpartition("/")[0].rpartition("/")[0] for block in blocks]
            if not self.mix:
                if any(folders):
                    raise MisfitError("names a block outside its directory", "splits", split)
                continue
            if not all(split in part.blocks and split in part.left_out for part in self.mix):
                raise MisfitError(f"must count {split}", "mix")
            spans = self.spans(split)
            is_whole = spans[-1].stop == len(blocks)
            for part, span in zip(self.mix, spans, strict=True):
                rows = sum(block.rows for block in blocks[span])
                is_whole &= set(folders[span]) <= {part.fingerprint}
                is_whole &= max(part.left_out[split], default=0) <= rows
            if not is_whole:
                raise MisfitError("disagrees with the blocks that are listed", "mix")

    def overview(self) -> dict[str, Any]:
        """What `prepare --json` and `inspect --json` print."""
        rows = zip(self.mix, *map(self.source_rows, SPLITS), strict=True)
        mix = {
            part.name: {
                "path": str(self.directory.parent / part.fingerprint),
                "rows": {"train": train, "valid": valid},
            }
            for part, train, valid in rows
        }
        return {
            "path": str(self.directory),
            "fingerprint": self.fingerprint,
            "splits": {
                split: {
                    "rows": int(self.block_rows(split).sum()),
                    "blocks": len(self.blocks[split]),
                }
                for split in SPLITS
            },
            "skipped": dict(self.dataset.skipped),
            **({"mix": mix} if mix else {}),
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
