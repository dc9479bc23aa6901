import math
from collections import Counter

import numpy as np
import pytest
import torch

from orchestra import Batch
from orchestra.workloads.genome import markov, rows
from tests.genome.helpers import IDS, MASK, PAD, UNK, dna, encode, read, workload, write


def batch(sequences, length=100, training=False, first_id=0):
    tokens = np.full((len(sequences), length), PAD, np.uint8)
    lower = np.zeros(tokens.shape, bool)
    for row, letters in enumerate(sequences):
        tokens[row, : len(letters)] = encode(letters)
        lower[row, : len(letters)] = [letter.islower() for letter in letters]
    columns = {"tokens": tokens, "soft_mask": np.packbits(lower, 1, bitorder="little")}
    tensors = {name: torch.from_numpy(column) for name, column in columns.items()}
    return Batch(tensors, first_id + torch.arange(len(sequences)), training=training)


def count(state):
    return float(state.arrays["count"])


class Spy:
    """A model that notes its input, and believes in what it sees."""

    def __call__(self, tokens, real=None):
        self.tokens, self.real = tokens, real
        return 3.0 * torch.nn.functional.one_hot(tokens, 16)


def test_only_bases_are_targets_and_repeats_weigh_less():
    genome = workload({"repeat_weight": 0.25})
    loss = genome.step(spy := Spy(), batch(["AACNNRgg"]))["loss"]
    assert spy.tokens[0, :9].tolist() == [7, 7, 8, 11, 11, UNK, 9, 9, PAD]
    miss = math.log(15 + math.exp(3))
    assert count(loss) == 2.5
    assert loss.compute() == pytest.approx((1.25 * miss + 1.25 * (miss - 3)) / 2.5)


@pytest.mark.parametrize("architecture", ["hyenadna", "caduceus-ps"])
def test_a_batch_with_no_target_is_harmless(architecture):
    genome = workload(architecture=architecture, width=8)
    model = genome.model(genome.dataset)
    loss = genome.step(model, batch(["N" * 100, "RN"], training=True))["loss"]
    loss.arrays["total"].backward()
    assert count(loss) == loss.arrays["total"] == 0
    assert not any(one.grad.any() for one in model.parameters() if one.requires_grad)


def test_augmentation_turns_half_the_rows_with_their_soft_mask():
    genome = workload({"reverse_complement": True, "repeat_weight": 0})
    loss = genome.step(spy := Spy(), batch(["aaCNGT"] * 400, 9, training=True))["loss"]
    seen = Counter(map(tuple, spy.tokens.tolist()))
    given, turned = (seen[*encode(letters), PAD, PAD] for letters in ("AACNGT", "ACNGTT"))
    assert given + turned == 400
    assert 160 < turned < 240
    assert count(loss) == 3 * given + 2 * turned
    genome.step(spy, batch(["aaCNGT"] * 400, 9))
    assert (spy.tokens == spy.tokens[0]).all()


def test_masking_follows_the_published_shares():
    genome = workload(architecture="caduceus-ph")
    sequences = ["A" * 900 + "N" * 50] * 300
    loss = genome.step(spy := Spy(), batch(sequences, 1000, training=True))["loss"]
    bases = spy.tokens[:, :900]
    shares = bases.flatten().bincount(minlength=16) / bases.numel()
    assert count(loss) / bases.numel() == pytest.approx(0.15, abs=0.002)
    assert shares[MASK] == pytest.approx(0.12 + 0.015 / 12, abs=0.002)
    assert shares[[0, 4, 8, 11]].tolist() == pytest.approx([0.015 / 12] * 4, abs=3e-4)
    assert not shares[12:].any()
    assert spy.tokens[:, 900:950].flatten().mode().values == PAD
    assert spy.real[:, :950].all()
    assert not spy.real[:, 950:].any()
    assert (spy.tokens[:, 950:] == PAD).all()
    whole = spy.tokens
    genome.step(spy, batch(sequences[:7], 1000, training=True, first_id=20))
    assert torch.equal(spy.tokens, whole[20:27])


def test_copying_visible_bases_earns_nothing_in_evaluation():
    metrics = workload(architecture="caduceus-ps").step(Spy(), batch([dna(100)] * 50))
    assert metrics["loss"].compute() == pytest.approx(math.log(15 + math.exp(3)))
    assert metrics["selected_loss"].compute() < metrics["loss"].compute() - 0.2


@pytest.mark.parametrize("architecture", ["hyenadna", "caduceus-ps"])
def test_baselines_have_the_models_targets(architecture):
    totals = {"markov_counts": markov.no_counts()}
    genome = workload({"repeat_weight": 0.37}, totals, architecture=architecture)
    sequences = [dna(30 + seed, seed, "ACGTacgtN") for seed in range(40)]
    loss = genome.step(Spy(), batch(sequences))["loss"]
    baselines = genome.baseline(batch(sequences))
    assert list(baselines) == ["markov_0", "markov_2", "markov_5"]
    for baseline in baselines.values():
        assert count(baseline) == pytest.approx(count(loss))
        assert baseline.compute() == pytest.approx(math.log(4))


def test_markov_chains_match_counting_by_hand(tmp_path):
    trained, held = dna(3000, 1, "AAAACCGTTN"), dna(100, 2, "AACCGGTTN")
    path = write(tmp_path / "g.fa", {"trained": trained, "held": held})
    counts = read(path, valid_contigs="held").totals["markov_counts"]
    words = Counter(
        trained[at : at + size]
        for size in range(1, 7)
        for at in range(3000)
        if at % 100 + size <= 100
    )
    for order, losses in markov.losses(counts, encode(held)[None]).items():
        for at, base in enumerate(held):
            if base != "N":
                context = held[max(0, at - order) : at].split("N")[-1]
                share = (words[context + base] + 1) / sum(words[context + b] + 1 for b in "ACGT")
                assert losses[0, at] == pytest.approx(-math.log(share), abs=1e-6)


def test_a_large_genome_is_sampled_evenly_for_the_chains(tmp_path, monkeypatch):
    monkeypatch.setattr(markov, "SAMPLE_BASES", 1000)
    monkeypatch.setattr(rows, "READ_BASES", 300)
    path = write(tmp_path / "g.fa", {"a": "A" * 8000, "t": "T" * 2000})
    seen, count = [], markov.count
    monkeypatch.setattr(markov, "count", lambda tokens: seen.append(tokens.size) or count(tokens))
    counts = read(path, valid_fraction=0).totals["markov_counts"].reshape(-1, 5).sum(0)
    assert counts[[0, IDS["T"] - IDS["A"]]].tolist() == [8000, 2000]
    assert sum(seen) == 1000


@pytest.mark.parametrize(
    ("architecture", "exempt", "decayed"),
    [
        ("hyenadna", "layers.0.mixer.filter_fn.implicit_filter.1.freq", "ln_f.bias"),
        ("caduceus-ps", "layers.1.mixer.mamba_rev.A_log", "norm_f.weight"),
    ],
)
def test_weight_decay_is_as_published(architecture, exempt, decayed):
    genome = workload(architecture=architecture, width=8)
    model = genome.model(genome.dataset)
    groups = genome.parameter_groups(model)
    decay = {one: group.get("weight_decay") for group in groups for one in group["params"]}
    assert decay[model.get_parameter(exempt)] == 0
    assert decay[model.get_parameter(decayed)] is None
    assert set(decay) == {one for one in model.parameters() if one.requires_grad}
