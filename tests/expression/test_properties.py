"""What must hold for any matrix."""

import tempfile
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from orchestra.workloads.expression import encoding
from orchestra.workloads.expression.readers import spill

seeds = st.integers(0, 2**32 - 1)


@settings(max_examples=25)
@given(seeds, st.integers(1, 1500), st.integers(1, 5))
def test_a_spill_gives_back_any_range_of_cells(seed, cells, batches):
    random = np.random.default_rng(seed)
    counts = random.poisson(random.uniform(0, 0.5), (cells, 7))
    places = random.permutation(np.argwhere(counts))
    start, last = np.sort(random.integers(cells, size=2))
    with tempfile.TemporaryDirectory() as folder:
        parts = np.array_split(places, batches)
        spill.write_values(Path(folder), ((*part.T, counts[tuple(part.T)]) for part in parts))
        store, expected = spill.Buckets(Path(folder), 7), counts[start : last + 1]
        assert np.array_equal(store.read(start, last + 1).toarray(), expected)
        assert np.array_equal(store.sizes(start, last + 1), np.count_nonzero(expected, axis=1))


@settings(max_examples=25)
@given(seeds, st.integers(1, 200))
def test_medians_are_within_a_step_however_the_cells_are_divided(seed, cells):
    random = np.random.default_rng(seed)
    values = np.exp(random.uniform(np.log(0.01), np.log(1e4), (cells, 4)))
    whole, merged = encoding.empty_histogram(4), encoding.empty_histogram(4)
    encoding.add_to_histogram(whole, sparse.csr_array(values))
    for part in np.array_split(random.permutation(values), 3):
        encoding.add_to_histogram(merged, sparse.csr_array(part))
    assert np.array_equal(whole, merged)
    np.testing.assert_allclose(encoding.medians_of(whole), np.median(values, axis=0), rtol=0.041)


@settings(max_examples=50)
@given(seeds, st.booleans())
def test_aligning_sums_duplicates_and_drops_unknown_genes(seed, over_panel):
    random = np.random.default_rng(seed)
    counts, positions = random.poisson(0.7, (6, 9)).astype(float), random.integers(-1, 7, 9)
    expected = counts @ (positions[:, None] == np.arange(7))
    totals = (expected if over_panel else counts).sum(axis=1, keepdims=True)
    found = encoding.normalise(sparse.csr_array(counts), positions, 7, over_panel=over_panel)
    np.testing.assert_allclose(found.toarray(), 1e4 * expected / np.maximum(totals, 1))
    assert found.nnz == np.count_nonzero(expected)
