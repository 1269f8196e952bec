"""How many kernels a step launches, and whether they fill an H100 at batch 1."""

import pytest
import torch

from ..support.launches import MULTIPROCESSORS, STAGES, layer_step, sdnet_inference
from ..support.providers import HAS_GPU

pytestmark = pytest.mark.skipif(HAS_GPU, reason="the emulated GPU has no Triton beside a real one")

# Kernels whose size is that of the weights.
SMALL = ("_arrange", "_add_up", "fold_forward", "fold_backward")
# Ours in a step. The deformable layer also has PyTorch's copies and fills.
LAUNCHES = {
    "depthwise": 6,
    "9x9 depthwise": 5,
    "dense": 8,
    "block": 8,
    "block with a shortcut": 11,
    "block with norms": 19,
    "deformable": 6,
}


@pytest.mark.parametrize("name", LAUNCHES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("width", "side"), STAGES)
def test_a_step_at_batch_1_has_few_launches_that_fill_the_gpu(name, dtype, width, side):
    launches = layer_step(name, width, side, dtype)
    assert len(launches) == LAUNCHES[name], launches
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
