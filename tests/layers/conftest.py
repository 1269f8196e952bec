import pytest
import torch

from ..support.layers import LAYERS, made


@pytest.fixture(params=LAYERS)
def case(request):
    """A layer in fp64, and an input for it."""
    return made(request.param), torch.randn(LAYERS[request.param][1], dtype=torch.float64)
