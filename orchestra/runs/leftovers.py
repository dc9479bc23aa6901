"""What a storage holds that nothing needs. Only files with names that Orchestra gives count."""

import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from orchestra.blocks.manifest import MANIFEST, Manifest
from orchestra.errors import OrchestraError, StorageError
from orchestra.runs.claim import live_driver
from orchestra.runs.in_use import BLOCKS, CLEANING, LEASES, RUN, read_lease
from orchestra.runs.journal import EVENTS, METRICS
from orchestra.runs.record import RECORD, RunRecord, is_shorter_run
from orchestra.storage import Location
from orchestra.storage.client import Listed
from orchestra.storage.store import LINK
from orchestra.training.exported import EXPORT_RECORD

AT_ONCE = 8
_QUIET_S = 3600.0
"""For what is written without a lease."""
_PARTIAL = r"\.partial-[0-9a-f]{12}"
_OF_BLOCKS = (
    r"manifest\.json|metadata\.safetensors|pieces/\d{6,}(-by-content)?"
    rf"|(train|valid)/\d{{6,}}-\d{{4,}}(-by-content)?\.arrow|(\w+/)?{_PARTIAL}(/.*)?"
)
_OF_WEIGHTS = (
    rf"(config|orchestra-export)\.json|model[\w-]*\.safetensors(\.index\.json)?|{_PARTIAL}"
)
_NAMED = r"[0-9a-f]{20}"
_SCRATCH = {
    r"\.unnamed-[0-9a-f]{12}": ("unfinished blocks", _OF_BLOCKS),
    r"\.temporary-[0-9a-f]{12}": ("temporary files", ".*"),
    r"\.resume-[0-9a-f]{20}": ("unfinished output", r"work/(vectors-|\.temporary-|\.partial-).*"),
    r"release-[0-9a-f]{20}": ("copy from the hub", _OF_WEIGHTS),
    _PARTIAL: ("partial files", ".*"),
}


@dataclass(frozen=True)
class Leftover:
    kind: str
    place: Location
    files: list[Listed]
    name: str
    """What a command that came to use it would name in its lease."""


