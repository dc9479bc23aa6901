"""Masks, losses and baselines, and the published recipes."""

import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

import orchestra
from orchestra import Batch, ConfigError
from orchestra.runs.settings import configure
from orchestra.workloads.expression.objective import MaskedBins, MaskedRanks


def batch_of(tokens, training=True, ids=None):
    ids = torch.arange(len(tokens)) if ids is None else ids
    return Batch({"tokens": tokens, "length": (tokens != 0).sum(1)}, ids, training=training)


def random_bins(cells=200, genes=300):
    random = np.random.default_rng(0)
    expressed = random.random((cells, genes + 1)) < np.linspace(0, 1, cells)[:, None]
    return torch.tensor(random.integers(1, 6, expressed.shape) * expressed, dtype=torch.uint8)


def random_ranks(cells=200, genes=300):
    tokens = np.random.default_rng(0).integers(2, genes + 2, (cells, 256))
    return torch.tensor(tokens * (np.arange(256) <= np.arange(cells)[:, None])).to(torch.uint16)


CASES = {
    "bins": lambda: (MaskedBins(0.15, np.ones((300, 6))), random_bins()),
    "ranks": lambda: (MaskedRanks(0.15, np.ones(302)), random_ranks().long()),
}


@pytest.mark.parametrize("percent", [7, 15])
def test_bins_choose_an_exact_share_of_the_expressed_genes(percent):
    tokens = random_bins()
    masked = MaskedBins(percent / 100, np.ones((300, 6))).mask(batch_of(tokens))
    assert torch.equal(masked.chosen.sum(1), -(-(tokens != 0).sum(1) * percent // 100))
    assert tokens[masked.chosen].all()
    assert torch.equal(masked.inputs == 6, masked.hidden)
    assert torch.equal(masked.inputs != tokens, masked.hidden)
    assert masked.hidden.sum() / masked.chosen.sum() == pytest.approx(0.9, abs=0.02)


def test_ranks_are_masked_replaced_or_kept():
    objective, tokens = CASES["ranks"]()
    masked = objective.mask(batch_of(tokens))
    inputs, targets = masked.inputs[masked.chosen], masked.tokens[masked.chosen]
    assert targets.all()
    assert 0 < inputs.min() <= inputs.max() < 302
    assert len(targets) / int((tokens != 0).sum()) == pytest.approx(0.15, abs=0.01)
    assert (inputs == 1).float().mean() == pytest.approx(0.8, abs=0.03)
    assert (inputs == targets).float().mean() == pytest.approx(0.1, abs=0.02)
    assert torch.equal(masked.inputs[~masked.hidden], masked.tokens[~masked.hidden])


@pytest.mark.parametrize("kind", CASES)
def test_a_cells_mask_does_not_depend_on_its_batch(kind):
    objective, tokens = CASES[kind]()
    together = objective.mask(batch_of(tokens)).inputs[90]
    alone = objective.mask(batch_of(tokens[90:91], ids=torch.tensor([90]))).inputs[0]
    assert torch.equal(together[: len(alone)], alone)


class Copier:
    """Predicts the token that it is shown, and so is right only where the target is visible."""

    def __init__(self, classes):
        self.classes = classes

    def encode(self, tokens, at=None):
        return tokens if at is None else tokens.gather(1, at)

    def predict(self, tokens):
        return 5.0 * torch.nn.functional.one_hot(tokens, self.classes)

    def __call__(self, tokens, at=None):
        return self.predict(self.encode(tokens, at))


@pytest.mark.parametrize(("kind", "classes"), [("bins", 7), ("ranks", 302)])
def test_evaluation_scores_only_what_is_hidden(kind, classes):
    objective, tokens = CASES[kind]()
    masked, model = objective.mask(batch_of(tokens)), Copier(classes)
    for training, scored in ((True, masked.chosen), (False, masked.hidden)):
        metrics = objective.step(model, batch_of(tokens, training))
        expected = cross_entropy(model(masked.inputs)[scored], masked.tokens[scored])
        assert metrics["loss"].compute() == pytest.approx(float(expected), rel=1e-5)
        assert metrics["accuracy"].arrays["count"] == masked.hidden.sum()
    assert objective.baseline(batch_of(tokens, False)).arrays["count"] == masked.hidden.sum()
    if kind == "ranks":
        assert metrics["accuracy"].compute() < 0.005
        assert "confusion" not in metrics
    else:  # With no level preferred, the first is predicted.
        counts = metrics["confusion"].arrays["counts"]
        assert torch.equal(counts[:, 0], masked.tokens[masked.hidden].bincount()[1:])
        assert metrics["accuracy"].compute() == pytest.approx(float(counts[0, 0] / counts.sum()))


def test_the_baselines_are_the_training_frequencies():
    counts = np.zeros((2, 6))
    counts[0, 1:3], counts[1, 5] = (3e6, 1e6), 1e6
    bins, tokens = MaskedBins(1, counts), torch.tensor([[2, 0, 0]] * 50 + [[0, 5, 0]] * 50)
    hidden = bins.mask(batch_of(tokens)).hidden.sum(0).numpy()
    expected = hidden[0] * math.log(4) / hidden.sum()
    assert bins.baseline(batch_of(tokens)).compute() == pytest.approx(expected, rel=1e-4)
    accuracy = bins.step(Copier(7), batch_of(tokens, False))["baseline_accuracy"]
    assert accuracy.compute() == pytest.approx(hidden[1] / hidden.sum())
    ranks = MaskedRanks(1, np.array([9e9, 0, 3e6, 1e6]))  # Padding is no gene.
    loss = ranks.baseline(batch_of(torch.full((50, 1), 3))).compute()
    assert loss == pytest.approx(math.log(4), rel=1e-4)


def test_a_cell_with_no_target_adds_nothing():
    objective, _ = CASES["bins"]()
    metrics = objective.step(Copier(7), batch_of(torch.zeros(1, 301, dtype=torch.uint8), False))
    assert not any(array.any() for state in metrics.values() for array in state.arrays.values())


def described(genes, length, **metadata):
    names = [f"G{number}" for number in range(genes)]
    return orchestra.Dataset(
        {"tokens": (length,)}, rows={"train": 11_600}, metadata={"genes": names, **metadata}
    )


@pytest.mark.parametrize(
    ("recipe", "genes", "length", "trained", "frozen"),
    [("scbert", 16_906, 16_907, 5_007_207, 3_381_200), ("geneformer", 25_424, 2048, 10_288_722, 0)],
)
def test_published_parameter_counts(recipe, genes, length, trained, frozen):
    parameters = list(configure(recipe).model(described(genes, length)).parameters())
    assert sum(p.numel() for p in parameters if p.requires_grad) == trained
    assert sum(p.numel() for p in parameters if not p.requires_grad) == frozen


def test_gene_vectors_become_the_frozen_table():
    vectors = np.random.default_rng(0).normal(size=(9, 12)).astype("float32")
    dataset = described(9, 10, gene_vectors=vectors)
    assert (configure("scbert", {"model.width": 12}).model(dataset).genes.numpy() == vectors).all()
    with pytest.raises(ConfigError, match=r"Set model\.width=12"):
        configure("scbert").model(dataset)


def test_scberts_rate_moves_in_cycles_of_epochs():
    workload = configure("scbert")
    workload.dataset = described(1, 2)  # Two steps an epoch.
    rates = [1e-4 * workload.schedule(step) for step in range(1, 201)]
    assert rates[::2] == rates[1::2]
    by_epoch = np.array(rates[::2])
    np.testing.assert_allclose(by_epoch[[0, 15, 40, 85]], 1e-6)
    np.testing.assert_allclose(by_epoch[[5, 20, 45, 90]], 1e-4 * 0.9 ** np.arange(4))
    assert by_epoch[10] == pytest.approx((1e-4 + 1e-6) / 2)
    assert configure("geneformer").schedule(1) is None
    unset = configure("scbert", {"optim.min_lr": None})
    unset.dataset = workload.dataset
    assert unset.schedule(1) == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("recipe", "steps", "warns"), [("scbert", 10, 1), ("scbert", 11, 0), ("geneformer", 10, 0)]
)
def test_a_run_that_ends_before_scberts_rate_has_risen_is_told(caplog, recipe, steps, warns):
    workload = configure(recipe, {"train.steps": steps, "train.batch_size": 5760})
    workload.dataset = described(1, 2)  # Two steps an epoch.
    for step in (5, steps):
        workload.after_evaluation(step, {})
    assert caplog.text.count("objective.warm_restarts=false") == warns


@pytest.mark.parametrize(
    ("recipe", "settings", "message"),
    [
        ("scbert", {"data.length": 100}, "data.length=null"),
        ("geneformer", {"data.gene_vectors": "v.npy"}, "serves the Performer"),
        ("geneformer", {"model.heads": 3}, "a multiple of the second"),
    ],
)
def test_settings_that_do_not_fit_together(recipe, settings, message):
    with pytest.raises(ConfigError, match=message):
        configure(recipe, settings).check_input()


def test_importing_the_workload_is_light():
    heavy = "{'torch', 'scipy', 'h5py', 'pandas', 'pyarrow'} & set(sys.modules)"
    code = f"import sys, orchestra.workloads.expression; sys.exit(str({heavy}) if {heavy} else 0)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_scbert_recomputes_to_stay_under_four_gigabytes():
    assert configure("scbert").config.model.activation_checkpointing
