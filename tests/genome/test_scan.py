import importlib.util
import logging
import os
import subprocess
import sys
import types

import pytest
import torch

from orchestra.workloads.genome import scan
from tests.genome.helpers import workload
from tests.support import ROOT, require

KERNEL_MODULE = "orchestra.workloads.genome.scan_triton"


def plain_loop(u, delta, A, B, C):
    state, outputs = 0, []
    for t in range(u.shape[1]):
        step = delta[:, t, :, None]
        state = (step * A).exp() * state + step * B[:, t, None] * u[:, t, :, None]
        outputs.append((state * C[:, t, None]).sum(-1))
    return torch.stack(outputs, 1)


def problem(batch, length, width, states, steps=1.0, device="cpu"):
    torch.manual_seed(length)
    u, B, C = torch.randn(batch, length, width + 2 * states).split([width, states, states], -1)
    inputs = u, steps * torch.rand(batch, length, width), -torch.randn(width, states).exp(), B, C
    return [one.to(device).requires_grad_() for one in inputs]


def assert_matches_the_loop(function, *sizes, **options):
    inputs = problem(*sizes, **options)
    exact = [one.double() for one in inputs]
    upstream = torch.randn_like(inputs[0])
    y, expected_y = function(*inputs), plain_loop(*exact)
    ours = y, *torch.autograd.grad(y, inputs, upstream)
    expected = expected_y, *torch.autograd.grad(expected_y, exact, upstream, materialize_grads=True)
    for value, truth in zip(ours, expected, strict=True):
        assert (value - truth).abs().max() <= 2e-5 * max(1, truth.abs().max())


@pytest.mark.parametrize("length", [1, 31, 32, 33, 150])
@pytest.mark.parametrize("steps", [0.01, 1, 100], ids=["long memory", "usual", "underflowing"])
def test_the_portable_scan_matches_a_plain_loop(length, steps):
    assert_matches_the_loop(scan.selective_scan, 3, length, 10, 5, steps)


def test_the_portable_scan_matches_it_a_few_rows_at_a_time(monkeypatch):
    monkeypatch.setattr(scan, "_CACHED_STATES", 2 * 10 * 5)
    assert_matches_the_loop(scan.selective_scan, 5, 40, 10, 5)


def test_the_portable_scan_never_holds_every_state():
    batch, length, width, states = 2, 1024, 16, 16
    inputs = problem(batch, length, width, states)
    with torch.profiler.profile(profile_memory=True) as profile:
        scan.portable_scan(*inputs).sum().backward()
    held = peak = 0
    for event in sorted(profile.events(), key=lambda event: event.time_range.start):
        held += event.self_cpu_memory_usage
        peak = max(peak, held)
    one_input = 4 * batch * length * width
    assert one_input < peak < 0.75 * one_input * states


def run_with_triton(script, tmp_path, **environment):
    """Triton decides between its compiler and its interpreter on import."""
    require(importlib.util.find_spec("triton"), "needs triton")
    environment = {**os.environ, "TRITON_CACHE_DIR": str(tmp_path), **environment}
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=ROOT, check=True)


INTERPRET = """
import torch
from orchestra.workloads.genome import scan
from orchestra.workloads.genome.scan_triton import triton_scan
from tests.genome.test_scan import assert_matches_the_loop

assert_matches_the_loop(triton_scan, 1, 70, 18, 1, 0.05)
assert_matches_the_loop(triton_scan, 2, 33, 3, 3)
scan._wants_kernel = lambda device: True
assert scan._best_scan(torch.device("cpu"), 2, 1) is triton_scan
"""


def test_the_kernel_matches_a_plain_loop_in_the_interpreter(tmp_path):
    run_with_triton(INTERPRET, tmp_path, TRITON_INTERPRET="1")


COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from orchestra.workloads.genome import scan_triton

