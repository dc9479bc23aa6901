"""Who gets workers, on a cluster that plays back recorded facts."""

import threading
from contextlib import ExitStack
from dataclasses import replace

import pytest

from orchestra import ConfigError, NodeCheckError
from orchestra.cluster.job import KILLED, Outcome
from orchestra.nodes import checker
from orchestra.nodes.facts import CPU, Footprint, Rehearsed
from orchestra.nodes.pool import NodePool
from orchestra.runs.journal import Journal
from orchestra.runs.settings import configure
from orchestra.runs.stopping import StopRequest
from orchestra.storage import Location
from tests.checks.recorded import CU130, GIB, HOST, NO_KERNEL, RecordedCluster, device, node
from tests.checks.recorded import recorded_facts as recorded_facts
from tests.support import journal, wait_until
from tests.workloads import Toy

A100, T4 = device((8, 0), name="A100"), device((7, 5), name="T4")
BUSY = device((8, 0), name="A100", free=GIB)
BROKEN = node(import_errors={"scipy": "ImportError: no"})
BUG = Outcome.of_error(KeyError("x"))
GO_ON = StopRequest(configure(Toy).config.run)


@pytest.fixture
def admitted(tmp_path):
    def admit(cluster, settings=None, **options):
        workload = configure(Toy, {"run.storage": str(tmp_path), **(settings or {})})
        pool = stack.enter_context(
            NodePool(cluster, workload, Journal(Location.of(tmp_path)).event)
        )
        pool.admit(**options)
        pool.rehearse(Location.of(tmp_path))
        return pool

    with ExitStack() as stack:
        yield admit


def nodes_of(run, event):
    return sorted(record["node"] for record in journal(run, event=event))


def test_a_bad_node_gets_neither_workers_nor_tasks(admitted, tmp_path):
    cluster = RecordedCluster(a=node(), b=BROKEN, c=node())
    assert admitted(cluster).place(GO_ON).nodes == cluster.task_nodes == {"a", "c"}
    assert nodes_of(tmp_path, "node_checked") == ["a", "b", "c"]
    assert nodes_of(tmp_path, "node_excluded") == ["b"]
    assert cluster.processes
    assert all(process.ended for process in cluster.processes)


def test_all_nodes_are_checked_at_once(admitted):
    cluster = RecordedCluster(a=node(), b=node(), c=node())
    cluster.held = dict.fromkeys("abc", threading.Barrier(3, timeout=60))
    assert admitted(cluster).place(GO_ON).nodes == set("abc")
    assert cluster.task_nodes is None


def test_a_busy_gpu_does_not_cost_the_node_its_others(admitted, tmp_path):
    placement = admitted(RecordedCluster(a=node(A100, BUSY, A100), b=node(BUSY))).place(GO_ON)
    assert (placement.workers, placement.nodes, placement.bad_gpus) == (2, {"a"}, {("a", "1")})
    assert [(e["node"], e["gpu"]) for e in journal(tmp_path, event="gpu_excluded")] == [("a", "1")]
    assert nodes_of(tmp_path, "node_excluded") == ["b"]


@pytest.mark.parametrize(
    ("gpus", "precision", "hardware"),
    [
        ([A100, A100], "bf16", "A100"),
        ([A100, T4], "fp16", "A100, T4"),
        ([A100, device((6, 0), name="P100")], "fp32", "A100, P100"),
        ([A100, device((7, 0), CU130, name="V100")], "bf16", "A100"),
        ([], "fp32", "cpu"),
    ],
)
def test_precision_suits_every_chosen_device(admitted, gpus, precision, hardware):
    pool = admitted(RecordedCluster(a=node(*gpus)))
    pool.place(GO_ON)
    assert (pool.precision("auto"), pool.hardware()) == (precision, hardware)


def test_too_few_good_nodes_are_refused_with_each_remedy(admitted):
    cluster = RecordedCluster(a=node(A100), b=node(BUSY), c=node(device((7, 0), CU130)))
    with pytest.raises(NodeCheckError, match="1 of the 2 workers") as error:
        admitted(cluster, {"cluster.workers": 2})
    busy, old = sorted(str(error.value).splitlines()[1:])
    assert ("b-host" in busy, "End the process" in busy) == (True, True)
    assert ("c-host" in old, "cu126" in old) == (True, True)


