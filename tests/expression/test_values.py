"""Normalising once, as scanpy does, and encoding as the two papers do."""

import anndata
import numpy as np
import pytest
from scipy import sparse

from orchestra import InputError
from orchestra.workloads.expression import encoding
from tests.expression import matrices as save
from tests.support import shared_file

COUNTS = save.random_counts(cells=80, genes=120)
GENES = sorted(COUNTS.columns)


def per(total, frame=COUNTS):
    return frame.div(frame.sum(axis=1), axis=0) * total


def test_normalisation_and_bins_match_scanpy(prepare):
    import scanpy

    path = shared_file("data/expression/pbmc3k_counts.h5ad")
    panel = path.with_name("scbert_gene_order.txt")
    found = prepare(path, encoding="bins", genes=panel, min_genes=200)
    data = anndata.read_h5ad(path)
    counts = sparse.csr_array(data.X.astype("float64"))
    in_panel = data.var_names.isin(found.genes)
    data = data[:, in_panel].copy()
    data.X = data.X.astype("float64")
    kept, _ = scanpy.pp.filter_cells(data, min_genes=200, inplace=False)
    scanpy.pp.normalize_total(data, target_sum=1e4)

    positions = np.where(in_panel, in_panel.cumsum() - 1, -1)
    ours = encoding.normalise(counts, positions, data.n_vars, over_panel=True)
    assert abs(ours - sparse.csr_array(data.X)).max() < 1e-9

    scanpy.pp.log1p(data, base=2)
    # A value exactly on an edge may come out a hair below it.
    data.X.data = np.minimum(np.floor(data.X.data + 1e-12), 5)
    places = {gene: place for place, gene in enumerate(found.genes)}
    expected = np.zeros((kept.sum(), 16907), np.uint8)
    expected[:, [places[gene] for gene in data.var_names]] = data.X[kept].astype("u1").toarray()
    assert found["name"] == list(data.obs_names[kept])
    assert (found.tokens == expected).all()


def test_bin_edges():
    values = sparse.csr_array([[0.99, 1, 2.99, 3, 7, 14.99, 15, 31, 9000]])
    assert encoding.to_bins(values).tolist() == [[0, 1, 1, 2, 3, 3, 4, 5, 5, 0]]


def test_ranks_follow_the_definition(prepare, tmp_path):
    panel = [*GENES[:100], "never-seen"]
    genes = save.gene_list(tmp_path / "genes.txt", panel)
    found = prepare(save.h5ad(tmp_path / "m.h5ad", COUNTS), genes=genes, length=60)
    x = per(1e4)[GENES[:100]].to_numpy()  # The total is over all genes, kept or not.
    medians = found.dataset.metadata["medians"]
    training = x[np.array(found["split"]) == "train"]
    for column, median in zip(training.T, medians, strict=False):
        if column.any():
            assert median == pytest.approx(np.median(column[column > 0]), rel=0.041)
    assert np.isfinite(medians).all()
    for cell, tokens, length in zip(x, found["tokens"], found["length"], strict=True):
        ratios = (cell / medians[:100]).astype("float32")
        order = sorted(np.flatnonzero(cell), key=lambda gene: (-ratios[gene], gene))[:60]
        assert tokens == [gene + 2 for gene in order] + [0] * (60 - len(order))
        assert length == len(order)
    assert min(found["length"]) < max(found["length"]) == 60
    beyond = found.dataset.skipped["detected genes ranked beyond data.length"]
    assert beyond + sum(found["length"]) == np.count_nonzero(x)


def test_ties_go_by_token_and_large_vocabularies_fit():
    cells = sparse.csr_array(([2.0, 2.0, 5.0], [69_999, 3, 7], [0, 3]), shape=(1, 70_000))
    tokens, _ = encoding.to_ranks(cells, np.ones(70_000), 4)
    assert tokens.tolist() == [[9, 5, 70_001, 0]]


FORMS = {
    "per 10,000": per(1e4),
    "per million": per(1e6),
    "log": np.log1p(per(1e4)),
    "log2 per million": np.log2(1 + per(1e6)),
    "log10": np.log10(1 + per(1e4)),
    "logged counts": np.log1p(COUNTS),
}


@pytest.mark.parametrize("kind", ["ranks", "bins"])
@pytest.mark.parametrize("form", FORMS)
def test_nothing_is_normalised_twice(prepare, tmp_path, form, kind):
    expected = prepare(save.h5ad(tmp_path / "counts.h5ad", COUNTS), encoding=kind)
    found = prepare(save.h5ad(tmp_path / "m.h5ad", FORMS[form].astype("float32")), encoding=kind)
    assert found["tokens"] == expected["tokens"]


