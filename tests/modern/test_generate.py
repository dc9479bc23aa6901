"""`orchestra genome generate`, beside a plain loop over `orchestra.load`."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch

import orchestra
from orchestra import ConfigError, InputError
from orchestra.cli import main
from orchestra.workloads.genome import Genome, generate
from orchestra.workloads.genome.layers import Cache
from tests.genome.helpers import dna, encode, parse

CAUSAL = ["hyenadna", "llama"]


@pytest.fixture(scope="module")
def opinionated(small_run, tmp_path_factory):
    """Releases with large weights, whose next base depends on all of the context."""
    found = {}
    for name in CAUSAL:
        folder = found[name] = tmp_path_factory.mktemp(name) / "release"
        orchestra.export(small_run(name).path, folder)
        (folder / "orchestra-export.json").unlink()
        weights = safetensors.torch.load_file(folder / "model.safetensors")
        random = torch.Generator().manual_seed(1)
        for key, weight in sorted(weights.items()):
            if weight.ndim > 1 and not key.endswith((".z", ".t", ".deltas", ".freq")):
                weights[key] = torch.randn(weight.shape, generator=random) * 0.7
        safetensors.torch.save_file(weights, folder / "model.safetensors")
    return found


def sampled(model, folder, **options):
    return list(parse(generate(model, folder / "samples.fa", **options).path).values())


@torch.no_grad()
def next_logits(model, bases):
    return model(torch.tensor(encode(bases))[None].long())[0, -1, 7:11]


def greedy(model, bases, length, window):
    start = max(0, len(bases) - window + 1)
    for _ in range(length):
        if len(bases) - start == window:
            start = len(bases) - window // 2
        bases += "ACGT"[next_logits(model, bases[start:]).argmax()]
    return bases


@pytest.mark.parametrize("name", CAUSAL)
def test_greedy_samples_are_those_of_a_plain_loop(opinionated, tmp_path, name):
    model, new = orchestra.load(path := opinionated[name]), set()
    for prompt, length, window in [
        ("G", 30, None),
        ("ACnnRtg", 90, None),
        (dna(31), 20, None),
        (dna(50, 1), 20, None),
        ("TT", 40, 9),
        ("C", 70, 60),
        ("CA", 5, 2),
    ]:
        (found,) = sampled(
            path, tmp_path, prompt=prompt, length=length, temperature=0, window=window
        )
        assert found == greedy(model, prompt, length, window or 32)
        new.add(found[len(prompt) :][:20])
    assert len(new) > 3
    assert len(set("".join(new))) > 2
    assert sampled(path, tmp_path, prompt="G", length=30, top_k=1) == [greedy(model, "G", 30, 32)]


@pytest.mark.parametrize("name", CAUSAL)
@torch.no_grad()
def test_the_cache_changes_no_logit(opinionated, name):
    model, cache = orchestra.load(opinionated[name]), Cache(31)
    tokens = torch.tensor(encode(dna(62))).view(2, 31)
    cached = [model.next_logits(part, cache) for part in tokens.split([5] + [1] * 26, 1)]
    torch.testing.assert_close(torch.stack(cached, 1), model(tokens)[:, 4:], atol=1e-3, rtol=0)


@pytest.mark.parametrize(("temperature", "top_k"), [(1, None), (3, None), (2, 2)])
def test_bases_are_drawn_by_the_model_s_probabilities(opinionated, tmp_path, temperature, top_k):
    logits = next_logits(orchestra.load(path := opinionated["llama"]), "GATTACA")
    logits[logits.argsort(descending=True)[top_k or 4 :]] = -torch.inf
    options = {"temperature": temperature, "top_k": top_k, "count": 4000}
    drawn = [one[-1] for one in sampled(path, tmp_path, prompt="GATTACA", length=1, **options)]
    shares, expected = [drawn.count(b) / 4000 for b in "ACGT"], (logits / temperature).softmax(0)
    np.testing.assert_allclose(shares, expected, atol=0.025)
    assert len(set(drawn)) <= (top_k or 4)


@pytest.mark.parametrize("name", CAUSAL)
def test_a_sample_depends_only_on_the_seed_and_its_number(small_run, tmp_path, name):
    run = small_run(name).path
    five = sampled(run, tmp_path, length=70, count=5, seed=3)
    assert len(set(five)) == 5
    assert {*map(len, five)} == {70}
    assert set("".join(five)) == set("ACGT")
    assert sampled(run, tmp_path, length=70, count=3, seed=3, batch_size=2) == five[:3]
    assert sampled(run, tmp_path, length=20, seed=3) == [five[0][:20]]
    assert not set(five) & set(sampled(run, tmp_path, length=70, count=5, seed=4))


def test_a_subclass_s_own_model_is_called_as_it_is(opinionated, tmp_path):
    class Complemented(Genome):
        def model(self, dataset):
            model = super().model(dataset)

            class Turned(type(model)):
                def forward(self, tokens):
                    return -super().forward(tokens)

            model.__class__ = Turned
            return model

    path, own = opinionated["llama"], {"workload": Complemented}
    found = sampled(path, tmp_path, prompt="GAT", length=40, temperature=0, **own)
    assert found == [greedy(orchestra.load(path, **own), "GAT", 40, 32)]
    assert found != sampled(path, tmp_path, prompt="GAT", length=40, temperature=0)


def test_the_command_writes_a_fasta_file(small_run, tmp_path, capsys):
    run, out = small_run("hyenadna").path, tmp_path / "out.fa.gz"
    flags = ["--prompt", "GAT TACA", "--length", "100", "--count", "2", "--seed", "7", "--json"]
    assert main(["genome", "generate", run, *flags, str(out), "data.length=16"]) == 0
    told = json.loads(capsys.readouterr().out)
    assert told == {"path": str(out), "sequences": 2, "length": 107, "window": 16, "seed": 7}
    same = sampled(run, tmp_path, prompt="GATTACA", length=100, count=2, seed=7, window=16)
    assert parse(out) == {"sample_1": same[0], "sample_2": same[1]}
    assert main(["genome", "generate", run, *flags, str(out), "optim.lr=1"]) == 2


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("encoder", {}, r"masked model \(encoder\)"),
        ("caduceus-ps", {}, "masked model"),
        ("apc", {}, "holds no genome model"),
        ("llama", {"prompt": "ACGTé"}, "'é' at position 5"),
        ("llama", {"length": 0}, "length of 0"),
        ("llama", {"temperature": float("nan")}, "temperature of nan"),
        ("llama", {"top_k": 0}, "top k of 0"),
        ("llama", {"seed": -1}, "seed of -1"),
        ("llama", {"out": "samples.csv"}, "no name for a FASTA"),
    ],
)
def test_what_cannot_be_sampled_is_refused(small_run, tmp_path, name, options, message):
    options = {"length": 5, **options, "out": tmp_path / options.get("out", "samples.fa")}
    with pytest.raises((ConfigError, InputError), match=message):
        generate(small_run(name).path, **options)
    assert not list(tmp_path.iterdir())


def test_only_earlier_samples_are_replaced(small_run, tmp_path):
    run, out = small_run("llama"), tmp_path / "out.fa"
    for _ in range(2):
        generate(run.path, out, length=5, prompt="AUG")
    assert out.read_text().splitlines()[1].startswith("ATG")
    out.write_text(">chr1\nACGT\n")
    with pytest.raises(InputError, match="only earlier samples are replaced"):
        generate(run.path, out, length=5)
    assert out.read_text() == ">chr1\nACGT\n"
