"""How many kernels a step launches, and whether they fill an H100 at batch 1."""

import pytest
import torch

import pdconv

from .launches import MULTIPROCESSORS, recorded, sdnet_inference
from .providers import HAS_GPU

pytestmark = pytest.mark.skipif(HAS_GPU, reason="the emulated GPU has no Triton beside a real one")

# Kernels whose size is that of the weights.
SMALL = ("_arrange", "_add_up")
# By name, a layer for a width, and the launches of its step in channels-last.
LAYERS = {
    "depthwise": (lambda width: pdconv.DiffConv2d(width, width, padding=1, groups=width), 3),
    "dense": (lambda width: pdconv.CPDC2d(width, 24, padding=1), 6),
    "block": (lambda width: pdconv.DiffBlock2d(width, width), 5),
    "block with a shortcut": (lambda width: pdconv.DiffBlock2d(width, width, shortcut=True), 8),
    "block with norms": (lambda width: pdconv.DiffBlock2d(width, width, norm=True), 12),
}


def launches_of_step(layer, shape, dtype=torch.float32):
    x = torch.empty(shape, dtype=dtype, memory_format=torch.channels_last, requires_grad=True)
    with recorded() as launches:
        y = layer.to(dtype)(x)
        y.backward(torch.empty_like(y))
    return launches


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("width", "side"), [(60, 160), (120, 80), (240, 40)])
def test_a_step_at_batch_1_has_few_launches_that_fill_the_gpu(name, dtype, width, side):
    make, count = LAYERS[name]
    launches = launches_of_step(make(width), (1, width, side, side), dtype)
    assert len(launches) == count, launches
    for previous, launch in zip([None, *launches], launches, strict=False):
        # An entry point's second launch adds up the first one's sums.
        if launch.name not in (*SMALL, previous and previous.name):
            assert launch.blocks >= 0.7 * MULTIPROCESSORS, launch


def test_sdnet_at_batch_1_has_few_launches_that_fill_the_gpu():
    launches = sdnet_inference()
    assert len(launches) <= 52
    for launch in launches:
        # A product takes at least 16 pixels, and the decoder's last stage has 400.
        least = 25 if launch.name == "_convolve" and launch.shape[2] == 20 else 92
        assert launch.name in SMALL or launch.blocks >= least, launch
