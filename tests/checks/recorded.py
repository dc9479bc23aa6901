"""Facts as GPU nodes would give them, and a cluster that plays them back."""

import copy
from concurrent.futures import Future

from orchestra.cluster.base import Cluster, Node, Station
from orchestra.cluster.in_process import in_thread
from orchestra.nodes.facts import (
    CPU,
    Build,
    DeviceFacts,
    Driver,
    Gpu,
    Host,
    NodeFacts,
    Outcome,
)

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
        self.facts, self.surveyed, self.stations = facts, [], []
        self.steps, self.held, self.spoils = {}, {}, lambda ranks: False
        self.meetings = {}

    def nodes(self):
        return [
            Node(name, f"{name}-host", 2, len(facts.devices.keys() - {CPU}), 2)
            for name, facts in self.facts.items()
        ]

    def station(self, node, make, *arguments):
        self.stations.append(_Playback(self, node))
        return self.stations[-1]

    run_on = map = launch = None


class _Playback(Station):
    def __init__(self, cluster, node):
        self.cluster, self.node, self.closed = cluster, node, False

    def call(self, method, *arguments):
        return in_thread(lambda: getattr(self, method)(*arguments))

    def close(self):
        self.closed = True

    def greet(self):
        pass

    def survey(self, node, token, packed):
        if hold := self.cluster.held.get(node):
            hold.wait()
        self.cluster.surveyed.append(node)
        token.reply(node)
        return copy.deepcopy(self.cluster.facts[node])

    def ready(self, devices):
        return dict.fromkeys(devices, Outcome())

    end = ready

    def listen(self, device, address):
        port = Future()
        self.cluster.meetings[id(port)] = port, []
        return Outcome(id(port))

    def all_reduce(self, meeting, ranks, through):
        complete, arrived = self.cluster.meetings[meeting.port]
        arrived += [(self.node, device) for device in ranks]
        if len(arrived) == meeting.size and not complete.done():
            complete.set_result(set(arrived))
        failed = self.cluster.spoils(complete.result())
        return dict.fromkeys(ranks, Outcome(error="timed out") if failed else Outcome(GIB))

    def model_step(self, devices, *_):
        return {name: self.cluster.steps.get((self.node, name), Outcome()) for name in devices}
