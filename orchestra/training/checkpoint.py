"""Checkpoints in storage: safetensors and JSON, checksummed, visible whole or not at all."""

import json
import re
import secrets
from dataclasses import dataclass
from typing import Any

from orchestra.blocks.format import checksum
from orchestra.errors import StorageError
from orchestra.storage import Location, json_bytes, require_format

FORMAT_VERSION = 1
WEIGHTS = "model.safetensors"
OPTIMIZER = "optimizer.safetensors"
STATE = "state.json"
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

    def write(self, files: dict[str, bytes]) -> None:
        checksums = {name: checksum(content) for name, content in files.items()}
        index = {"format_version": FORMAT_VERSION, "step": self.step, "checksums": checksums}
        self.directory.publish([*files.items(), (_INDEX, json_bytes(index))])

    def remove(self) -> None:
        self.directory.remove(_INDEX)

    def set_aside(self) -> None:
        name = f".damaged-{self.directory.name}-{secrets.token_hex(2)}"
        self.directory.move_to(self.directory.parent / name, _INDEX)

    def read(self, name: str) -> bytes:
        """One file, checked against its checksum."""
        try:
            expected = self._checksums().get(name)
            content = (self.directory / name).read_bytes()
        except FileNotFoundError as error:
            raise DamagedCheckpointError(f"{error.filename} is missing.") from None
        if checksum(content) != expected:
            raise DamagedCheckpointError(f"{self.directory / name} does not match its checksum.")
        return content

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = json.loads(self.read(STATE))
        return state

    def verify(self) -> None:
        for name in (STATE, WEIGHTS, OPTIMIZER):
            self.read(name)

    def _checksums(self) -> dict[str, str]:
        location = self.directory / _INDEX
        try:
            index = json.loads(location.read_bytes())
            if isinstance(index["format_version"], int):
                require_format(index, FORMAT_VERSION, location)
            if index["step"] != self.step:
                raise DamagedCheckpointError(f"{self.directory} holds step {index['step']}.")
            return dict(index["checksums"])
        except (ValueError, KeyError, TypeError, RecursionError):
            raise DamagedCheckpointError(f"{location} is damaged.") from None


class DamagedCheckpointError(StorageError):
    """The checkpoint could be read, and is not what was written."""
