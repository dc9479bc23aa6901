"""Facts as GPU nodes would give them, and a cluster that plays them back."""

import copy
import threading
from concurrent.futures import Future

import pytest

from orchestra.cluster.base import Cluster, Node, Process
from orchestra.cluster.job import Outcome
from orchestra.nodes.facts import CPU, Build, DeviceFacts, Driver, Gpu, Host, NodeFacts
from orchestra.nodes.node_check import NodeCheck

GIB = 2**30
HOST = Host(64 * GIB, "/tmp", 100 * GIB, True, 65536)
DRIVERS = {535: (12, 2), 570: (12, 8), 580: (13, 0), 595: (13, 2)}
NO_KERNEL = Outcome.of_error(RuntimeError("CUDA error: no kernel image is available for execution"))


def build(targets, cuda, version="2.13.0", **more):
    names = tuple(name if "_" in name else f"sm_{name}" for name in targets.split())
    return Build(f"{version}+cu{cuda[0]}{cuda[1]}", cuda, names, **more)


CU126 = build("50 60 70 75 80 86 90", (12, 6))
CU130 = build("75 80 86 90 100 120", (13, 0))


def device(capability, built=CU126, driver=595, name="GPU", free=80 * GIB, **more):
    gpu = Gpu(name, capability, free, 80 * GIB)
    return DeviceFacts(built, Driver((driver, 10), DRIVERS[driver]), gpu, **more)


def node(*gpus, **more):
    devices = {str(index): gpu for index, gpu in enumerate(gpus)}
    defaults = {
        "host": HOST,
        "storage": Outcome(500 * GIB),
        "workload": Outcome(True),
        "devices": devices or {CPU: DeviceFacts(Build("2.13.0+cpu"))},
    }
    return NodeFacts(**defaults | more)


class RecordedCluster(Cluster):
    """`spoils` says whether an all-reduce of these (node, device) ranks fails."""

    def __init__(self, **facts):
        self.facts, self.surveyed, self.processes = facts, [], []
        self.steps, self.held, self.spoils = {}, {}, lambda ranks: False
        self.arriving = threading.Lock()

    def nodes(self):
        return [
            Node(name, f"{name}-host", 2, len(facts.devices.keys() - {CPU}), 2)
            for name, facts in self.facts.items()
        ]

    def process(self, node, gpu, function):
        self.processes.append(_Playback(self, node, gpu or CPU))
        return self.processes[-1]

    def survey(self, node, token):
        if hold := self.held.get(node):
            hold.wait()
        self.surveyed.append(node)
        token.reply(node)
        return copy.deepcopy(self.facts[node])

    run_on = map = launch = None


@pytest.fixture(autouse=True)
def recorded_facts(monkeypatch):
    """In the modules that import it, a node's facts are its cluster's recorded ones."""

    def survey(check, token, packed):
        return check._cluster.survey(check.node.id, token)

    monkeypatch.setattr(NodeCheck, "survey", survey)


class _Playback(Process):
    def __init__(self, cluster, node, device):
        self.cluster, self.place, self.ended = cluster, (node, device), False

    def ask(self, limit_s, function, module=None, name=None, *arguments):
        self.ended = False
        return getattr(self, name)(*arguments) if name else Outcome()

    def end(self):
        self.ended = True

    def listen(self, address):
        return Outcome((Future(), []))

    def all_reduce(self, meeting, rank, size, *_):
        complete, arrived = meeting
        with self.cluster.arriving:
            arrived.append(self.place)
            if len(arrived) == size:
                complete.set_result(set(arrived))
        return (
            Outcome(error="timed out") if self.cluster.spoils(complete.result()) else Outcome(GIB)
        )

    def rehearse(self, *_):
        return self.cluster.steps.get(self.place, Outcome())
