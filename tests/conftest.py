import os
from pathlib import Path

import pytest

# The user's own cache is left alone, and a second run of the tests still starts warm.
os.environ["LOWGEMM_CACHE_DIR"] = str(Path(__file__).parents[1] / ".kernel_cache")

pytest.register_assert_rewrite("support")


@pytest.fixture(autouse=True)
def default_threads():
    import lowgemm as lg

    yield
    lg.set_num_threads(0)
