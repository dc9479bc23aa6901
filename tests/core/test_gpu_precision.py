"""The switches that decide a GPU's precision. They can be set and read without one."""

from types import SimpleNamespace

import pytest
import torch

from orchestra.training.tuning import tune_process
from orchestra.workloads.audio.gru import GRU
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
