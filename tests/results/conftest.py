from functools import cache

import pytest

from tests.results.small_runs import train


@pytest.fixture(scope="session")
def small_run(tmp_path_factory):
    """A run of a few steps, by the name of its model. Each is trained once."""
    return cache(lambda name: train(name, tmp_path_factory.mktemp(name)))
