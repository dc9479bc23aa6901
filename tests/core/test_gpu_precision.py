"""The switches that decide a GPU's precision. They can be set and read without one."""

from types import SimpleNamespace

import pytest
import torch

import orchestra
from orchestra.training.forward import make_forward
from orchestra.training.tuning import tune_process
from orchestra.workloads.audio.gru import GRU
from orchestra.workloads.expression.attention import attend
from orchestra.workloads.pileup import PileupModel
from orchestra.workloads.pileup.model import Pepper


@pytest.fixture(params=[torch.bfloat16, torch.float16])
def cuda_autocast(request):
    before = torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", True)
    torch.set_autocast_dtype("cuda", request.param)
    yield request.param
    torch.set_autocast_enabled("cuda", False)
    torch.set_autocast_dtype("cuda", before)


def test_recurrent_layers_are_autocast_only_where_the_loss_is_scaled(cuda_autocast, monkeypatch):
    seen = []
    for kind in (torch.nn.GRU, torch.nn.LSTM):

        def watched(self, *arguments, forward=kind.forward):
            seen.append(torch.is_autocast_enabled("cuda"))
            return forward(self, *arguments)

        monkeypatch.setattr(kind, "forward", watched)
    frames = torch.ones(2, 5, 3)
    GRU(3, 4)(frames)
    GRU(3, 4)(frames, torch.zeros(1, 2, 4), torch.tensor([5, 2]))
    Pepper(5, 3, PileupModel(width=4, linear_width=4))(frames)
    assert seen == [cuda_autocast == torch.float16] * 4
    assert torch.is_autocast_enabled("cuda")


@pytest.mark.parametrize(("precision", "tf32"), [("fp32", False), ("bf16", True)])
def test_fp32_has_no_tf32(monkeypatch, precision, tf32):
    backends = SimpleNamespace(
        cuda=SimpleNamespace(matmul=SimpleNamespace()), cudnn=SimpleNamespace()
    )
    with monkeypatch.context() as patch:
        patch.setattr(torch, "backends", backends)
        tune_process(SimpleNamespace(precision=precision, compile=False), torch.device("cuda"))
    assert (backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32) == (tf32, tf32)


def test_attention_never_takes_cudnns_kernel(monkeypatch):
    allowed = []
    monkeypatch.setattr(
        "orchestra.workloads.expression.attention.scaled_dot_product_attention",
        lambda *_: allowed.append(torch.backends.cuda.cudnn_sdp_enabled()),
    )
    attend(*torch.ones(3, 1, 1, 4, 8), torch.ones(1, 4, dtype=torch.bool), 0.0)
    assert allowed == [False]


@pytest.mark.skipif(torch.__version__ < "2.9", reason="`auto` does not compile it there")
def test_what_leaves_autocast_keeps_its_precision_in_a_compiled_backward_pass():
    def step(model, batch):
        with torch.autocast("cpu", enabled=False):
            return {"loss": orchestra.Mean(model(batch["x"]).square().sum(), 1)}

    torch.manual_seed(0)
    workload = SimpleNamespace(step=step, config=orchestra.Config())
    model = torch.nn.Linear(32, 32)
    batch, gradients = orchestra.Batch({"x": torch.randn(8, 32)}, torch.arange(8)), []
    for compiled in (False, True):
        forward = make_forward(workload, torch.device("cpu"), "bf16", compiled)
        with torch.compiler.set_stance("default", force_backend="aot_eager"):
            total = forward(model, batch)["loss"].arrays["total"]
        gradients += torch.autograd.grad(total, model.weight)
    torch.testing.assert_close(*gradients)
