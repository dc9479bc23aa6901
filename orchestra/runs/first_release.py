"""Finding and judging a run of the first release, whose names and hashes were made otherwise."""

import os
import re
from contextlib import suppress

from orchestra.blocks.fingerprint import NOTES
from orchestra.blocks.first_arguments import first_arguments
from orchestra.config.identity import forbidden_changes
from orchestra.config.merge import flat_settings
from orchestra.config.schema import Config
from orchestra.errors import ConfigError, StorageError
from orchestra.runs.journal import read_events
from orchestra.runs.record import RunRecord, begun_record, runs_named
from orchestra.runs.settings import Request
from orchestra.storage import Location


def first_run(request: Request, storage: Location) -> tuple[Location, RunRecord] | None:
    """The run to which that release would have given the default name."""
    try:
        plain = request.first_name("")
    except ConfigError:  # That release could not have run this command.
        return None
    arguments = first_arguments(request.workload) if request.arguments else ""
    if arguments is not None:
        names = [request.first_name(arguments)]
    else:
        alike = runs_named(storage, re.escape(request.label) + "-[0-9a-f]{8}")
        names = [run.name for run in alike if run.name != plain]
    found = [
        (storage / name, record)
        for name in names
        if (record := begun_record(storage / name)) and record.first_release
        if not record.code_versions or record.arguments == request.arguments
        if arguments is not None or _has_settings(record, request.config(name, first=True))
    ]
    found = [one for one in found if one[1].code_versions] or found
    if len(found) > 1:
        raise ConfigError(
            f"An earlier release made {', '.join(run.name for run, _ in found)} in {storage} with "
            f"these settings, and which had these arguments of {type(request.workload).__name__} "
            "cannot be told. Give its run.name, or a new one."
        )
    return found[0] if found else None


def _has_settings(record: RunRecord, config: Config) -> bool:
    settings = flat_settings(config)
    same_length = all(
        record.settings.get(k) == settings[k] for k in ("train.steps", "train.epochs")
    )
    return same_length and not forbidden_changes(record.settings, config)


def was_read_before(content: str, run: Location) -> bool:
    """Whether files with that content had been hashed by the time that the run began to train."""
    starts = [event["time"] for event in read_events(run) if event["event"] == "group_started"]
    for note in (run.parent / "blocks" / NOTES).children() if content and starts else ():
        with suppress(FileNotFoundError, StorageError):
            if note.read_json() == content and _written_at(note) <= starts[0]:
                return True
    return False


def _written_at(file: Location) -> float:
    return file.objects()[0].modified_ns / 1e9 if file.is_remote else os.stat(file.uri).st_mtime
