"""From the facts of some nodes to their reports. Nothing here touches a node."""

import ipaddress
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from orchestra.cluster.job import Outcome
from orchestra.nodes.devices import judge_device, judge_idle_gpus
from orchestra.nodes.facts import CPU, Host, Needs, NodeFacts
from orchestra.nodes.findings import Finding, Status
from orchestra.runs.progress import size
from orchestra.storage import Location

_MIB = 2**20
_FULL_DISK, _LOW_DISK = 16 * _MIB, 1024 * _MIB
_SHARED_MEMORY_PER_GPU, _LOW_SHARED_MEMORY = 64 * _MIB, 128 * _MIB
_TOO_FEW_FILES, _FEW_FILES = 256, 1024
_SLOW_SHARE = 0.5
_PICKLED_BETWEEN = ("Python", "Ray", "Orchestra")
"""The driver sends these their own objects, so its versions rule."""
_KEYS = "Start Ray on every node with the same endpoint, and credentials for the bucket."
_MOVE = "Set run.storage to a directory that every node mounts and may write to."
_ENVIRONMENT = "on that node, or add it to the job's runtime environment"


def standard_versions(nodes: Iterable[NodeFacts], driver: Mapping[str, str]) -> dict[str, str]:
    """What most nodes have. The driver breaks a tie."""
    votes: dict[str, Counter[str]] = defaultdict(Counter)
    for facts in nodes:
        for name, version in facts.versions.items():
            votes[name][_release(name, version)] += 1
    ours = {name: _release(name, version) for name, version in driver.items()}
    standard = {
        name: max(counts, key=lambda version: (counts[version], version == ours.get(name), version))
        for name, counts in votes.items()
    }
    return standard | {name: ours[name] for name in _PICKLED_BETWEEN if name in ours}


def judge(
    nodes: Mapping[str, NodeFacts],
    needs: Needs,
    standard: Mapping[str, str],
    others: Iterable[NodeFacts] = (),
) -> dict[str, list[Finding]]:
    """`others` were judged before, and serve for comparison."""
    everyone = [*nodes.values(), *others]
    storage_seen = any(facts.storage and not facts.storage.error for facts in everyone)
    rates: dict[str, list[float]] = defaultdict(list)
    for device in (device for facts in everyone for device in facts.devices.values()):
        rates[device.kind] += [device.flops] if device.flops else []

    def findings(facts: NodeFacts) -> Iterator[Finding]:
        if facts.unreachable:
            yield unreachable(facts.unreachable)
            return
        yield from _software(facts, standard)
        if facts.host:
            talking = len(facts.devices.keys() - {CPU}) * needs.collectives
            yield from _host(facts.host, talking, bool(facts.devices) and needs.collectives)
        if facts.storage:
            yield _storage(facts.storage, needs, storage_seen)
        if facts.input:
            yield _input(facts.input, needs)
        for name, device in facts.devices.items():
            yield from judge_idle_gpus(device, facts.idle_gpus, needs)
            yield from judge_device(name, device, needs)
            if device.flops:
                speed = _speed(device.kind, device.flops, rates[device.kind])
                yield replace(speed, gpu=None if name == CPU else name)

    return {node: list(findings(facts)) for node, facts in nodes.items()}


def unreachable(error: str) -> Finding:
    remedy = (
        f"Install the driver's version of Orchestra {_ENVIRONMENT}."
        if "orchestra" in error.lower() and ("ImportError" in error or "NotFound" in error)
        else "See Ray's logs on that node, and restart it."
    )
    return Finding("start", Status.FAIL, f"the checks could not run: {error}", remedy)


def _release(name: str, version: str) -> str:
    """Python's patch level may differ, and so may the build of one release."""
    return ".".join(version.split(".")[:2]) if name == "Python" else version.partition("+")[0]


def _software(facts: NodeFacts, standard: Mapping[str, str]) -> Iterator[Finding]:
    odd = [
        n for n, v in facts.versions.items() if _release(n, v) != standard.get(n, _release(n, v))
    ]
    for name in odd:
        whose = "the driver has" if name in _PICKLED_BETWEEN else "other nodes have"
        found, wanted = (v or "no version" for v in (facts.versions[name], standard[name]))
        remedy = f"Install {name} {standard[name]} {_ENVIRONMENT}."
        yield Finding("versions", Status.FAIL, f"{name} is {found}, but {whose} {wanted}", remedy)
    if not odd:
        listed = (f"{name} {version}".rstrip() for name, version in facts.versions.items())
        yield Finding("versions", Status.PASS, ", ".join(listed))
    for name, error in facts.import_errors.items():
        detail = f"{name} cannot be imported: {error}"
        yield Finding("packages", Status.FAIL, detail, f"Install {name} {_ENVIRONMENT}.")
    if facts.workload and facts.workload.error:
        remedy = f"Install the workload's code and all that it imports {_ENVIRONMENT}."
        yield Finding("workload", Status.FAIL, f"cannot be loaded: {facts.workload.error}", remedy)


