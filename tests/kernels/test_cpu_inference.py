"""The kernels that round their factors for inference: the stage and the dense stencil."""

from random import Random

import pytest
import torch
import torch.nn.functional as F

import pdconv
from pdconv.kernels import REGISTRY
from pdconv.kernels.cpu import instruction_sets
from pdconv.ops.dense import Neighbours, dense
from pdconv.ops.reference import apply_affine, convolve
from pdconv.ops.stage import Stage, stage
from pdconv.stencil import Stencil

from ..support.builds import SANITIZED
from ..support.operators import SQUARE, on_images
from ..support.paths import watch_paths
from ..support.strategies import laid_out
from ..support.views import arranged
from .test_fuzz import running_on

RADIAL = [(y * d, x * d) for d in (1, 2) for y, x in SQUARE if y or x]
TAPS = [SQUARE, SQUARE, RADIAL, [(3 * y, 3 * x) for y, x in SQUARE], [(0, 1), (-2, 3)], [(0, 0)]]
pytestmark = pytest.mark.parametrize("provider", ["cpu"], indirect=True)


@pytest.fixture(params=["sanitized"] if SANITIZED else instruction_sets())
def kernels(request, provider, monkeypatch):
    if not SANITIZED:
        watch_paths(monkeypatch, request.param)
    return REGISTRY["cpu"]


@pytest.fixture
def int8(kernels):
    if not kernels.multiplies_int8:
        pytest.skip(f"{kernels.name} has no 8-bit products")
    return kernels


def random_blocks(random, channels, count):
    parameters, stencils = [], []
    for _ in range(count):
        outputs = random.choice([channels, channels, random.randint(1, 70)])
        taps = random.choice(TAPS)
        shortcut = outputs != channels or random.random() < 0.2
        parameters += [
            torch.randn(channels, len(taps)) / len(taps) ** 0.5,
            random.choice([None, torch.randn(channels)]),
            random.choice([None, torch.randn(2, channels)]),
            torch.randn(outputs, channels) / channels**0.5,
            torch.randn(outputs, channels) / channels**0.5 if shortcut else None,
            random.choice([None, torch.randn(outputs)]),
        ]
        stencils.append(Stencil(on_images(taps)))
        channels = outputs
    return parameters, stencils


def random_input(random, dtype=torch.float32):
    channels = random.choice([1, 3, 16, 19, 60, 65, 130])
    size = (random.randint(2, 13), random.choice([2, 5, 18, 33, 210]))
    return arranged(random, torch.randn(random.randint(1, 2), channels, *size).to(dtype))


@pytest.mark.parametrize("seed", range(30))
def test_a_stage_is_near_its_unrounded_blocks(int8, seed):
    random = Random(seed)
    torch.manual_seed(seed)
    x = random_input(random, random.choice([torch.float32] * 3 + [torch.bfloat16, torch.float16]))
    arguments = (*random_blocks(random, x.shape[1], random.randint(1, 4)), random.random() < 0.4)
    with running_on(random.choice([1, 2, 5]), False):
        y = stage(x, *arguments)
    (expected,) = Stage(x.float(), *arguments).reference()
    assert y.dtype == x.dtype
    assert 0 < (y - expected).norm() < 0.03 * expected.norm()
    assert (y - expected).abs().max() < 0.05 * expected.abs().max()


@pytest.mark.parametrize("seed", range(12))
def test_a_stage_equals_its_blocks_apart_on_any_threads(int8, seed):
    random = Random(seed)
    torch.manual_seed(seed)
    x = random_input(random)
    parameters, stencils = random_blocks(random, x.shape[1], 4)
    with running_on(3, False):
        together = stage(x, parameters, stencils, True)
    x = F.max_pool2d(x, 2)
    for index, stencil in enumerate(stencils):
        x = stage(x, parameters[6 * index : 6 * index + 6], [stencil], False)
    assert torch.equal(together, x)


