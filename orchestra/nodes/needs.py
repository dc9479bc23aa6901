"""What a job needs of its nodes, from its workload and settings."""

import glob
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from orchestra.cluster.base import Node
from orchestra.config.mix import input_paths
from orchestra.config.recipes import PACKAGE
from orchestra.config.schema import AUTO
from orchestra.config.values import SAMPLE_PREFIX
from orchestra.contract.remote_inputs import matching_objects
from orchestra.contract.workload import Check, Workload
from orchestra.errors import ConfigError, StorageError
from orchestra.nodes.facts import CPU, OPERATORS, Needs, OwnCheck
from orchestra.runs.settings import storage_of
from orchestra.storage import Location

_SHORTEST_LIMIT_S, _LIMITS_PER_STALL = 10.0, 5
_PATHS_SAMPLED, _FILES_SAMPLED, _OBJECTS_LISTED = 64, 16, 100


def needs_of(workload: Workload, nodes: Sequence[Node]) -> Needs:
    config = workload.config
    device = config.cluster.device
    if device == AUTO:
        device = "cuda" if any(node.gpus for node in nodes) else CPU
    paths = list(input_paths(config).values())[:_PATHS_SAMPLED]
    return Needs(
        storage=storage_of(workload),
        device=device,
        device_is_auto=config.cluster.device == AUTO,
        precision=config.train.precision,
        compile=config.train.compile is True,
        packages=_names(workload.packages),
        operators=_operators(workload),
        checks=_own_checks(workload),
        inputs={file: size for path in paths for file, size in sample_input(path).items()},
        collectives=config.cluster.workers != 1,
        scratch_dir=config.cluster.scratch_dir,
        limit_s=max(_SHORTEST_LIMIT_S, config.cluster.stall_timeout_s / _LIMITS_PER_STALL),
    )


def sample_input(setting: Any) -> dict[str, int]:
    """A few readable files of each path, with their sizes. A whole corpus is never walked."""
    sizes: dict[str, int] = {}
    for entry in (setting if isinstance(setting, list) else [setting])[:_PATHS_SAMPLED]:
        if entry and isinstance(entry, str):
            with suppress(ConfigError, StorageError, OSError):  # The source reports a bad path.
                if (location := Location.of(entry)).is_remote:
                    sizes |= _first_object(location)
                else:
                    sizes |= {f: os.path.getsize(f) for f in islice(_files(entry), _FILES_SAMPLED)}
    return sizes


def _first_object(location: Location) -> dict[str, int]:
    """One of the input's own if the first few have any. Else any shows that the node gets in."""
    root, found = matching_objects(location, _OBJECTS_LISTED)
    return {one.uri: one.size for one in (found or root.objects(1))[:1]}


def _files(entry: str) -> Iterator[str]:
    if entry.startswith(SAMPLE_PREFIX):
        entry = str(PACKAGE / "samples" / entry.removeprefix(SAMPLE_PREFIX))
    root = Location.of(entry).uri
    for match in [root] if os.path.exists(root) else glob.iglob(root, recursive=True):
        for directory, _, names in [("", [], [match])] if os.path.isfile(match) else os.walk(match):
            for path in (os.path.join(directory, name) for name in names):
                hidden = path != match and "/." in path.removeprefix(match)
                if not hidden and os.path.isfile(path) and os.access(path, os.R_OK):
                    yield path


def _names(names: Sequence[str] | None) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())


def _operators(workload: Workload) -> tuple[str, ...]:
    asked = _names(workload.operators())
    if unknown := [name for name in asked if name not in OPERATORS]:
        raise ConfigError(
            f"{type(workload).__name__}.operators names '{unknown[0]}'. Use any of "
            f"{', '.join(OPERATORS)}, or try your own operator in checks()."
        )
    return tuple(dict.fromkeys((OPERATORS[0], *asked)))


def _own_checks(workload: Workload) -> tuple[OwnCheck, ...]:
    checks = workload.checks()
    if not isinstance(checks, Sequence) or not all(isinstance(one, Check) for one in checks):
        raise ConfigError(
            f"{type(workload).__name__}.checks returned {checks!r}. "
            "Return a list of orchestra.Check(name, function)."
        )
    return tuple(OwnCheck(one.name, one.remedy, one.required) for one in checks)
