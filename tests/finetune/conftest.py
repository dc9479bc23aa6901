import pytest

import orchestra
from tests.finetune.helpers import QUICK
from tests.results.conftest import small_run  # noqa: F401


@pytest.fixture
def tune(small_run, tmp_path):  # noqa: F811
    """A few steps from the small HyenaDNA, or from another small run by its name."""

    def run(path, labels=None, settings=None, model="hyenadna", **options):
        model = small_run(model).path if isinstance(model, str) and "/" not in model else model
        own = QUICK | {"run.storage": tmp_path / "runs"} | (settings or {})
        return orchestra.finetune(model, path, labels, own, **options)

    return run
