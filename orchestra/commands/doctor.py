"""The verb `doctor`: node checks only."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Any, NoReturn

from orchestra.cluster.base import Cluster
from orchestra.cluster.connect import open_cluster
from orchestra.contract.workload import Workload
from orchestra.errors import StorageError
from orchestra.nodes.arrivals import await_first_node, expects_nodes, working_nodes
from orchestra.nodes.check_round import CheckRound
from orchestra.nodes.facts import CPU, OPERATORS
from orchestra.nodes.findings import Finding, NodeReport, Status
from orchestra.nodes.needs import needs_of
from orchestra.preparation.input import blocks_root
from orchestra.preparation.mixture import check_input
from orchestra.runs.progress import notices_shown
from orchestra.runs.settings import Overrides, Subject, configure
from orchestra.storage import Location

_IDLE = Finding("role", Status.PASS, "it offers no CPU or GPU, so no work runs there")
_NO_GPU = Finding(
    "gpu",
    Status.FAIL,
    "cluster.device=cuda, but no node has a GPU",
    "Run where there is one, or set cluster.device=cpu.",
)


class AnyWorkload(Workload):
    """Stands in when no recipe is given."""

    def operators(self) -> Sequence[str]:
        return OPERATORS

    def source(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("It is only for checking nodes.")

    model = step = source


def doctor(recipe: Subject | None = None, settings: Overrides = None) -> dict[str, Any]:
    """Check every node as a run would. Returns what `orchestra doctor --json` prints."""
    with notices_shown():
        return overview(run_doctor(configure(recipe or AnyWorkload, settings)))


def overview(reports: Sequence[NodeReport]) -> dict[str, Any]:
    nodes = [report.fields() for report in reports]
    return {"ok": all(node["ok"] for node in nodes), "nodes": nodes}


def run_doctor(workload: Workload) -> list[NodeReport]:
    if workload.config.data.path or workload.config.mix:
        check_input(workload)
    with ExitStack() as stack:
        log_file = blocks_root(workload) / "ray.log"
        try:
            if not log_file.is_remote:
                log_file.append(b"")
        except StorageError:  # That will be a finding.
            log_file = Location(stack.enter_context(tempfile.TemporaryDirectory())) / "ray.log"
        return _examine(
            stack.enter_context(open_cluster(workload.config.cluster, log_file, workload)), workload
        )


def _examine(cluster: Cluster, workload: Workload) -> list[NodeReport]:
    if not working_nodes(cluster) and expects_nodes(cluster, workload.config.cluster):
        await_first_node(cluster, workload.config.cluster, training=True)
    nodes = cluster.nodes()
    needs = needs_of(workload, nodes)
    working = [node for node in nodes if node.cpus or node.gpus]
    with closing(CheckRound(cluster, needs, working)) as checks:
        checks.run(cluster.pack(workload))
    idle = [NodeReport(node.id, node.host, [_IDLE]) for node in nodes if node not in working]
    reports = [*checks.reports, *idle]
    if needs.device != CPU and not any(node.gpus for node in nodes):
        for report in reports:
            report.findings.append(_NO_GPU)
    return reports