class Survey:
    """Leases are read before runs: a command that has let go has recorded its run by then."""

    def __init__(self, storage: Location, now: float, among: set[str] | None = None) -> None:
        """Only what has one of the names `among` may be a leftover."""
        self._root, self._now, self._among = storage / BLOCKS, now, among
        leases = [read_lease(one, now) for one in (self._root / LEASES).children()]
        self._dead = [one for one in leases if not one.is_live]
        live = (one for one in leases if one.is_live)
        self._live = [one for one in live if not one.directory.name.startswith(CLEANING)]
        self.doubts: list[str] = []
        """Why it is not known which blocks are needed."""
        self._needed: set[str] = set()
        if _is_link(self._root):
            self.doubts.append(f"{self._root} is a link, so other runs than these may use it.")
        with ThreadPoolExecutor(AT_ONCE) as pool:
            entries = [entry for entry in storage.children() if entry != self._root]
            found = [one for part in pool.map(self._beside_blocks, entries) for one in part]
            folders = self._root.children(partial=True)
            named = [one for one in folders if re.fullmatch(_NAMED, one.name)]
            self._keep_listed(dict(zip(named, pool.map(self._listed_by, named), strict=True)))
            found += filter(None, pool.map(self._in_blocks, folders))
        found += self._of_killed_commands()
        self.leftovers = [one for one in found if one.files and self._is_free(one.name)]

    def _is_free(self, name: str) -> bool:
        return (self._among is None or name in self._among) and not self._is_held(name)

    def _is_held(self, name: str) -> bool:
        return any(lease.covers(name) for lease in self._live)

    def _is_quiet(self, files: list[Listed]) -> bool:
        return all(self._now - file.modified_ns / 1e9 > _QUIET_S for file in files)

    def _beside_blocks(self, entry: Location) -> list[Leftover]:
        if re.fullmatch(r"\.(estimate-[0-9a-f]{12}|check-[0-9a-f]{16})", entry.name):
            files = _files(entry, ".*")
            return [Leftover("temporary files", entry, files, entry.name)] * self._is_quiet(files)
        try:
            return self._in_run(entry)
        except OrchestraError as error:
            self.doubts.append(f"The blocks of {entry} are not known. {error}")
            return []

    def _in_run(self, run: Location) -> list[Leftover]:
        """Also notes the blocks that it needs."""
        if not run.is_remote and not os.path.isdir(run.uri):
            if _is_link(run) and not run.exists():
                raise StorageError("It is a link to something that is not there.")
            return []
        entries = [] if run.name == "lost+found" else run.children(partial=True)
        names, key = {entry.name for entry in entries}, f"{RUN}{run.name}"
        shorter = filter(is_shorter_run, entries)
        for place in (run, *shorter):
            for file in (RECORD, EXPORT_RECORD):
                if file in names if place == run else (place / file).exists():
                    self._note_record(RunRecord.read(place, file))
        if RECORD not in names and EVENTS not in names and METRICS not in names:
            return []
        if RECORD not in names and {"checkpoints", METRICS} <= names:
            raise StorageError(f"It has no {RECORD}.")
        if self._is_held(key):
            return []
        if (driver := live_driver(run)) and RECORD not in names:
            raise StorageError("It is starting.")
        if driver or _is_link(run):
            return []
        # A user may have asked for a report or an output here, and its draft has no lease.
        drafts = [one for one in entries if re.fullmatch(_PARTIAL, one.name)]
        files = [file for draft in drafts for file in _files(draft, ".*")]
        files = files if self._is_quiet(files) and not self._is_held(".temporary-") else []
        checkpoints = run / "checkpoints"
        for one in [] if _is_link(checkpoints) else checkpoints.children(partial=True):
            if re.fullmatch(_PARTIAL, one.name):
                files += _files(one, ".*")
            elif re.fullmatch(r"step-\d+", one.name) and not one.is_published("checkpoint.json"):
                files += _files(one, r"(model|optimizer)[\w-]*\.safetensors|state\.json")
        return [Leftover("partial files", run, files, key)]

    def _note_record(self, record: RunRecord) -> None:
        self._needed.add(record.blocks)
        if record.settings.get("mix") and not (self._root / record.blocks / MANIFEST).exists():
            raise StorageError(f"{self._root / record.blocks / MANIFEST} is gone.")

    def _listed_by(self, folder: Location) -> set[str] | None:
        """None if its manifest cannot be read, as one of a newer release."""
        try:
            return Manifest.read(folder).folders if (folder / MANIFEST).exists() else set()
        except OrchestraError as error:
            if folder.name in self._needed or self._is_held(folder.name):
                self.doubts.append(str(error))
            return None

    def _keep_listed(self, listed: dict[Location, set[str] | None]) -> None:
        """No manifest that stays may lose its blocks."""
        lists = {folder.name: names or set() for folder, names in listed.items()}
        self._needed |= {folder.name for folder, names in listed.items() if names is None}
        staying = [name for name in lists if name in self._needed or not self._is_free(name)]
        while staying:
            new = lists.get(staying.pop(), set()) - self._needed
            self._needed |= new
            staying += new

    def _in_blocks(self, folder: Location) -> Leftover | None:
        if re.fullmatch(_NAMED, folder.name):
            kind, own = "unused blocks", _OF_BLOCKS
            if self.doubts or folder.name in self._needed:
                kind, own = "partial files", rf"(\w+/)?{_PARTIAL}(/.*)?"
            elif not (folder / MANIFEST).exists():
                kind = "unfinished blocks"
            return Leftover(kind, folder, _files(folder, own), folder.name)
        for pattern, (kind, own) in _SCRATCH.items():
            if re.fullmatch(pattern, folder.name):
                files = _files(folder, own)
                if live_driver(folder) or (pattern == _PARTIAL and not self._is_quiet(files)):
                    return None
                return Leftover(kind, folder, files, folder.name)
        return None

    def _of_killed_commands(self) -> Iterator[Leftover]:
        for lease in self._dead:
            name = lease.directory.name
            for spill in map(Location, sorted(lease.names)):
                if re.fullmatch(r"/.*orchestra-spill-[0-9a-f]{12}", spill.uri) and _is_mine(spill):
                    yield Leftover("spill", spill, _files(spill, ".*"), name)
            if re.fullmatch(rf"({CLEANING})?[0-9a-f]{{16}}", name):
                files = _files(lease.directory, rf"(holder|\d+)\.json|{_PARTIAL}")
                yield Leftover("lease of a killed command", lease.directory, files, name)


def _files(place: Location, own: str) -> list[Listed]:
    """Those whose path below `place` is `own`."""
    return [
        file
        for file in place.walk()
        if file.tag != LINK and re.fullmatch(own, file.uri[len(place.uri) + 1 :])
    ]


def _is_link(place: Location) -> bool:
    return not place.is_remote and os.path.islink(place.uri)


def _is_mine(directory: Location) -> bool:
    return os.path.isdir(directory.uri) and os.lstat(directory.uri).st_uid == os.getuid()
