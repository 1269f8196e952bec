import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from pdconv.ops import routing

from .support.providers import provider, small_gpu  # noqa: F401

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_remembered_routes():
    """Tests change what routes depend on."""
    routing._routes.clear()


@pytest.fixture(autouse=True, scope="session")
def own_verdicts(tmp_path_factory):
    os.environ["PDCONV_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def data():
    """The folder of checkpoints, photos and expected outputs, which are not ours to ship."""
    folder = os.environ.get("PDCONV_TEST_DATA")
    if not folder:
        pytest.skip("PDCONV_TEST_DATA does not name the folder of test data")
    return Path(folder).resolve()


@pytest.fixture(params=[False, True], ids=["fastest", "deterministic"])
def either_mode(request):
    torch.use_deterministic_algorithms(request.param)
    yield
    torch.use_deterministic_algorithms(False)
