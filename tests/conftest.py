import os
import warnings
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


@pytest.fixture
def inference():
    """Seeded, with no gradients, and deaf to what torch and transformers say of themselves."""
    import originals

    torch = originals.module("torch")
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    with torch.no_grad(), warnings.catch_warnings():
        for category in (DeprecationWarning, FutureWarning, UserWarning):
            warnings.simplefilter("ignore", category)
        yield
    torch.set_num_threads(threads)
