"""Asking Ray's autoscaler for nodes.

The request is a placement group for each missing worker, which no present node may satisfy.
Unlike `request_resources`, that ends with the driver, however it dies, and neither Ray Data nor
another job overwrites it.
"""

import time
from collections.abc import Iterable
from typing import Any

import ray
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.core.generated import autoscaler_pb2
from ray.experimental.internal_kv import internal_kv_get_gcs_client
from ray.util.placement_group import PlacementGroup

from orchestra.cluster.base import Shortfall

_MOST_AT_ONCE = 256
_ANSWER_S, _POLL_S = 30.0, 0.2  # The autoscaler looks every five seconds.


class Autoscaler:
    def __init__(self) -> None:
        self._asked: Shortfall | None = None
        self._groups: list[PlacementGroup] = []

    def is_present(self) -> bool:
        """KubeRay and Ray's cluster launcher name the instances that they manage."""
        return any(node.instance_id for node in _status().cluster_resource_state.node_states)

    def ask(self, shortfall: Shortfall | None) -> None:
        if shortfall == self._asked:
            return
        while self._groups:
            ray.util.remove_placement_group(self._groups.pop())
        self._asked = shortfall
        if shortfall:
            bundle = {"GPU" if shortfall.device == "cuda" else "CPU": 1.0}
            present = ",".join(sorted(shortfall.present))
            elsewhere = [{"ray.io/node-id": f"!in({present})"}] if present else None
            for _ in range(min(shortfall.workers, _MOST_AT_ONCE)):
                self._groups.append(
                    ray.util.placement_group([bundle], bundle_label_selector=elsewhere)
                )

    def grants_gpu(self) -> bool:
        """Ray does not tell which kinds of node it could start, so ask for one and see."""
        if not (self.is_present() and is_autoscaler_v2(fetch_from_server=True)):
            return False
        self.ask(Shortfall(1, "cuda"))
        group, posted = self._groups[0], None
        deadline = time.monotonic() + _ANSWER_S
        while time.monotonic() < deadline:
            status = _status()
            cluster, answer = status.cluster_resource_state, status.autoscaling_state
            if ray.cluster_resources().get("GPU"):
                return True
            if posted is None and _is_among(group, cluster.pending_gang_resource_requests):
                posted = cluster.cluster_resource_state_version
            if posted is not None and answer.last_seen_cluster_resource_state_version > posted:
                return not _is_among(group, answer.infeasible_gang_resource_requests)
            time.sleep(_POLL_S)
        return False


def _status() -> Any:
    reply = autoscaler_pb2.GetClusterStatusReply  # type: ignore[attr-defined]
    return reply.FromString(internal_kv_get_gcs_client().get_cluster_status())


def _is_among(group: PlacementGroup, requests: Iterable[Any]) -> bool:
    return any(group.id.hex() in request.details for request in requests)
