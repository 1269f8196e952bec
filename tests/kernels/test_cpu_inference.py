"""The kernels for inference: the stage, the narrow dense stencil and the decoders' maps."""

from random import Random

import pytest
import torch
import torch.nn.functional as F

import pdconv
from pdconv.functional import gated_join, spatial_gate, top_down
from pdconv.kernels import REGISTRY
from pdconv.kernels.cpu import instruction_sets
from pdconv.ops.dense import Neighbours, dense
from pdconv.ops.reference import apply_affine, convolve
from pdconv.ops.stage import Stage, stage
from pdconv.stencil import Stencil

from ..support.builds import SANITIZED
from ..support.operators import SQUARE, on_images
from ..support.paths import watch_paths
from ..support.strategies import TOLERANCE, laid_out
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


def random_input(random, dtype=torch.float32, widths=(1, 3, 16, 19, 60, 65, 130)):
    channels = random.choice(widths)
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


@pytest.mark.parametrize("threads", [2, 3])
@pytest.mark.parametrize("seed", range(3))
def test_threads_that_meet_in_tall_images_make_the_rows_of_one(int8, seed, threads):
    random = Random(seed)
    torch.manual_seed(seed)
    arguments = (torch.randn(3, 19, 301, 11), *random_blocks(random, 19, 3), seed == 0)
    with running_on(1, False):
        expected = stage(*arguments)
    with running_on(threads, False):
        assert torch.equal(stage(*arguments), expected)


@pytest.mark.parametrize("size", [(1, 1), (2, 7), (6, 8), (7, 9), (7, 27)])
@pytest.mark.parametrize("taps", TAPS[1:], ids=len)
def test_an_affine_shifts_only_what_is_inside_the_image(int8, taps, size):
    """With one channel and one output, a scale is exact."""
    affine, one = torch.tensor([[0.5], [9.0]]), torch.ones(1, 1)
    parameters = [torch.rand(1, len(taps)), None, affine, one, None, None]
    arguments = (torch.rand(2, 1, *size), parameters, [Stencil(on_images(taps))], False)
    expected = Stage(*arguments).reference()[0]
    torch.testing.assert_close(stage(*arguments), expected, atol=1e-4, rtol=1e-5)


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


@pytest.mark.parametrize("seed", range(60))
def test_narrow_dense_products(kernels, seed):
    random = Random(seed)
    torch.manual_seed(seed)
    is_stem = seed % 3 == 0
    dtype = random.choice([torch.float32, torch.bfloat16])
    x = random_input(random, dtype, *[[1, 2, 3, 4]] * is_stem)
    x = x + random.choice([2, -2]) if random.random() < 0.3 else x
    taps = random.choice(TAPS)
    weight = torch.randn(random.randint(9, 70), x.shape[1], len(taps))
    pool = is_stem or random.random() < 0.3
    shape = (len(x), len(weight), *x.shape[2:])
    residual = None if pool else arranged(random, torch.randn(shape).to(dtype))
    neighbours = Neighbours(random.random() < 0.5, not pool and random.random() < 0.5, pool)
    layer = (weight, torch.randn(len(weight)), Stencil(on_images(taps)))
    with running_on(random.choice([1, 3]), False):
        y = dense(x, *layer, residual, neighbours, narrow=True)
    with pdconv.backend("reference"):
        expected = dense(x.float(), *layer, None if pool else residual.float(), neighbours)
    assert (y - expected).abs().max() < 0.05 * expected.abs().max()


@pytest.mark.parametrize("bits", [0x7FC0, -0x40], ids=["positive", "negative"])
def test_a_relu_on_bf16_passes_a_nan_of_either_sign(kernels, bits):
    x = laid_out(torch.full((1, 20, 2, 3), -torch.inf).bfloat16(), "channels_last")
    x.view(torch.int16)[0, 7, 1, 1] = bits
    point = Stencil(on_images([(0, 0)]))
    y = dense(x, torch.ones(20, 20, 1), None, point, None, Neighbours(relu_input=True), True)
    assert y[..., 1, 1].isnan().all() and y.nan_to_num().count_nonzero() == 0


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


def assert_same_maps(actual, expected, dtype):
    assert (actual.dtype, actual.shape) == (dtype, expected.shape)
    assert (actual - expected).abs().max() <= TOLERANCE[dtype] * expected.abs().max().clamp(min=1)


def literal_gate(x, squeeze, bias, score):
    squeezed = F.conv2d(x.float().relu(), squeeze.unsqueeze(3), bias)
    return F.conv2d(squeezed, score.unflatten(2, (3, 3)), padding=1).sigmoid()


