"""Whether an evaluation takes in rows that the model was trained on."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

from orchestra.blocks.fingerprint import hash_file
from orchestra.blocks.manifest import Manifest
from orchestra.config.mix import data_keys
from orchestra.contract.inputs import InputFile, find_files
from orchestra.errors import OrchestraError
from orchestra.preparation.input import Input
from orchestra.preparation.mixture import MixInput
from orchestra.runs.record import RunRecord

_SPLIT_KEYS = ("data.valid_", "data.test_", "data.split_by", "data.intervals", "data.speaker_")


def has_training_rows(
    record: RunRecord,
    settings: Mapping[str, Any],
    given: Input | MixInput,
    manifest: Manifest,
    whole: bool,
) -> bool:
    """`whole` if all of the input is evaluated, and not only what `settings` hold out of it."""
    if settings.get("mix") or not (mix := record.settings.get("mix")):
        return _has_rows_of(record.settings, record, settings, given, manifest, whole)
    sources = (
        record.settings | {f"data.{key}": value for key, value in data_keys(source).items()}
        for source in mix.values()
    )
    return any(_has_rows_of(one, None, settings, given, manifest, whole) for one in sources)


def _has_rows_of(
    trained: Mapping[str, Any],
    record: RunRecord | None,
    settings: Mapping[str, Any],
    given: Input | MixInput,
    manifest: Manifest,
    whole: bool,
) -> bool:
    """A source of a mixture has no `record` of its own."""
    changed = [key for key in settings.keys() & trained.keys() if settings[key] != trained[key]]
    if not whole and not any(key.startswith(_SPLIT_KEYS) for key in changed):
        # The same settings may hold out other rows, if the input or its reader has changed.
        is_as_trained = not any(key.startswith("data.") for key in changed)
        return bool(record and is_as_trained and manifest.dataset.rows != record.dataset.rows)
    if "data.path" in trained and "data.path" not in changed:
        return True
    if record and record.content and given.content == record.content:
        return True
    held_out = {file.uri for file in _files(trained.get("data.valid_path"))}
    own = [file for file in _files(trained.get("data.path")) if file.uri not in held_out]
    # Not a list of genes or regions, which any input may share.
    aside = {v for k, v in settings.items() if k != "data.path" and isinstance(v, str)}
    return _share_a_file([file for file in given.files() if file.uri not in aside], own)


def _files(path: Any) -> list[InputFile]:
    """The run may be someone else's, so no bucket that it names is opened."""
    paths = [one for one in (path if isinstance(path, list) else [path]) if isinstance(one, str)]
    found: list[InputFile] = []
    for one in (one for one in paths if "://" not in one):
        with suppress(OrchestraError):
            found += find_files(one)
    return found


def _share_a_file(new: Sequence[InputFile], own: Sequence[InputFile]) -> bool:
    """The same one, or a copy."""
    if not {os.path.realpath(f.uri) for f in own}.isdisjoint(os.path.realpath(f.uri) for f in new):
        return True
    # Files are compared by ever dearer marks, so that few are read.
    for mark in (attrgetter("size"), _beginning, hash_file):
        marked = [[(mark(file), file) for file in files] for files in (new, own)]
        shared = {one for one, _ in marked[0] if one} & {one for one, _ in marked[1]}
        new, own = ([file for one, file in files if one in shared] for files in marked)
    return bool(new)


def _beginning(file: InputFile) -> int | None:
    with suppress(OSError), file.open() as stream:
        return hash(stream.read(4096))
    return None