def test_asking_for_more_than_there_is_needs_no_checks(admitted):
    with pytest.raises(ConfigError, match="can hold 2"):
        admitted(cluster := RecordedCluster(a=node()), {"cluster.workers": 3})
    with pytest.raises(NodeCheckError, match="no node has a GPU"):
        admitted(cluster, {"cluster.device": "cuda"})
    assert cluster.surveyed == []


def test_a_resumed_run_keeps_a_node_that_lacks_the_input(admitted):
    cluster = RecordedCluster(a=node(), b=node(input=Outcome.of_error(FileNotFoundError())))
    assert admitted(cluster).place(GO_ON).nodes == {"a"}
    assert admitted(cluster, resumed=True).place(GO_ON).nodes == {"a", "b"}
    assert cluster.task_nodes == {"a"}


def test_a_newcomer_is_used_only_once_it_has_passed(admitted, tmp_path):
    pool = admitted(cluster := RecordedCluster(a=node(versions={"scipy": "1.14"})))
    placement = pool.place(GO_ON)
    cluster.held["b"] = threading.Event()
    cluster.facts |= {"b": node(), "c": node(versions={"scipy": "1.9"})}
    assert not pool.can_grow(placement)
    cluster.held["b"].set()
    wait_until(lambda: pool.can_grow(placement))
    assert pool.place(GO_ON).nodes == {"a", "b"}
    assert nodes_of(tmp_path, "node_excluded") == ["c"]


def test_a_newcomer_must_reach_the_others_and_make_their_step(admitted):
    pool = admitted(cluster := RecordedCluster(a=node()))
    cluster.spoils = lambda ranks: {("a", CPU), ("b", CPU)} <= ranks
    cluster.steps["c", CPU] = BUG
    cluster.facts |= {"b": node(), "c": node()}
    assert pool.place(GO_ON).nodes == {"a"}
    cluster.facts["d"] = node()
    assert pool.place(GO_ON).nodes == {"a", "d"}


def test_a_repaired_node_gets_another_chance_while_the_run_waits(admitted, monkeypatch):
    monkeypatch.setattr(checker, "_SECOND_CHANCE_S", 0)
    cluster = RecordedCluster(a=BROKEN)
    repair = threading.Thread(
        target=lambda: (
            wait_until(lambda: len(cluster.surveyed) > 1) and cluster.facts.update(a=node())
        )
    )
    repair.start()
    assert admitted(cluster, {"cluster.wait_s": 120}).place(GO_ON).nodes == {"a"}


def test_only_a_device_fault_brings_a_second_check(admitted):
    pool = admitted(cluster := RecordedCluster(a=node(A100, A100), b=node(A100), c=node(A100)))
    pool.blame("a", "Rank 0 died")
    assert pool.place(GO_ON).workers == 4
    assert len(cluster.surveyed) == 3

    cluster.facts["a"] = node(A100, device((8, 0), start_error="uncorrectable ECC error"))
    pool.blame("a", "ECC", certain=True)
    placement = pool.place(GO_ON)
    assert (placement.workers, placement.bad_gpus) == (3, {("a", "1")})
    assert cluster.surveyed[3:] == ["a"]

    pool.blame("b", "ECC", certain=True)  # The checks find nothing, so the whole node goes.
    assert pool.place(GO_ON).nodes == {"a", "c"}


def test_a_node_that_keeps_failing_goes_unless_it_is_needed(admitted):
    pool = admitted(RecordedCluster(a=node(), b=node()))
    for name in "aaabbb":
        pool.blame(name, "Rank 0 died")
    pool.blame("b", "ECC", certain=True)
    assert pool.place(GO_ON).nodes == {"b"}


@pytest.mark.parametrize(
    ("steps", "kept"),
    [
        ({"a": BUG, "b": BUG}, "ab"),
        ({"b": BUG}, "a"),
        ({"a": BUG, "b": NO_KERNEL}, "a"),
        ({"b": Outcome.of_error(RuntimeError("CUDA out of memory"))}, "ab"),
        ({"b": Outcome(error="killed", kinds=(KILLED,))}, "ab"),
    ],
)
def test_a_failed_model_step_counts_only_if_the_device_is_to_blame(admitted, steps, kept):
    cluster = RecordedCluster(a=node(A100), b=node(A100))
    cluster.steps = {(name, "0"): outcome for name, outcome in steps.items()}
    assert admitted(cluster).place(GO_ON).nodes == set(kept)


