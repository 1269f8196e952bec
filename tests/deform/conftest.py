import pytest
import torch


@pytest.fixture(params=[False, True], ids=["fastest", "deterministic"])
def either_mode(request):
    torch.use_deterministic_algorithms(request.param)
    yield
    torch.use_deterministic_algorithms(False)
