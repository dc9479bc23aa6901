"""What a tracker's client must do, and the note by which it finds its place after a resume."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from orchestra.runs.journal import SPLITS, Record, scalars
from orchestra.storage import Location
from orchestra.storage.documents import Name, conform, document

FORMAT_VERSION = 1


@dataclass
class Bookmark:
    """`trackers/<name>.json`. It lies with the run, so any machine can go on from it."""

    location: Location
    id: Name | None = None
    """The tracker's name for the run."""
    sent: dict[str, int] = field(default_factory=lambda: dict.fromkeys(SPLITS, 0))
    """The last step of each split that the tracker has."""
    extensions: int = 0
    """How often the run had been made longer, when the tracker's began."""

    @classmethod
    def of(cls, run: Location, tracker: str) -> Self:
        location = run / "trackers" / f"{tracker}.json"
        if not location.exists():
            return cls(location)
        with document(location, FORMAT_VERSION, "Delete it.") as stored:
            found = conform(cls, stored, location=location)
        return replace(found, sent=dict.fromkeys(SPLITS, 0) | found.sent)

    def save(self) -> None:
        fields = {"format_version": FORMAT_VERSION, "id": self.id, "sent": self.sent}
        self.location.write_json({**fields, "extensions": self.extensions})


class Client(ABC):
    """A subclass opens the bookmark's run, and corrects `sent` if the tracker knows better."""

    def __init__(self, run: Location, settings: Mapping[str, Any], bookmark: Bookmark) -> None:
        self.run, self.settings, self.bookmark = run, settings, bookmark

    @abstractmethod
    def open(self) -> str:
        """Where the user finds the curves."""

    @abstractmethod
    def send(self, records: Sequence[Record]) -> None: ...

    @abstractmethod
    def close(self, status: str) -> None: ...


def named_scalars(record: Record) -> dict[str, float]:
    return {f"{record['split']}/{name}": value for name, value in scalars(record)}