sizes = scan_triton.tile(16)
for kernel in (scan_triton.forward_kernel, scan_triton.backward_kernel):
    kinds = {name: "*fp32" if name.endswith("_at") else "i32" for name in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, kinds | dict.fromkeys(sizes, "constexpr"), sizes)
    for capability in (80, 90):
        target = GPUTarget("cuda", capability, 32)
        built = triton.compile(source, target, {"num_warps": scan_triton.WARPS})
        assert f".target sm_{capability}" in built.asm["ptx"]
        assert built.asm["cubin"].startswith(b"\\x7fELF")
        assert built.metadata.shared <= 64 << 10
"""


def test_the_kernel_compiles_for_sm_80_and_sm_90(tmp_path):
    run_with_triton(COMPILE, tmp_path, TRITON_INTERPRET="0")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_kernel_matches_a_plain_loop_on_a_gpu():
    from orchestra.workloads.genome.scan_triton import triton_scan

    assert_matches_the_loop(triton_scan, 3, 1000, 236, 16, 0.1, device="cuda")


@pytest.fixture
def with_kernel(monkeypatch):
    """Makes the CPU stand for a GPU that has this kernel, or with None, no Triton."""

    def install(kernel):
        module = kernel and types.SimpleNamespace(triton_scan=kernel)
        monkeypatch.setitem(sys.modules, KERNEL_MODULE, module)
        monkeypatch.setattr(scan, "_wants_kernel", lambda device: True)
        scan._best_scan.cache_clear()

    yield install
    scan._best_scan.cache_clear()


def refuses(*inputs):
    raise RuntimeError("found no C compiler")


def wrong_gradient(u, delta, A, B, C):
    return plain_loop(u, delta, 1.1 * A - 0.1 * A.detach(), B, C)


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (None, "scan_triton"),
        (refuses, "no C compiler"),
        (lambda *inputs: 1.01 * plain_loop(*inputs), "y is off"),
        (lambda *inputs: torch.nan * plain_loop(*inputs), "y is off"),
        (wrong_gradient, "∂A is off"),
    ],
)
def test_a_bad_kernel_fails_its_check_and_is_not_used(with_kernel, caplog, kernel, cause):
    genome = workload(architecture="caduceus-ps", width=8)
    model, tokens = genome.model(genome.dataset), torch.arange(12)[None]
    expected = model(tokens)
    with_kernel(kernel)
    (check,) = genome.checks()
    assert not check.required
    with pytest.raises((ImportError, RuntimeError, ArithmeticError), match=cause):
        check.function(torch.device("cpu"))
    with caplog.at_level(logging.WARNING):
        assert torch.equal(model(tokens), expected)
    (notice,) = caplog.messages
    assert "portable scan" in notice
    assert cause in notice


def test_a_v100_gets_the_portable_scan(with_kernel, monkeypatch, caplog):
    with_kernel(plain_loop)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 0))
    assert scan._best_scan(torch.device("cuda", 0), 16, 16) is scan.portable_scan
    assert "compute capability 8.0" in caplog.text


def test_the_kernel_can_be_turned_off(with_kernel, caplog):
    with_kernel(refuses)
    genome = workload(architecture="caduceus-ps", width=8, triton=False)
    genome.model(genome.dataset)(torch.arange(12)[None])
    assert not genome.checks()
    assert not caplog.messages


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_good_kernel_is_used_whatever_first_asks_for_it(with_kernel, mode):
    lengths = []

    def kernel(*inputs):
        lengths.append(inputs[0].shape[1])
        return plain_loop(*inputs)

    genome = workload(architecture="caduceus-ph", width=8, activation_checkpointing=True)
    model = genome.model(genome.dataset)
    with_kernel(kernel)
    with mode():
        logits = model(torch.arange(12)[None])
    assert lengths[1:] == [12] * 4
    if logits.requires_grad:
        logits.sum().backward()
    assert "agrees" in genome.checks()[0].function(torch.device("cpu"))
