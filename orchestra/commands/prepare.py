"""The verb `prepare`: find the input's blocks, or make them."""

from contextlib import closing
from dataclasses import dataclass

from orchestra.blocks.manifest import Manifest
from orchestra.cluster.connect import open_cluster
from orchestra.contract.registry import is_built_in
from orchestra.contract.source import Dataset
from orchestra.contract.workload import Workload
from orchestra.nodes.checker import NodeChecker
from orchestra.preparation.input import blocks_root
from orchestra.preparation.mixture import check_input, input_of
from orchestra.runs.origin import inherited_by
from orchestra.runs.progress import Progress, notices_shown
from orchestra.runs.settings import Overrides, Subject, configure
from orchestra.runs.versions import Version


@dataclass(frozen=True)
class Prepared:
    """What `orchestra.prepare` returns."""

    path: str
    fingerprint: str
    dataset: Dataset


def prepare(recipe: Subject, settings: Overrides = None) -> Prepared:
    """Turn the input into blocks, unless that has been done."""
    with notices_shown():
        manifest = run_prepare(configure(recipe, settings), Progress())
    return Prepared(str(manifest.directory), manifest.fingerprint, manifest.dataset)


def run_prepare(workload: Workload, progress: Progress) -> Manifest:
    with Version.of(workload):
        return _prepare(workload, progress)


def _prepare(workload: Workload, progress: Progress) -> Manifest:
    workload.config.train.batch_size = 1  # Blocks need not fill a batch.
    check_input(workload)
    inherited = inherited_by(workload)
    # Only a user's source() may need Ray.
    given = input_of(workload, inherited) if is_built_in(type(workload)) else None
    if given and (manifest := given.existing()):
        return manifest
    with open_cluster(workload.config.cluster, blocks_root(workload) / "ray.log") as cluster:
        with closing(NodeChecker(cluster, workload)) as checker:
            checker.check_all(training=False)
        return (given or input_of(workload, inherited)).blocks(cluster, progress)