@pytest.mark.parametrize("channels", [5, 64, 67])
def test_each_pixel_and_each_output_has_a_scale_of_its_own(int8, channels):
    stencil = Stencil(on_images([(0, 0)]))
    x = torch.randn(1, channels, 3, 21) * 10 ** torch.linspace(-6, 6, 21)
    weight, affine = torch.ones(channels, 1), torch.tensor([[-2.0], [0.0]]).repeat(1, channels)
    pointwise = torch.randn(9, channels) * 10 ** torch.linspace(-4, 4, 9)[:, None]
    parameters = [weight, None, affine, pointwise, torch.zeros(9, channels), None]
    y = stage(x, parameters, [stencil], False)
    hidden = apply_affine(x, affine).relu()
    expected = convolve(hidden, pointwise[..., None], None, stencil)
    largest = hidden.amax(1, keepdim=True) * pointwise.abs().amax(1)[:, None, None]
    assert ((y - expected).abs() <= largest * channels**0.5 / 100).all()


def test_the_largest_bytes_do_not_saturate(int8):
    ones = torch.ones(300, 1)
    parameters = [ones, None, None, -torch.ones(300, 300), None, None]
    y = stage(torch.ones(1, 300, 2, 9), parameters, [Stencil(on_images([(0, 0)]))], False)
    torch.testing.assert_close(y, torch.full_like(y, 1 - 300))


@pytest.mark.parametrize("pool", [False, True])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_what_is_not_finite_spoils_its_windows_and_no_more(int8, value, pool):
    x = laid_out(torch.randn(1, 19, 14, 40), "channels_last")
    x[0, 7, 6, 20] = value
    parameters = [torch.rand(19, 9) + 1, None, None, torch.randn(19, 19), None, None]
    arguments = (x, parameters, [Stencil(on_images(SQUARE))], pool)
    assert torch.equal(stage(*arguments).isfinite(), Stage(*arguments).reference()[0].isfinite())


@pytest.mark.parametrize("seed", range(30))
def test_narrow_dense_products(kernels, seed):
    random = Random(seed)
    torch.manual_seed(seed)
    x = random_input(random)
    x = x + random.choice([2, -2]) if random.random() < 0.3 else x
    taps = random.choice(TAPS)
    weight = torch.randn(random.randint(9, 70), x.shape[1], len(taps))
    pool = random.random() < 0.4
    residual = None if pool else torch.randn(len(x), len(weight), *x.shape[2:])
    neighbours = Neighbours(random.random() < 0.5, not pool and random.random() < 0.5, pool)
    arguments = (x, weight, torch.randn(len(weight)), Stencil(on_images(taps)), residual)
    y = dense(*arguments, neighbours, narrow=True)
    with pdconv.backend("reference"):
        expected = dense(*arguments, neighbours)
    assert (y - expected).abs().max() < 0.05 * expected.abs().max()


@pytest.mark.parametrize("time_padding", ["zeros", "replicate"])
@pytest.mark.parametrize("layout", ["planar", "channels_last"])
def test_narrow_products_over_time(kernels, layout, time_padding):
    layer = pdconv.STDC3d(19, 19, time_padding=time_padding)
    x = laid_out(torch.randn(2, 19, 3, 6, 21), layout)
    expected = layer(x)
    assert (pdconv.fold(layer, True, int8=True)(x) - expected).norm() < 0.04 * expected.norm()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_no_scale_hides_what_is_not_finite(kernels, value):
    x = laid_out(torch.randn(2, 19, 8, 8), "channels_last")
    x[0, 7, 4, 4] = value
    y = dense(x, torch.randn(20, 19, 16), None, Stencil(on_images(RADIAL)), narrow=True)
    assert not y[0, :, 3, 3].isfinite().any() and y[1].isfinite().all()


@pytest.mark.parametrize("channels", [5, 33], ids=["bf16", "8 bits"])
def test_a_difference_kernel_keeps_its_zero_sum(kernels, channels):
    weight = torch.randn(20, channels, 16)
    weight -= weight.mean(2, keepdim=True)
    x = torch.full((1, channels, 7, 7), 64.0)
    y = dense(x, weight, None, Stencil(on_images(RADIAL)), narrow=True)
    assert y[..., 2:-2, 2:-2].abs().max() < 1e-3
