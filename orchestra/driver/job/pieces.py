"""Running a source's pieces as tasks, on the cluster or in this process."""

import secrets
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from orchestra.blocks.build import TaskMap
from orchestra.cluster.base import Cluster
from orchestra.cluster.dataset_source import DatasetSource, is_ray_dataset
from orchestra.cluster.shipping import require_picklable
from orchestra.config.schema import Config
from orchestra.contract.registry import is_built_in
from orchestra.contract.remote_inputs import release_fetched, with_cache
from orchestra.contract.source import Source
from orchestra.contract.workload import Workload
from orchestra.contract.workspace import Workspace
from orchestra.driver.job.hooks import require_known_hooks
from orchestra.driver.job.progress import Progress
from orchestra.driver.job.stopping import StopRequest
from orchestra.errors import ConfigError, users_code
from orchestra.storage import Location

_CLEAR_S = 10.0


def as_source(given: object, workload: Workload) -> Source:
    if is_ray_dataset(given):
        return DatasetSource(given)
    if not isinstance(given, Source):
        raise ConfigError(
            f"{type(workload).__name__} gave a {type(given).__name__} as its source. Return an "
            "orchestra.Source, such as ArraySource({'x': array}), or a ray.data.Dataset."
        )
    if not is_built_in(type(given)):
        require_known_hooks(given, Source)
    return given


@contextmanager
def piece_tasks(
    source: Source,
    config: Config,
    directory: Location,
    cluster: Cluster,
    progress: Progress,
    stop: StopRequest | None = None,
) -> Iterator[TaskMap]:
    """Gives the source a workspace, and clears it from every node afterwards."""
    mapping: Callable[..., Iterator[Any]] = map
    if cluster.isolated and not isinstance(source, DatasetSource):
        require_picklable(source)
        mapping = cluster.map

    def tasks(label: str, function: Callable[[Any], Any], items: list[Any]) -> Iterator[Any]:
        results = mapping(partial(with_cache, config.cluster, function), items)
        for done, result in enumerate(results, 1):
            progress.advance(label, done, len(items))
            yield result
            if stop and stop.reason and done < len(items):
                raise KeyboardInterrupt

    workspace = Workspace(
        config.data.valid_fraction, secrets.token_hex(6), config.cluster.scratch_dir, directory
    )
    source.workspace = replace(workspace, _map=lambda f, items: tasks("Scanning", f, items))
    try:
        with users_code("Preparing the data failed"):
            yield tasks
    finally:
        release_fetched()
        nodes = cluster.task_nodes or [node.id for node in cluster.nodes()]
        wait([cluster.run_on(node, workspace._clear) for node in nodes], _CLEAR_S)
