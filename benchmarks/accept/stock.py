"""`genome-llama` and `wav2vec2`: against the CPU, and timed beside transformers."""

import statistics
from importlib.util import find_spec

import torch

from benchmarks import stock, to_loss
from benchmarks.accept.lines import SKIPPED, Line, require
from benchmarks.harness import in_fresh_process
from benchmarks.published import answers, largest_error
from orchestra import Dataset
from orchestra.nodes import gather
from orchestra.nodes.devices import common_precision
from orchestra.runs.settings import configure
from orchestra.training.forward import build_model, make_forward
from orchestra.training.tuning import set_precision
from orchestra.workloads.genome.tokens import PAD, A, T

RECIPES = "genome-llama", "genome-encoder", "wav2vec2"
# In bf16 some of wav2vec 2.0's frames choose another code.
TOLERANCE = {"fp32": 1e-3, "bf16": 0.25}


def precision_of(machine):
    return common_precision("auto", [gather.gpu()[0]] if machine.gpus else [])


def same_as_on_a_cpu(machine, recipe):
    workload = configure(recipe, {"data.path": "unread", "model.width": 128, "model.layers": 2})
    workload.dataset, cpu = Dataset({}), torch.device("cpu")
    torch.manual_seed(0)
    columns = {"tokens": torch.randint(A, T + 1, (3, 200))}
    columns["tokens"][0, 150:] = PAD
    if recipe == "wav2vec2":
        columns = {"waveform": (torch.randn(3, 24_000) * 3000).short(), "scale": torch.ones(3)}
        columns["length"] = torch.tensor([24_000, 9_000, 17_001])
    expected = answers(workload.step, build_model(workload, cpu), columns, 3)
    model = build_model(workload, cpu).to(machine.device)
    for precision in "fp32", "bf16":
        what = f"{recipe} against the CPU, {precision}"
        if machine.gpus and precision == "bf16" and not torch.cuda.is_bf16_supported(False):
            yield Line(what, "this GPU has no bf16", SKIPPED)
            continue
        set_precision(precision)
        forward = make_forward(workload, machine.device, precision)
        error = largest_error(answers(forward, model, columns, 3, machine.device), expected)
        require(error <= TOLERANCE[precision], f"off by {error:.0e} in {precision}")
        yield Line(what, f"off by {error:.0e}")


def measured(*which):
    return statistics.median(stock.step_seconds(*which) for _ in range(5)), stock.step_mb(*which)


def beside_transformers(machine):
    if not find_spec("transformers"):
        yield Line("A step beside transformers", "transformers is not installed", SKIPPED)
        return
    for title in stock.ON_A_GPU if machine.gpus else list(stock.ON_CPUS)[-1:]:
        (own, own_mb), (theirs, their_mb) = (
            in_fresh_process(measured, side, title, machine.device.type, precision_of(machine))
            for side in ("ours", "stock")
        )
        detail = (
            f"{theirs / own:.2f}× its speed (aim: 1.3), in {own_mb / their_mb:.2f} of its memory"
        )
        yield Line(f"{title} beside transformers", detail)


def beside_the_trainer(machine):
    what = "genome-llama to a loss, beside the Trainer"
    if not (find_spec("transformers") and find_spec("accelerate")):
        yield Line(what, "transformers or accelerate is not installed", SKIPPED)
        return
    brief = to_loss.ON_CPUS | {"train.steps": 2, "eval.every": 2, "eval.max_rows": 4}
    own, theirs, target = to_loss.compare(
        machine.genome, to_loss.ON_A_GPU if machine.gpus else brief
    )
    yield Line(what, f"{own:.1f} s against {theirs:.1f} s (aim: 0.6 of it) to {target:.3f}")
