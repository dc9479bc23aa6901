"""Verdicts on recorded facts. The numbered cases come from public reports and NVIDIA's rules."""

from dataclasses import replace

import pytest
import torch

from orchestra.cluster.job import Outcome
from orchestra.errors import StorageError
from orchestra.nodes.builds import PUBLISHED
from orchestra.nodes.devices import common_precision
from orchestra.nodes.facts import CPU, Build, DeviceFacts, Needs, OwnCheck
from orchestra.nodes.findings import NodeReport, Status, explain, fold
from orchestra.nodes.mounts import OtherStorageError
from orchestra.nodes.verdicts import judge, standard_versions
from orchestra.storage import Location
from tests.checks.recorded import CU126, CU130, GIB, HOST, NO_KERNEL, build, device, node

NEEDS = Needs(Location("/runs"), "cuda")
OLD = build("37 50 60 70", (10, 2), "1.10.0")
RAN = {"matmul": Outcome()}
CPU_BUILD = Build("2.13.0+cpu")


def reports(nodes, driver=None, **needs):
    standard = standard_versions(nodes.values(), driver or {})
    return [
        NodeReport(name, "host", findings, {k: d.gpu for k, d in nodes[name].devices.items()})
        for name, findings in judge(nodes, replace(NEEDS, **needs), standard).items()
    ]


def verdict(facts, **needs):
    """The worst status, and all that is said."""
    (report,) = reports({"n": node(facts) if isinstance(facts, DeviceFacts) else facts}, **needs)
    statuses = {finding.status for finding in report.findings}
    worst = next(status for status in ("fail", "warn", "pass") if status in statuses)
    return worst, " ".join(f"{f.detail} {f.remedy}" for f in report.findings if f.status == worst)