def _host(host: Host, gpus: int, trains: bool) -> Iterator[Finding]:
    if (free := host.shared_memory) is not None:
        # NCCL passes data between a node's GPUs through it.
        status = _level(free, _SHARED_MEMORY_PER_GPU * gpus * (gpus > 1), _LOW_SHARED_MEMORY)
        remedy = "Enlarge /dev/shm: --shm-size=8g for Docker, a Memory emptyDir for Kubernetes."
        yield _measured("shared memory", status, f"{size(free)} free in /dev/shm", remedy, free)
    remedy = "Free some space there, or set cluster.scratch_dir."
    status, detail = _level(host.scratch_free, _FULL_DISK, _LOW_DISK), size(host.scratch_free)
    if host.scratch_writable:
        yield _measured(
            "disk", status, f"{detail} free in {host.scratch}", remedy, host.scratch_free
        )
    else:
        remedy = "Set cluster.scratch_dir to a directory that is."
        yield Finding("disk", Status.WARN, f"{host.scratch} is not writable", remedy)
    if (limit := host.open_files) >= 0:
        remedy = "Run `ulimit -n 65536` before Ray is started."
        status = _level(limit, _TOO_FEW_FILES, _FEW_FILES)
        yield _measured("open files", status, f"up to {limit:,}", remedy, limit)
    if trains and host.gloo_address and ipaddress.ip_address(host.gloo_address).is_loopback:
        detail = f"Gloo would tell other hosts to reach this one at {host.gloo_address}"
        remedy = "Set GLOO_SOCKET_IFNAME to the interface of the cluster's network."
        yield Finding("network", Status.FAIL, detail, remedy)


def _storage(outcome: Outcome, needs: Needs, seen_elsewhere: bool) -> Finding:
    where = needs.storage
    if where.is_remote:
        if outcome.error:
            return Finding(
                "storage", Status.FAIL, f"{where} cannot be used: {outcome.error}", _KEYS
            )
        return Finding("storage", Status.PASS, f"{where} is shared and writable")
    if not outcome.error:
        status = _level(outcome.value, 0, _LOW_DISK)
        detail = f"{size(outcome.value)} free in {where}, which is shared and writable"
        return _measured("storage", status, detail, "Free some space there.", outcome.value)
    reason = outcome.error.partition(": ")[2] if "Exception" in outcome.kinds else outcome.error
    if "OtherStorageError" not in outcome.kinds:
        remedy = "" if "StorageError" in outcome.kinds else "Check its mount and its permissions."
        return Finding("storage", Status.FAIL, f"{where} cannot be used: {reason}", remedy or _MOVE)
    remedy = f"Mount the shared storage at {where} on that node." if seen_elsewhere else _MOVE
    return Finding("storage", Status.FAIL, f"{where} is not shared: {reason}", remedy)


def _input(outcome: Outcome, needs: Needs) -> Finding:
    if not outcome.error:
        detail = f"the files sampled ({len(needs.inputs)}) open, and have the driver's sizes"
        return Finding("input", Status.PASS, detail)
    status = Status.FAIL if needs.input_required else Status.WARN
    remedy = "Mount the input at the same path on every node, readable by the user that runs Ray."
    if any(Location(path).is_remote for path in needs.inputs):
        remedy = _KEYS
    return Finding("input", status, outcome.error, remedy)


def _speed(kind: str, rate: float, of_kind: list[float]) -> Finding:
    peers = list(of_kind)
    peers.remove(rate)
    detail = f"{rate / 1e9:,.0f} GFLOP/s on {kind}"
    if peers and rate < _SLOW_SHARE * (usual := statistics.median(peers)):
        remedy = "Every step waits for it. Look for other load, throttling or a power cap."
        return Finding("speed", Status.WARN, f"{detail}; others do {usual / 1e9:,.0f}", remedy)
    return Finding("speed", Status.PASS, detail, figure=rate)


def _level(value: float, fail_below: float, warn_below: float) -> Status:
    return Status.FAIL if value < fail_below else Status.WARN if value < warn_below else Status.PASS


def _measured(name: str, status: Status, detail: str, remedy: str, figure: float) -> Finding:
    return Finding(name, status, detail, "" if status is Status.PASS else remedy, figure=figure)
