import pytest
import torch

import orchestra
from benchmarks.stock import stock_twin
from orchestra.workloads.genome.attention import causal_attention
from orchestra.workloads.genome.tokens import PAD, A, N
from tests.ddp import train_on_processes
from tests.modern.helpers import built, gradients
from tests.results.small_runs import HERE, bases, fasta

RECIPES = ["genome-llama", "genome-encoder"]
SMALL = {"model.width": 32, "model.layers": 2, "model.heads": 2}


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    "more", [{}, {"model.activation_checkpointing": True, "model.rope_theta": 50}]
)
def test_outputs_and_gradients_are_the_stock_classes(recipe, more):
    workload, model = built(recipe, SMALL | more)
    twin, tokens = stock_twin(workload, model), torch.randint(A, N + 1, (3, 600))
    tokens[1, 200:] = PAD
    real, weights = tokens != PAD, torch.randn(3, 600, 16)
    found = model(tokens), twin(tokens, attention_mask=real).logits
    for logits in found:
        (logits * weights)[real].mean().backward()
    torch.testing.assert_close(found[0][real], found[1][real], atol=2e-5, rtol=0)
    torch.testing.assert_close(gradients(model), gradients(twin), atol=1e-7, rtol=2e-5)


@pytest.mark.parametrize(("length", "compiled"), [(512, False), (1023, False), (515, True)])
def test_attention_by_blocks_of_keys_has_torchs_gradients(length, compiled):
    torch.manual_seed(0)
    *inputs, upstream = torch.randn(4, 2, length, 3, 8).transpose(2, 3).unbind()
    inputs = [one.requires_grad_() for one in inputs]
    attend = torch.compile(causal_attention, fullgraph=True) if compiled else causal_attention
    stock = torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)
    ours, theirs = (
        [y, *torch.autograd.grad(y, inputs, upstream)] for y in (attend(*inputs), stock)
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("width", "layers", "count"),
    [(128, 4, 808_064), (768, 12, 84_978_432), (2048, 20, 1_008_093_184)],
)
def test_the_sizes_are_as_published(width, layers, count):
    with torch.device("meta"):
        _, model = built("genome-llama", {"model.width": width, "model.layers": layers})
    assert sum(one.numel() for one in model.parameters()) == count


def test_a_width_that_the_heads_cannot_share_is_refused():
    with pytest.raises(orchestra.ConfigError, match=r"model\.width=30 .* twice the heads"):
        built("genome-llama", {"model.width": 30, "model.heads": 2})


def test_the_encoder_tells_n_from_padding(small_run):
    workload, model = (
        load(small_run("encoder").path) for load in (orchestra.load_workload, orchestra.load)
    )
    tokens = torch.tensor([[A, N, A, PAD]])
    torch.testing.assert_close(
        workload.embed(model, {"tokens": tokens}), model.hidden_states(tokens[:, :3]).mean(1)
    )


@pytest.mark.parametrize("recipe", RECIPES)
def test_three_workers_have_the_losses_of_one_and_muon_resumes_exactly(recipe, tmp_path):
    path = fasta(tmp_path / "a.fa", [("a", bases(4000))])
    settings = SMALL | {"data.path": path, "data.length": 32, "train.batch_size": 7}
    settings |= {"train.steps": 4, "checkpoint.every": 2}
    one, three = (train_on_processes(recipe, settings, count, tmp_path) for count in (1, 3))
    losses = [[record["loss"] for record in trial.records] for trial in (one, three)]
    assert losses[1] == pytest.approx(losses[0], abs=1e-5)
    resumed = train_on_processes(recipe, settings, 3, tmp_path, three.checkpoint.at(three.run, 2))
    torch.testing.assert_close(resumed.weights, three.weights, atol=0, rtol=0)


def test_a_later_stage_has_longer_rows(small_run, tmp_path):
    first = small_run("llama")
    settings = {"data.path": first.input, "data.length": 64, "model.rope_theta": 50_000}
    settings |= {"run.init_from": first.path, "run.storage": tmp_path, "data.valid_fraction": 0}
    settings |= {"train.steps": 1, "train.batch_size": 2, "optim.lr": 1e-9}
    later = orchestra.pretrain("genome-llama", HERE | settings)
    torch.testing.assert_close(*(orchestra.load(run.path).state_dict() for run in (first, later)))
    config = orchestra.load_workload(later).export_config()
    assert (config["max_position_embeddings"], config["rope_theta"]) == (64, 50_000)
