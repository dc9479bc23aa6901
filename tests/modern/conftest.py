from tests.finetune.conftest import tune  # noqa: F401
from tests.results.conftest import small_run  # noqa: F401