def test_the_collective_finds_a_node_and_a_gpu(admitted):
    cluster = RecordedCluster(**{name: node(A100, A100, A100) for name in "abcd"})

    def spoils(ranks):
        names = {name for name, _ in ranks}
        return ("b" in names and len(names) > 1) or (("d", "2") in ranks and len(ranks) > 1)

    cluster.spoils = spoils
    placement = admitted(cluster).place(GO_ON)
    assert (placement.nodes, placement.bad_gpus) == (set("acd"), {("d", "2")})


def test_with_two_nodes_the_link_is_reported(admitted):
    cluster = RecordedCluster(a=node(), b=node())
    cluster.spoils = lambda ranks: len(ranks) > 1
    with pytest.raises(NodeCheckError, match=r"link between a-host \(a\) and b-host \(b\)"):
        admitted(cluster)


@pytest.mark.parametrize(
    ("environment", "obeyed"),
    [
        ({}, True),
        ({"RAY_JOB_ID": "01000000"}, False),
        ({"RAY_JOB_CONFIG_JSON_ENV_VAR": '{"runtime_env": {}}'}, False),
        ({"RAY_JOB_CONFIG_JSON_ENV_VAR": '{"env_vars": {"OMP_NUM_THREADS": "7"}}'}, True),
    ],
)
def test_only_the_users_own_thread_count_is_obeyed(admitted, monkeypatch, environment, obeyed):
    for name, value in {"OMP_NUM_THREADS": "7", **environment}.items():
        monkeypatch.setenv(name, value)
    placement = admitted(RecordedCluster(a=node())).place(GO_ON)
    assert placement.threads == (7 if obeyed else placement.cpus_per_worker)


def test_the_tightest_usable_gpu_decides_how_many_rows_fit(admitted):
    cluster = RecordedCluster(a=node(A100, BUSY), b=node(A100))
    for place, room in {("a", "0"): 100, ("a", "1"): 1, ("b", "0"): 50}.items():
        cluster.steps[place] = Outcome(Rehearsed(Footprint(10 * GIB, GIB, room * GIB)))
    pool = admitted(cluster)
    assert pool.tightest_memory(pool.place(GO_ON))[0] == 30


def test_one_worker_needs_no_link_between_gpus(admitted):
    cluster = RecordedCluster(a=node(A100, A100, host=replace(HOST, shared_memory=2**26)))
    cluster.spoils = lambda ranks: len(ranks) > 1
    placement = admitted(cluster, {"cluster.workers": 1}).place(GO_ON)
    assert (placement.workers, placement.bad_gpus) == (1, set())
    with pytest.raises(NodeCheckError, match="/dev/shm"):
        admitted(cluster, {"cluster.workers": 2})


def test_nodes_in_doubt_are_checked_together_and_only_a_failure_counts(admitted):
    pool = admitted(cluster := RecordedCluster(a=node(A100), b=node(A100), c=node(A100)))
    pool.check_again("abc")
    assert (pool.place(GO_ON).nodes, len(cluster.surveyed)) == (set("abc"), 6)
    cluster.spoils = lambda ranks: ("c", "0") in ranks and len(ranks) > 1
    pool.check_again("abc")
    assert pool.place(GO_ON).nodes == set("ab")


@pytest.mark.parametrize("private", [False, True])
def test_only_a_private_rays_gpus_are_reserved_before_the_data_is_prepared(tmp_path, private):
    cluster, reserved = RecordedCluster(a=node(A100, A100)), []
    cluster.fixed, cluster.reserve = (
        private,
        lambda placement, _: reserved.append(placement.workers),
    )
    with NodePool(cluster, configure("demo", {"run.storage": str(tmp_path)})) as pool:
        pool.admit()
    assert reserved == [2] * private


def test_a_silent_node_is_passed_over_until_it_answers_unless_it_is_needed(admitted):
    pool = admitted(cluster := RecordedCluster(a=node(), b=node()))
    cluster.silent_nodes = (silent := {"b"}).copy
    assert (placement := pool.place(GO_ON)).nodes == {"a"}
    assert admitted(cluster, {"cluster.workers": 4}).place(GO_ON).nodes == {"a", "b"}
    silent.clear()
    assert pool.can_grow(placement)
