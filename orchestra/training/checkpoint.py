"""Checkpoints in storage: safetensors and JSON, checksummed, visible whole or not at all."""

import json
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import xxhash

from orchestra.blocks.format import checksum
from orchestra.errors import StorageError
from orchestra.storage import Bytes, Location, json_bytes, require_format

FORMAT_VERSION = 2
"""Version 2 allows several files of weights or moments. What needs none is written as 1."""
WEIGHTS, OPTIMIZER = "model", "optimizer"
"""The stems of the safetensors files' names."""
STATE = "state.json"
SHORTEST_INTERVAL_S, LONGEST_INTERVAL_S = 30.0, 600.0
"""Between saves, unless the settings say when."""
_READ_BYTES = 16 << 20
_INDEX = "checkpoint.json"
_NAME = r"step-\d+"


@dataclass(frozen=True)
class Checkpoint:
    directory: Location

    @classmethod
    def at(cls, run: Location, step: int) -> "Checkpoint":
        return cls(run / f"checkpoints/step-{step}")

    @classmethod
    def all_of(cls, run: Location) -> list["Checkpoint"]:
        """Oldest first."""
        entries = (run / "checkpoints").children()
        named = [entry for entry in entries if re.fullmatch(_NAME, entry.name)]
        found = [cls(entry) for entry in named if entry.is_published(_INDEX)]
        return sorted(found, key=lambda checkpoint: checkpoint.step)

    @staticmethod
    def remove_unfinished(run: Location) -> None:
        (run / "checkpoints").remove_unpublished(_NAME, _INDEX)

    @property
    def step(self) -> int:
        return int(self.directory.name.removeprefix("step-"))

    def write(self, files: Mapping[str, Bytes]) -> None:
        self._publish(files.items(), {name: checksum(content) for name, content in files.items()})

    def copy_weights_to(self, target: "Checkpoint") -> None:
        names, checksums = self.files(WEIGHTS), self._checksums()
        contents = ((name, self.read(name)) for name in names)
        target._publish(contents, {name: checksums[name] for name in names})

    def move_to(self, run: Location) -> None:
        target = Checkpoint.at(run, self.step).directory
        if not target.is_remote:
            target.parent.local().mkdir(parents=True, exist_ok=True)
        self.directory.move_to(target, _INDEX)

    def remove(self) -> None:
        self.directory.remove(_INDEX)

    def set_aside(self) -> None:
        name = f".damaged-{self.directory.name}-{secrets.token_hex(2)}"
        self.directory.move_to(self.directory.parent / name, _INDEX)

    def files(self, stem: str) -> list[str]:
        """The names of the files that hold the weights, or the optimiser's tensors."""
        listed = sorted(name for name in self._checksums() if name.startswith(stem))
        if listed != file_names(stem, len(listed) or 1):
            raise DamagedCheckpointError(f"{self.directory / _INDEX} is damaged.")
        return listed

    def read(self, name: str) -> bytes:
        """One file, checked against its checksum."""
        with _all_there():
            content = (self.directory / name).read_bytes()
        self._require(name, checksum(content))
        return content

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = json.loads(self.read(STATE))
        return state

    def verify(self, weights_only: bool = False) -> None:
        """No file is held whole."""
        for name in self.files(WEIGHTS) + ([] if weights_only else [*self.files(OPTIMIZER), STATE]):
            location, digest = self.directory / name, xxhash.xxh3_128()
            with _all_there():
                for start in range(0, location.size(), _READ_BYTES):
                    digest.update(location.read_range(start, _READ_BYTES))
            self._require(name, digest.hexdigest())

    def size(self) -> int:
        return sum(file.size() for file in self.directory.children())

    def _publish(self, files: Iterable[tuple[str, Bytes]], checksums: dict[str, str]) -> None:
        version = FORMAT_VERSION if any("-of-" in name for name in checksums) else 1
        index = {"format_version": version, "step": self.step, "checksums": checksums}
        self.directory.publish(chain(files, [(_INDEX, json_bytes(index))]))

    def _require(self, name: str, found: str) -> None:
        if found != self._checksums().get(name):
            raise DamagedCheckpointError(f"{self.directory / name} does not match its checksum.")

    def _checksums(self) -> dict[str, str]:
        location = self.directory / _INDEX
        with _all_there():
            content = location.read_bytes()
        try:
            index = json.loads(content)
            if isinstance(index["format_version"], int):
                require_format(index, FORMAT_VERSION, location)
            if index["step"] != self.step:
                raise DamagedCheckpointError(f"{self.directory} holds step {index['step']}.")
            return dict(index["checksums"])
        except (ValueError, KeyError, TypeError, RecursionError):
            raise DamagedCheckpointError(f"{location} is damaged.") from None


class DamagedCheckpointError(StorageError):
    """The checkpoint could be read, and is not what was written."""


def file_names(stem: str, count: int) -> list[str]:
    """Several are numbered as Hugging Face numbers them."""
    if count == 1:
        return [f"{stem}.safetensors"]
    return [f"{stem}-{number + 1:05}-of-{count:05}.safetensors" for number in range(count)]


@contextmanager
def _all_there() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise DamagedCheckpointError(f"{error.filename} is missing.") from None
