"""Waiting for the first node of a cluster that starts its nodes on demand."""

import logging
import time

from orchestra.cluster.base import Cluster, Node, Shortfall
from orchestra.config.schema import AUTO, ClusterSettings
from orchestra.errors import NodeCheckError
from orchestra.nodes.facts import CPU
from orchestra.runs.stopping import StopRequest

log = logging.getLogger(__name__)
_POLL_S, _REMINDER_S = 0.2, 60.0


def working_nodes(cluster: Cluster) -> list[Node]:
    return [node for node in cluster.nodes() if (node.cpus or node.gpus) and not node.draining]


def expects_nodes(cluster: Cluster, settings: ClusterSettings) -> bool:
    """Whether a cluster that is too small at the start is worth waiting for."""
    if cluster.fixed or settings.wait_s is not None:
        return not cluster.fixed and bool(settings.wait_s)
    # A head that offers nothing was started for others to join.
    return cluster.autoscales() or not working_nodes(cluster)


def await_first_node(
    cluster: Cluster, settings: ClusterSettings, training: bool, stop: StopRequest | None = None
) -> None:
    """Until there is one, nothing can be checked and `cluster.device=auto` cannot be settled."""
    device = _device_to_ask_for(cluster, settings) if training else CPU
    workers = settings.workers or settings.fewest_workers if training else 1
    kind = "a node with a GPU" if device == "cuda" else "a worker node"
    started = remind = time.monotonic()
    while not any(node.offers(device) for node in working_nodes(cluster)):
        if stop and stop.reason:
            raise KeyboardInterrupt
        cluster.ask_for(Shortfall(workers, device))
        if (left_s := started + settings.patience_s - time.monotonic()) <= 0:
            raise NodeCheckError(
                f"The cluster did not bring {kind} in {settings.patience_s:.0f} s. `ray status` "
                "shows what its autoscaler is doing. Allow it more nodes, or raise cluster.wait_s"
                + (", or set cluster.device=cpu." if device == "cuda" else ".")
            )
        if time.monotonic() >= remind:
            remind += _REMINDER_S
            log.warning("Asked the cluster for %s. Waiting up to %.0f s.", kind, left_s)
        time.sleep(_POLL_S)


def _device_to_ask_for(cluster: Cluster, settings: ClusterSettings) -> str:
    if settings.device != AUTO:
        return settings.device
    has_gpus = any(node.gpus for node in working_nodes(cluster))
    return "cuda" if has_gpus or cluster.can_add_gpus() else CPU
