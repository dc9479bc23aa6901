import pytest
import torch

import orchestra
from orchestra.training.muon import Muon, hidden_matrices
from orchestra.workloads.genome import Genome
from tests.modern.helpers import built
from tests.results.small_runs import HERE, bases, fasta
from tests.support import final_weights


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9's Muon")
def test_muon_moves_as_torchs_does():
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in [(24, 40), (24, 40), (40, 24), (16, 16)]]
    ours, theirs = ([torch.nn.Parameter(one.clone()) for one in start] for _ in range(2))
    both = (
        Muon([{"params": ours}], 0.01, 0.1),
        torch.optim.Muon(theirs, 0.01, 0.1, adjust_lr_fn="match_rms_adamw"),
    )
    for _ in range(3):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        for optimizer in both:
            optimizer.step()
    for first, one, other in zip(start, ours, theirs, strict=True):
        assert (one - other).norm() < 0.05 * (other - first).norm()  # torch's is in bf16.


def test_muon_takes_only_hidden_matrices():
    _, model = built("genome-llama", {"model.width": 8, "model.layers": 1})
    hidden = hidden_matrices(model)
    names = {name.split(".")[-2] for name, one in model.named_parameters() if one in hidden}
    assert names == {f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")}
    plain = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)))
    assert hidden_matrices(plain) == {plain[1].weight}


class Two(Genome):
    def optimizer(self, groups):
        return [torch.optim.SGD(groups[:1], 0.1, momentum=0.9), torch.optim.Adam(groups[1:], 0.01)]


class Overlapping(Genome):
    def optimizer(self, groups):
        return [torch.optim.SGD([dict(one) for one in groups], 0.1) for _ in range(2)]


def test_several_optimisers_resume_exactly_and_may_not_overlap(tmp_path):
    settings = HERE | {
        "data.path": fasta(tmp_path / "a.fa", [("a", bases(2000))]),
        "data.length": 16,
    }
    settings |= {
        "model.width": 8,
        "train.batch_size": 4,
        "optim.decay_steps": 6,
        "run.storage": tmp_path,
    }

    def run(name, steps, kind=Two):
        return orchestra.pretrain(kind, settings | {"run.name": name, "train.steps": steps}).path

    halfway = orchestra.load(run("parts", 3)).state_dict()
    assert final_weights(run("parts", 6)) == final_weights(run("whole", 6))
    moved = orchestra.load(run("whole", 6)).state_dict()
    assert not any(halfway[n].equal(moved[n]) for n in moved if ".mlp." in n or ".implicit_" in n)
    with pytest.raises(orchestra.OrchestraError, match="to two optimisers"):
        run("twice", 1, Overlapping)