ARM = {"machine": "aarch64"}
EXTENSION = build("compute_80", (13, 3), name="flash-attn")
FABRIC = "RuntimeError: Error 802: system not yet initialized"
CASES = {
    "1": (device((8, 0), OLD), "fail", "built for cu126 or cu129 or cu130"),
    "2": (device((7, 5), OLD), "pass", "runs sm_70"),
    "3": (device((8, 9)), "pass", "runs sm_86"),
    "4": (device((8, 0), build("86", (12, 6))), "fail", "only for sm_86"),
    "5": (
        device((12, 0), build("50 60 70 75 80 86 90", (12, 4), "2.7.0"), 570),
        "fail",
        "built for cu129 (pip",
        "cu130 needs driver 580",
    ),
    "6": (device((6, 1), build("70 75 80 86 90 100 120", (12, 8))), "fail", "for cu126 (pip"),
    "7": (device((7, 0), CU130), "fail", "built for cu126 (pip"),
    "8": (device((12, 1), build("80 90 100 120", (12, 9), **ARM)), "pass", "runs sm_120"),
    "9": (device((9, 0), build("80 compute_80", (12, 6)), 570), "warn", "only PTX"),
    "10": (device((12, 1), EXTENSION, 580), "fail", "too new", "Build flash-attn again"),
    "11": (device((10, 0), build("90a compute_90a", (12, 9))), "fail", "cannot run"),
    "12": (device((10, 3), build("100f", (12, 9))), "pass", "runs sm_100f"),
    "12, other family": (device((12, 0), build("100f compute_100f", (12, 9))), "fail", "cannot"),
    "13": (device((8, 7), build("80 90 100 110 120", (13, 0), **ARM)), "warn", "Jetson"),
    "14": (device((8, 0), CU126, 535), "pass", "driver 535"),
    "15": (device((8, 0), CU130, 570), "fail", "driver 580 or later", "built for cu126"),
    "16": (device((3, 7)), "fail", "No published build of torch 2.13 fits"),
    "17": (device((8, 0), CPU_BUILD, start_error="no CUDA"), "fail", "is a CPU build", "cu126"),
    "18": (device((9, 0), start_error=FABRIC), "fail", "nvidia-fabricmanager"),
    "21": (device((6, 1), operators={**RAN, "scan": NO_KERNEL}), "fail", "scan:", "Build it again"),
    "22": (
        node(*[device((8, 0))] * 4, host=replace(HOST, shared_memory=64 * 2**20)),
        "fail",
        "Enlarge /dev/shm",
    ),
    "23": (node(host=replace(HOST, gloo_address="127.0.1.1")), "fail", "Set GLOO_SOCKET_IFNAME"),
    "a newer driver": (device((12, 0), CU126, 535), "fail", "cu129"),
    "only a newer driver": (
        device((11, 0), build("80 90", (12, 6), **ARM), 570),
        "fail",
        "A newer driver is needed: upgrade to driver 580",
    ),
    "renumbered": (device((11, 0), build("101", (12, 9), **ARM)), "pass", "runs sm_101"),
    "probe outranks a refusal": (device((8, 0), OLD, operators=RAN), "warn", "operators ran"),
    "probe outranks a pass": (device((8, 0), operators={"fft": NO_KERNEL}), "fail", "fft:"),
    "busy": (device((8, 0), free=2 * GIB), "fail", "2.0 GiB of 80.0 GiB free"),
    "shared": (device((8, 0), free=40 * GIB), "warn", "nvidia-smi"),
    "few files": (node(host=replace(HOST, open_files=512)), "warn", "ulimit"),
    "full disk": (node(host=replace(HOST, scratch_free=0)), "fail", "cluster.scratch_dir"),
    "small shm on CPU": (node(host=replace(HOST, shared_memory=64 * 2**20)), "warn", "/dev/shm"),
    "denied": (
        node(storage=Outcome.of_error(StorageError("Cannot write /runs: Permission denied."))),
        "fail",
        "Permission denied",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_case(case):
    facts, status, *words = CASES[case]
    found, text = verdict(facts)
    assert found == status, text
    assert [word for word in words if word not in text] == [], text


def test_case_17_is_only_a_warning_under_auto():
    status, text = verdict(node(idle_gpus=1), device=CPU, device_is_auto=True)
    assert (status, "GPUs stay idle" in text) == ("warn", True)
    assert verdict(node(idle_gpus=1), device=CPU)[0] == "pass"


def test_case_19_bf16_is_emulated_on_a_t4():
    status, text = verdict(device((7, 5), name="T4"), precision="bf16")
    assert (status, "emulated on T4" in text, "gives fp16" in text) == ("warn", True, True)


def test_case_20_unlike_gpus_share_fp32_and_cannot_compile():
    old, new = device((6, 0)), device((8, 0))
    assert verdict(node(old, new))[0] == "pass"
    assert common_precision("auto", [old.gpu, new.gpu]) == "fp32"
    assert verdict(old, compile=True)[0] == "fail"


def test_a_refusal_names_the_node_the_gpu_the_build_and_a_build_that_works():
    facts = node(device((8, 0), OLD, name="NVIDIA A100", operators={"matmul": NO_KERNEL}))
    (report,) = reports({"4f2a": facts})
    assert not report.usable
    line = explain([report])[0]
    for words in ("host (4f2a) GPU 0", "NVIDIA A100 (sm_80)", "torch 1.10.0+cu102", "whl/cu126"):
        assert words in line
    assert "sm_37 sm_50 sm_60 sm_70" in line


def test_rocm_goes_by_architecture():
    facts = device((9, 0), Build("2.13.0+rocm7", targets=("gfx90a", "gfx942"), rocm=True))
    for architecture, status in (("gfx90a", "pass"), ("gfx906", "fail")):
        gpu = replace(facts.gpu, architecture=architecture)
        assert verdict(replace(facts, gpu=gpu))[0] == status


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="it is the table of 2.13")
def test_the_table_of_builds_is_torchs_own():
    ours = {f"{a}.{b}": {m: set(t) for m, t in v.items()} for (a, b), v in PUBLISHED.items()}
    assert ours == torch.cuda.PYTORCH_RELEASES_CODE_CC


def failing(found):
    return [report.node for report in found if report.failures]


def with_versions(*versions, name="scipy"):
    return {f"n{i}": node(versions={name: version}) for i, version in enumerate(versions)}


def test_versions_go_by_the_majority_and_a_tie_by_the_driver():
    assert failing(reports(with_versions("1.14", "1.9", "1.14"), {"scipy": "1.9"})) == ["n1"]
    assert failing(reports(with_versions("1.14", "1.9"), {"scipy": "1.14"})) == ["n1"]
    assert failing(reports(with_versions("1.14", "1.9"), {"scipy": "1.9"})) == ["n0"]
    assert failing(reports(with_versions("2.13.0+cpu", "2.13.0+cu126", name="torch"))) == []
    assert failing(reports(with_versions("3.11.2", "3.11.9", name="Python"))) == []
    old = with_versions("0.1", "0.1", "0.2", name="Orchestra")
    assert failing(reports(old, {"Orchestra": "0.2"})) == ["n0", "n1"]


def test_storage_that_nobody_sees_is_the_settings_fault():
    blind = node(storage=Outcome.of_error(OtherStorageError("not there")))
    assert "Set run.storage" in explain(reports({"a": blind, "b": blind}))[0]
    assert "Mount the shared storage at /runs" in explain(reports({"a": node(), "b": blind}))[0]


def test_only_a_device_far_slower_than_its_kind_is_flagged():
    rates = {"a": ("A100", 19), "b": ("A100", 18), "c": ("A100", 6), "d": ("T4", 4)}
    nodes = {n: node(device((8, 0), kind=k, flops=r * 1e12)) for n, (k, r) in rates.items()}
    (line,) = explain(reports(nodes), Status.WARN)
    assert line.startswith("host (c) GPU 0: speed: 6,000 GFLOP/s")


def test_an_optional_check_only_warns():
    facts = device((8, 0), checks=[Outcome(error="no Triton")])
    assert verdict(facts, checks=[OwnCheck("scan", "Get it.", False)]) == (
        "warn",
        "no Triton Get it.",
    )
    assert verdict(facts, checks=[OwnCheck("scan", "Get it.")])[0] == "fail"


def test_a_hundred_alike_nodes_take_no_more_lines_than_one():
    def alike(i):
        return node(*[device((8, 0))] * 8, host=replace(HOST, scratch_free=(50 + i) * GIB))

    rows = fold(reports({f"n{i}": alike(i) for i in range(100)}))
    assert len(rows) == len(fold(reports({"n": alike(0)})))
    assert {nodes for nodes, _ in rows} == {"all 100"}
    assert "lowest: 50.0 GiB free in /tmp" in [finding.detail for _, finding in rows]
