import numpy as np
import pytest

from tests.mix.helpers import bases, write_fasta


@pytest.fixture(scope="session")
def genomes(tmp_path_factory):
    """Three, which differ in their share of G and C."""
    folder = tmp_path_factory.mktemp("genomes")
    return {
        name: write_fasta(
            folder / f"{name}.fa", {name: bases(np.random.default_rng(size), size, gc)}
        )
        for name, size, gc in [("a", 30_000, 0.3), ("b", 20_000, 0.5), ("c", 9000, 0.7)]
    }