def test_a_value_on_an_edge_survives_a_logarithm_in_float32(prepare, tmp_path):
    counts = COUNTS.assign(rest=10_000 - COUNTS.sum(axis=1))
    expected = prepare(save.h5ad(tmp_path / "counts.h5ad", counts), encoding="bins")
    logged = save.h5ad(tmp_path / "m.h5ad", np.log1p(counts).astype("float32"))
    assert prepare(logged, encoding="bins")["tokens"] == expected["tokens"]


def test_logged_values_keep_their_scale_when_genes_were_dropped(prepare, tmp_path):
    kept = per(1e3)[GENES[:90]]
    found = prepare(save.h5ad(tmp_path / "m.h5ad", np.log1p(kept)), encoding="bins")
    assert (found.tokens[:, :-1] == np.minimum(np.floor(np.log2(1 + kept) + 1e-9), 5)).all(
        axis=None
    )


def test_unclear_values_need_a_setting(prepare, tmp_path):
    smeared = COUNTS * np.random.default_rng(0).uniform(0.7, 1.3, COUNTS.shape)
    path = save.h5ad(tmp_path / "m.h5ad", smeared)
    with pytest.raises(InputError, match=r"Cannot tell what .*m\.h5ad \(X\) holds.*data\.values"):
        prepare(path)
    logged = save.h5ad(tmp_path / "logged.h5ad", np.log2(1 + smeared))
    assert prepare(path, values="counts")["tokens"] == prepare(logged, values="log2")["tokens"]
    with pytest.raises(InputError, match="too much for a logarithm"):
        prepare(path, values="log10")


def test_a_setting_cannot_normalise_twice(prepare, tmp_path, caplog):
    path = save.h5ad(tmp_path / "m.h5ad", FORMS["log"])
    assert prepare(path, values="counts")["tokens"] == prepare(path)["tokens"]
    assert "data.values=counts was not applied" in caplog.text


def test_scaled_values_are_refused_with_the_layers_that_serve(prepare, tmp_path):
    scaled = COUNTS - COUNTS.mean()
    layers = {"umi": sparse.csc_matrix(COUNTS), "z": scaled.to_numpy(), "ln": FORMS["log"].values}
    with pytest.raises(InputError, match="scaled") as error:
        prepare(save.h5ad(tmp_path / "m.h5ad", scaled, np.array, layers=layers), values="counts")
    assert "data.layer=umi would serve: it holds counts" in str(error.value)
    assert "data.layer=ln would serve: it holds log-normalised" in str(error.value)
    assert "layer=z" not in str(error.value)


@pytest.mark.parametrize(
    ("value", "message"), [(np.nan, "Correct the value"), (-1, "scaled"), (0.5, "whole counts")]
)
def test_one_bad_cell_outside_the_sample_is_named(prepare, tmp_path, value, message):
    counts = save.random_counts(cells=2000).astype(float)
    counts.iloc[30, 5] = value
    with pytest.raises(InputError, match=f"'{counts.index[30]}' .number 31.*'HLA-A'.*{message}"):
        prepare(save.h5ad(tmp_path / "m.h5ad", counts))


def test_a_few_cells_among_empty_droplets_are_judged_and_kept(prepare, tmp_path):
    droplets = save.random_counts(cells=2000, genes=120, seed=1) * 0.0
    droplets.columns = COUNTS.columns
    droplets.iloc[10:50] = FORMS["log"].to_numpy()[:40]
    found = prepare(save.h5ad(tmp_path / "m.h5ad", droplets), encoding="bins")
    expected = prepare(save.h5ad(tmp_path / "cells.h5ad", COUNTS[:40]), encoding="bins")
    assert found["tokens"] == expected["tokens"]
    assert found["start"] == list(range(10, 50))
    assert found.dataset.skipped["cells with under 1 genes (data.min_genes)"] == 1960


def test_logged_cpm_is_rescaled_when_genes_were_dropped(prepare, tmp_path):
    expected = prepare(save.h5ad(tmp_path / "c.h5ad", COUNTS[GENES[:90]]), encoding="bins")
    logged = save.h5ad(tmp_path / "m.h5ad", np.log1p(per(1e6)[GENES[:90]]))
    assert prepare(logged, encoding="bins")["tokens"] == expected["tokens"]
