"""A run's directory that is renamed or deleted while it trains.

Every process writes by the old path, which makes that directory anew. So the run is stopped, and
what was written there is then added to the renamed one.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from orchestra.config.schema import RunSettings
from orchestra.runs.journal import EVENTS, METRICS
from orchestra.runs.record import RECORD
from orchestra.runs.stopping import StopRequest
from orchestra.storage import Location

_APPENDED = (EVENTS, METRICS, "ray.log")


class StopOnMove(StopRequest):
    def __init__(self, settings: RunSettings, run: Location) -> None:
        super().__init__(settings)
        self._run = run
        self._directory: int | None = None
        self._had_record = False
        self.moved = False
        self.moved_to: Location | None = None
        """Known after leaving; None if it was deleted, or went to another file system."""

    def watch(self) -> None:
        """Call it once the directory exists. A bucket has no renames."""
        if not self._run.is_remote:
            self._directory = os.open(self._run.uri, os.O_RDONLY | os.O_DIRECTORY)

    @property
    def reason(self) -> str | None:
        return "the loss of its directory" if self._has_moved() else super().reason

    def __exit__(self, *error: object) -> None:
        try:
            if self._has_moved() and (place := self._new_place()):
                self.moved_to = Location(str(place))
                _merge(self._run.local(), place)
        finally:
            if self._directory is not None:
                os.close(self._directory)
                self._directory = None
            super().__exit__(*error)

    def _has_moved(self) -> bool:
        if self._directory is not None and not self.moved:
            self.moved = self._is_at(self._run.uri) is False or self._was_emptied()
        return self.moved

    def _was_emptied(self) -> bool:
        """`rm -r` leaves the directory itself if the run writes to it meanwhile."""
        try:
            os.stat(RECORD, dir_fd=self._directory)
        except OSError as error:
            return self._had_record and isinstance(error, FileNotFoundError)
        self._had_record = True
        return False

    def _is_at(self, path: str | Path) -> bool | None:
        """None while storage does not answer."""
        assert self._directory is not None
        try:
            return os.path.samestat(os.stat(path), os.fstat(self._directory))
        except FileNotFoundError:
            return False
        except OSError:
            return None

    def _new_place(self) -> Path | None:
        """The kernel knows of a rename on this host. Another host's is looked for nearby."""
        places = [Path(f"/proc/self/fd/{self._directory}").resolve()]
        places += self._run.local().parent.glob("*")
        return next((p for p in places if p != self._run.local() and self._is_at(p)), None)


def _merge(stray: Path, whole: Path) -> None:
    for path in stray.glob("*"):
        target = whole / path.name
        if path in (whole, *whole.parents):
            continue
        if path.name in _APPENDED:
            with path.open("rb") as later, target.open("ab") as file:
                shutil.copyfileobj(later, file)
            path.unlink()
        elif path.is_dir() and target.is_dir():
            _merge(path, target)
        else:
            path.replace(target)
    with suppress(OSError):
        stray.rmdir()
