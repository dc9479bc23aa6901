"""Each built-in model and the Triton scan: against the CPU, and timed beside a plain form."""

import math
import statistics
from dataclasses import replace
from functools import partial
from unittest import mock

import torch

from benchmarks.accept.lines import SKIPPED, Line, require
from benchmarks.harness import alternate, seconds
from benchmarks.published import CASES, answers, backpropagate, largest_error
from orchestra.nodes import gather
from orchestra.nodes.devices import common_precision
from orchestra.training.feed import Share
from orchestra.training.flops import flops_per_row, peak_flops
from orchestra.training.forward import build_model, make_forward
from orchestra.training.tuning import set_precision
from orchestra.workloads.genome.scan import portable_scan

CPU = torch.device("cpu")
RECIPES = "caduceus", "scbert", "geneformer", "hyenadna", "vq-apc", "apc", "pepper"
TOLERANCE = {"fp32": 1e-3, "bf16": 0.1}
# At the published length and depth: rows at once for us, and for the plain form, in 16 GB.
TIMED_ROWS = {
    "hyenadna": (128, 128),
    "caduceus": (32, 2),
    "scbert": (1, 1),
    "geneformer": (48, 12),
    "pepper": (128, 128),
}


def case_of(recipe):
    return next(case for case in CASES if case.recipe == recipe)


def small(machine, case):
    if machine.gpus:
        return replace(case, cuts=case.cuts | shallow(case, 2))
    return replace(case, rows=2, length=64, cuts=case.cuts | shallow(case, 1))


def shallow(case, layers):
    """Further layers are alike, and each would take as long again to compile."""
    if case.recipe == "pepper":
        return {}
    return {"model.layers": min(layers, case.cuts.get("model.layers", layers))}


def agreement(machine, recipe, precision):
    """The loss and all gradients, against those of the plain form on the CPU in fp32."""
    case, device = small(machine, case_of(recipe)), machine.device
    what = f"{case.title} against the CPU, {precision}"
    if machine.gpus and precision == "bf16" and not torch.cuda.is_bf16_supported(False):
        yield Line(what, "this GPU has no bf16", SKIPPED)
        return
    workload = case.workload()
    columns = case.columns(workload, case.rows)
    expected = answers(workload.step, case.plain(build_model(workload, CPU)), columns, case.rows)
    set_precision(precision)
    if not machine.gpus:  # Generating code for a CPU takes minutes, and says nothing of a GPU.
        torch.compiler.set_stance("default", force_backend="aot_eager")
    errors = {}
    for form in ("eager", "compiled"):
        forward = make_forward(workload, device, precision, form == "compiled")
        found = answers(forward, build_model(workload, device), columns, case.rows, device)
        errors[form] = largest_error(found, expected)
    detail = "off by " + ", ".join(f"{error:.0e} {form}" for form, error in errors.items())
    require(all(error <= TOLERANCE[precision] for error in errors.values()), detail)
    yield Line(what, detail)


def median_seconds(device, calls, rounds):
    def finished(function, *arguments):
        function(*arguments)
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    timers = {name: partial(seconds, finished, *call) for name, call in calls.items()}
    # The first round warms up.
    return {name: statistics.median(t[1:]) for name, t in alternate(timers, rounds + 1).items()}


def speed(machine, recipe, sides=("ours", "plain")):
    """Tokens a second of the forward and backward pass, and MFU, as `Line` takes them."""
    case, device = small(machine, case_of(recipe)), machine.device
    rows = {"ours": 2, "plain": 2}
    if machine.gpus:
        case = replace(case, cuts={}, length=None)
        rows = dict(zip(rows, TIMED_ROWS.get(recipe, (32, 32)), strict=True))
    precision = common_precision("auto", [gather.gpu()[0]] if machine.gpus else [])
    set_precision(precision)
    workload = case.workload()
    model, columns = build_model(workload, device), partial(case.columns, workload)
    forms = {
        "ours": (make_forward(workload, device, precision), model),
        "plain": (workload.step, case.plain(model)),
    }
    calls = {s: (backpropagate, *forms[s], columns(rows[s]), rows[s], device) for s in sides}
    flops = flops_per_row(workload, Share(torch.arange(1), columns(1)), precision, device)
    peak = machine.gpus and peak_flops(torch.cuda.get_device_name(device), precision)
    length = max(workload.dataset.shapes.values(), key=math.prod)[0]
    figures = {}
    for side, taken in median_seconds(device, calls, 3 if machine.gpus else 1).items():
        prefix, rate = "plain_" * (side == "plain"), rows[side] / taken
        figures[f"{prefix}tokens_per_s"] = rate * length
        figures[f"{prefix}mfu"] = rate * flops / peak if peak else None
    return figures


def speeds(machine):
    """The genome models are timed in a real run."""
    for recipe in ("geneformer", "scbert", "apc", "vq-apc", "pepper"):
        yield Line(case_of(recipe).title, "forward and backward", **speed(machine, recipe))


def scan(machine):
    from orchestra.workloads.genome import scan_triton

    triton_scan = scan_triton.triton_scan

    def inputs(batch, length, width, states):
        u, delta = torch.randn(batch, length, width), torch.rand(batch, length, width) / 10
        return u, delta, -torch.randn(width, states).exp(), *torch.randn(2, batch, length, states)

    def through(scan, inputs):
        leaves = [one.detach().requires_grad_() for one in inputs]
        loss = scan(*leaves).square().sum()
        return loss.detach(), *torch.autograd.grad(loss, leaves)

    torch.manual_seed(0)
    device = machine.device
    ragged = inputs(3, 1001, 100, 12) if machine.gpus else inputs(1, 35, 2, 2)
    found = through(triton_scan, [one.to(device) for one in ragged])
    error = largest_error([one.cpu() for one in found], through(portable_scan, ragged))
    require(error <= 1e-4, f"off by {error:.0e}")
    timed = [one.to(device) for one in (inputs(64, 1024, 512, 16) if machine.gpus else ragged)]

    def with_chunk(size):
        with mock.patch.object(scan_triton, "CHUNK", size):
            through(triton_scan, timed)

    # A smaller chunk takes fewer registers and more saved states. Only a GPU can weigh the two.
    chunks = scan_triton.CHUNK, scan_triton.CHUNK // 2
    calls = {size: (with_chunk, size) for size in chunks}
    calls["portable"] = through, portable_scan, timed
    taken = median_seconds(device, calls, 5 if machine.gpus else 1)
    rates = {name: timed[0].shape[:2].numel() / one for name, one in taken.items()}
    details = f"off by {error:.0e}; beside the portable scan", "for comparison"
    for size, detail in zip(chunks, details, strict=True):
        speeds = {"tokens_per_s": rates[size], "plain_tokens_per_s": rates["portable"]}
        yield Line(f"The Triton scan, chunks of {size}", detail, **speeds)