@pytest.mark.parametrize("seed", range(20))
def test_a_gate(kernels, seed):
    random = Random(seed)
    torch.manual_seed(seed)
    x = random_input(random, random.choice([torch.float32, torch.bfloat16, torch.float16]))
    squeezed = random.randint(1, 8)
    squeeze = torch.randn(squeezed, x.shape[1], 1) / x.shape[1] ** 0.5
    weights = [squeeze, random.choice([None, torch.randn(squeezed)]), torch.randn(1, squeezed, 9)]
    weights = [None if w is None else arranged(random, w.to(x.dtype)) for w in weights]
    with running_on(random.choice([1, 3]), False):
        y = spatial_gate(x, *weights)
    expected = literal_gate(x, *[None if w is None else w.float() for w in weights])
    assert_same_maps(y, expected, x.dtype)


def test_a_gate_saturates_and_passes_a_nan(kernels):
    x = torch.tensor([0, 1e-3, 0.35, 3, 20, 87, 200, 1e30, torch.nan]).view(-1, 1, 1, 1)
    for sign in (1.0, -1.0):
        weights = (torch.full((1, 1, 1), sign), None, torch.ones(1, 1, 9))
        expected = (sign * x).sigmoid()
        torch.testing.assert_close(
            spatial_gate(x, *weights), expected, atol=1e-37, rtol=1e-5, equal_nan=True
        )


@pytest.mark.parametrize("seed", range(20))
def test_a_top_down_merge(kernels, seed):
    random = Random(seed)
    torch.manual_seed(seed)
    dtype = random.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16])
    *sizes, size = [
        (random.randint(1, 40), random.choice([1, 7, 16, 33, 150]))
        for _ in range(random.randint(2, 5))
    ]
    features = [torch.randn(2, random.choice([1, 5, 24, 33]), *each).to(dtype) for each in sizes]
    gates = [torch.rand(2, 1, *each).to(dtype) for each in sizes]
    weights = [torch.randn(1, x.shape[1], 1) for x in features]
    shift = torch.randn(1)
    given = [[arranged(random, x) for x in tensors] for tensors in (features, gates, weights)]
    features, gates, weights = given
    with running_on(random.choice([1, 3]), False):
        y = top_down(*given, shift, size)
    total = shift.view(1, 1, 1, 1)
    for x, gate, weight in zip(features[::-1], gates[::-1], weights[::-1], strict=True):
        total = F.interpolate(total, x.shape[2:], mode="bilinear")
        total = total + F.conv2d(x.float(), weight.unsqueeze(3)) * gate
    assert_same_maps(y, F.interpolate(total, size, mode="bilinear"), dtype)


@pytest.mark.parametrize("seed", range(20))
def test_a_gated_join(kernels, seed):
    random = Random(seed)
    torch.manual_seed(seed)
    dtype = random.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16])
    finer, coarser = [random_input(random, dtype)[:1].expand(2, -1, -1, -1) for _ in range(2)]
    gate = arranged(random, torch.rand(2, 1, *coarser.shape[2:]).to(dtype))
    with running_on(random.choice([1, 3]), False):
        y = gated_join(finer, coarser, gate)
    resized = F.interpolate(coarser.float() * gate, finer.shape[2:], mode="bilinear")
    assert_same_maps(y, torch.cat([finer.float(), resized], 1), dtype)


@pytest.mark.parametrize("wants_gradient", [False, True])
def test_maps_refuse_what_does_not_fit(kernels, wants_gradient):
    x, gate = torch.randn(2, 5, 4, 6, requires_grad=wants_gradient), torch.rand(2, 1, 4, 6)
    weight, shift = torch.randn(1, 5, 1), torch.zeros(1)
    with pytest.raises(ValueError, match="score must have shape"):
        spatial_gate(x, torch.randn(4, 5, 1), None, torch.randn(1, 3, 9))
    with pytest.raises(ValueError, match="gate must have shape"):
        top_down([x], [gate[..., 1:]], [weight], shift, (8, 8))
    with pytest.raises(ValueError, match="features must have shape"):
        top_down([x, x[:1]], [gate, gate[:1]], [weight, weight], shift, (8, 8))
    with pytest.raises(ValueError, match="gate must have shape"):
        gated_join(x, x, gate[:1])
    with pytest.raises(ValueError, match="equally many"):
        top_down([x], [], [weight], shift, (8, 8))
    with pytest.raises(ValueError, match="size must be positive"):
        top_down([x], [gate], [weight], shift, (8, 0))
    y = top_down([x[:0]], [gate[:0]], [weight], shift, (8, 9))
    assert (y.shape, y.requires_grad) == ((0, 1, 8, 9), wants_gradient)
