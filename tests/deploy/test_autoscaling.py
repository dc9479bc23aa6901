"""Asking for nodes: of a recorded cluster, and of Ray's own autoscaler."""

import time
from collections import defaultdict
from contextlib import ExitStack

import pytest

from orchestra import NodeCheckError
from orchestra.cluster.base import Shortfall
from orchestra.cluster.connect import open_cluster
from orchestra.cluster.job import Outcome
from orchestra.nodes.arrivals import await_first_node, working_nodes
from orchestra.nodes.pool import NodePool
from orchestra.runs.journal import Journal
from orchestra.runs.settings import configure
from orchestra.runs.stopping import StopRequest
from orchestra.storage import Location
from tests.checks.recorded import RecordedCluster, device, node
from tests.checks.recorded import recorded_facts as recorded_facts
from tests.checks.test_pool import BUSY
from tests.deploy.clusters import Head
from tests.support import ROOT, journal, wait_until
from tests.workloads import Toy

IDLE_S = 8
GO_ON = StopRequest(configure(Toy).config.run)
CPUS, GPUS = node(), node(device((8, 0)), device((8, 0)))


class Scaling(RecordedCluster):
    """Each request brings one node, which holds two workers, while the stock lasts."""

    def __init__(self, *stock, **facts):
        super().__init__(**facts)
        self.stock, self.asked = list(stock), [None]

    def autoscales(self):
        return True

    def can_add_gpus(self):
        return GPUS in self.stock

    def ask_for(self, shortfall):
        self.asked.append(shortfall)
        fitting = [
            one for one in self.stock if shortfall and (one is GPUS) == (shortfall.device == "cuda")
        ]
        if fitting:
            self.stock.remove(fitting[0])
            self.facts = {**self.facts, f"n{len(self.facts)}": fitting[0]}


@pytest.fixture
def pool_of(tmp_path):
    def make(cluster, settings=None):
        workload = configure(Toy, {"run.storage": str(tmp_path), **(settings or {})})
        return stack.enter_context(
            NodePool(cluster, workload, Journal(Location.of(tmp_path)).event)
        )

    with ExitStack() as stack:
        yield make


def placed(pool, blocks):
    pool.admit()
    pool.rehearse(Location.of(blocks))
    return pool.place(GO_ON)


@pytest.mark.parametrize(
    ("stock", "present", "setting", "chosen"),
    [
        ([CPUS], {}, "auto", "cpu"),
        ([CPUS, GPUS], {}, "auto", "cuda"),
        ([GPUS], {"head": CPUS}, "auto", "cuda"),
        ([GPUS, CPUS], {}, "cpu", "cpu"),
    ],
)
def test_the_device_is_settled_by_what_can_come(pool_of, tmp_path, stock, present, setting, chosen):
    pool = pool_of(Scaling(*stock, **present), {"cluster.device": setting})
    placement = placed(pool, tmp_path)
    assert (placement.device, placement.workers) == (chosen, 2)


def test_every_node_is_asked_for_and_checked(pool_of, tmp_path, caplog):
    cluster = Scaling(*[GPUS] * 4)
    with pool_of(cluster, {"cluster.workers": 6}) as pool:
        assert placed(pool, tmp_path).workers == 6
    assert (len(cluster.stock), len(journal(tmp_path, event="node_checked"))) == (1, 3)
    assert "a node with a GPU. Waiting up to 600 s" in caplog.text


def test_a_run_starts_at_its_minimum_and_goes_on_asking(pool_of, tmp_path):
    cluster = Scaling(GPUS)
    with pool_of(cluster, {"cluster.workers": 6, "cluster.min_workers": 2}) as pool:
        placement = placed(pool, tmp_path)
        assert (placement.workers, cluster.asked[-1]) == (2, Shortfall(4, "cuda", {"n0"}))
        cluster.stock.append(GPUS)
        wait_until(lambda: pool.can_grow(placement))
        assert cluster.asked[-1] == Shortfall(2, "cuda", {"n0", "n1"})
    assert cluster.asked[-1] is None


@pytest.mark.parametrize(
    ("stock", "words"),
    [([], r"did not bring a worker node.*cluster\.wait_s"), ([CPUS], "2 of the 4")],
)
def test_waiting_has_a_limit(pool_of, tmp_path, stock, words):
    pool = pool_of(Scaling(*stock), {"cluster.workers": 4, "cluster.wait_s": 0.5})
    with pytest.raises(NodeCheckError, match=words):
        placed(pool, tmp_path)


def test_a_bad_gpu_is_replaced(pool_of, tmp_path):
    cluster = Scaling(GPUS, half=node(device((8, 0)), BUSY))
    assert placed(pool_of(cluster, {"cluster.workers": 2}), tmp_path).workers == 2
    assert Shortfall(1, "cuda", {"half"}) in cluster.asked


def test_the_time_limit_ends_the_wait(pool_of):
    overdue = StopRequest(configure(Toy, {"run.time_limit": "0"}).config.run)
    with pytest.raises(KeyboardInterrupt):
        pool_of(Scaling()).admit(stop=overdue)


def test_input_that_no_node_sees_is_refused_without_waiting(pool_of, caplog):
    blind = node(input=Outcome.of_error(FileNotFoundError("/home/me/hg38.fa")))
    with pytest.raises(NodeCheckError, match=r"hg38\.fa.*Mount the input"):
        pool_of(Scaling(blind), {"cluster.workers": 4}).admit()
    assert "for more" not in caplog.text


@pytest.mark.slow
def test_rays_autoscaler_brings_gpus_keeps_them_and_takes_them_back(tmp_path, monkeypatch):
    """Ray takes the GPUs on trust, so the checks' facts are recorded ones."""
    types = {"cpu": ({"CPU": 1}, 2), "gpu": ({"CPU": 1, "GPU": 1}, 2)}
    with Head(node_types=types, idle_s=IDLE_S, env={"PYTHONPATH": str(ROOT)}) as head:
        settings = {"cluster.address": head.address, "run.storage": str(tmp_path)}
        workload = configure(Toy, settings | {"cluster.workers": 3, "cluster.wait_s": 600})
        with open_cluster(workload.config.cluster, Location.of(tmp_path / "ray.log")) as cluster:
            assert cluster.autoscales()
            await_first_node(cluster, configure(Toy, settings).config.cluster, training=True)
            assert [one.gpus for one in working_nodes(cluster)] == [1]

            _play_back_checks(cluster, monkeypatch)
            with NodePool(cluster, workload, Journal(Location.of(tmp_path)).event) as pool:
                pool.admit()
                pool.rehearse(Location.of(tmp_path))
                assert pool.place(_WhileWatching(cluster, seen := set())) is None
            assert len(seen) == len(journal(tmp_path, event="node_checked")) == 2
            wait_until(lambda: not working_nodes(cluster))


def _play_back_checks(cluster, monkeypatch):
    recorded = RecordedCluster()
    recorded.facts = defaultdict(lambda: node(device((8, 0))))
    monkeypatch.setattr(cluster, "process", recorded.process)
    monkeypatch.setattr(cluster, "survey", recorded.survey, raising=False)


class _WhileWatching:
    """Ends the wait once two nodes have outlasted the autoscaler's idle time-out."""

    def __init__(self, cluster, seen):
        self._cluster, self._seen, self._until = cluster, seen, None

    @property
    def reason(self):
        present = {one.id for one in working_nodes(self._cluster)}
        assert self._seen <= present, "a node was taken back"
        self._seen |= present
        if len(present) == 2 and self._until is None:
            self._until = time.monotonic() + IDLE_S + 4
        return self._until and time.monotonic() > self._until
