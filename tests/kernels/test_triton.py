"""The Triton kernels: the dense stencil and the block."""

import gc
import weakref
from copy import deepcopy
from itertools import product

import pytest
import torch

import pdconv
from pdconv.ops.block import Block
from pdconv.ops.call import Incoming
from pdconv.ops.dense import Dense
from pdconv.ops.providers import kernels_for
from pdconv.ops.rounding import round_keeping_sum
from pdconv.stencil import POINT, Stencil

from ..support.operators import (
    FLOATS,
    LAYOUTS,
    RADIAL,
    SQUARE,
    activation,
    assert_close,
    exact,
    gradients,
    on_images,
    parameter,
    poisoned,
)
from ..support.providers import HAS_GPU, on_one_gpu

pytestmark = on_one_gpu

PLAIN = Stencil(on_images(SQUARE))
TENSOR_CORES = [(torch.float32, True), (torch.bfloat16, False), (torch.float16, False)]
STENCILS = {
    "1x1": POINT,
    "two rates": Stencil(on_images((r * y, r * x) for r in (1, 3) for y, x in SQUARE)),
    "unpadded": Stencil(on_images(product(range(3), repeat=2)), shrink=(0, 2, 2)),
    "overpadded 1x1": Stencil([(0, -1, -2)], shrink=(0, -2, -4)),
    "wt": Stencil([(t, 0, x) for t, x in SQUARE], replicate_time=True),
    "ht zeros": Stencil([(t, y, 0) for t, y in SQUARE]),
    "far frames": Stencil([(-2, 0, 0), (0, 1, 0), (2, 0, -1)], replicate_time=True),
}


@pytest.fixture(autouse=True, params=[True, *[False] * HAS_GPU], ids="tf32={}".format)
def tf32(request, provider, monkeypatch):
    """PyTorch's default. The interpreter is slow, so there only some tests also run without it."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", request.param)
    return request.param


@pytest.fixture
def launched(monkeypatch):
    """The arguments of each Triton kernel's latest launch, by its name."""
    from pdconv.kernels.triton.launches import Launch

    found = {}
    call = Launch.__call__

    def record(launch, *tensors):
        arguments = zip(launch.kernel.arg_names, (*tensors, *launch.arguments), strict=True)
        found[launch.kernel.fn.__name__] = dict(arguments)
        call(launch, *tensors)

    monkeypatch.setattr(Launch, "__call__", record)
    return found


def coarse(x, *shape):
    """Weights that every dtype holds exactly, so that no ReLU flips for their rounding."""
    return (parameter(x, *shape) * 8).round() / 64


def precision_of(x):
    tf32 = x.dtype == torch.float32 and torch.backends.cudnn.allow_tf32
    return torch.float16 if tf32 else x.dtype


def check_dense(stencil, x, outputs, other_layout, neighbours, wanted=(0, 1, 2)):
    kernels, shape = kernels_for(x), (len(x), outputs, *stencil.output_size(x.shape[2:]))
    weight, bias = coarse(x, outputs, x.shape[1], len(stencil.taps)), parameter(x, outputs)
    grad, out = activation(shape, x.device, x.dtype, other_layout, 0.5), poisoned(x, shape)
    kernels.dense_forward(
        stencil, x, weight, bias, None if neighbours else grad, neighbours, neighbours, out, None
    )
    inputs = exact(x, weight, bias)
    residual = None if neighbours else grad.cpu()
    (expected,) = Dense(
        *inputs, residual, stencil, neighbours, neighbours, False, False
    ).reference()
    assert_close([out], [expected], precision_of(x))

    found = [
        poisoned(tensor) if i in wanted else None for i, tensor in enumerate((x, weight, bias))
    ]
    gate = out.copy_(expected.detach()) if neighbours else None
    kernels.dense_backward(stencil, grad, x, weight, neighbours, gate, None, *found)
    assert_close(found, gradients(expected, grad, *inputs), precision_of(x))


def check_block(stencil, x, outputs, grad_layout, neighbours):
    kernels, channels = kernels_for(x), x.shape[1]
    weight, pointwise = parameter(x, channels, len(stencil.taps)), coarse(x, outputs, channels)
    shortcut = coarse(x, outputs, channels) if outputs != channels else None
    hidden_bias, affine, bias = (
        parameter(x, *shape) if neighbours else None
        for shape in ([channels], [2, channels], [outputs])
    )
    tensors = (x, weight, hidden_bias, affine, pointwise, shortcut, bias)
    out = poisoned(x, (len(x), outputs, *x.shape[2:]))
    Block(*tensors, stencil).forward(kernels, [out])
    inputs = exact(*tensors)
    (expected,) = Block(*inputs, stencil).reference()
    grad = activation(out.shape, x.device, x.dtype, grad_layout, 0.5)
    found = [poisoned(tensor) for tensor in tensors]
    Block(*tensors, stencil).backward(kernels, Incoming(grad, None, None), found)
    expected = [expected, *gradients(expected, grad, *inputs)]
    assert_close([out, *found], expected, precision_of(x), products=3)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", STENCILS)
def test_dense_stencils(provider, layout, name):
    stencil = STENCILS[name]
    shape = (2, 3, 6, 7) if stencil.low[0] == stencil.high[0] else (1, 3, 5, 5, 9)
    check_dense(stencil, activation(shape, provider, layout=layout), 5, layout, neighbours=False)


@pytest.mark.parametrize("frames", [1, 2])
@pytest.mark.parametrize("name", ["wt", "far frames"])
def test_dense_clips_shorter_than_the_stencil(provider, frames, name):
    check_dense(
        STENCILS[name], activation((2, 2, frames, 2, 3), provider), 3, "planar", neighbours=True
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("dtype", "tf32"), [(torch.float32, True), *product(FLOATS, [False])], indirect=["tf32"]
)
def test_every_dtype(provider, layout, dtype):
    check_dense(
        PLAIN, activation((1, 12, 3, 5), provider, dtype, layout), 12, layout, neighbours=True
    )
    check_block(
        PLAIN, activation((1, 20, 3, 5), provider, dtype, layout), 20, layout, neighbours=True
    )


@pytest.mark.parametrize(("dtype", "tf32"), TENSOR_CORES, indirect=["tf32"])
@pytest.mark.parametrize("name", ["1x1", "3x3"])
@pytest.mark.parametrize("neighbours", [False, True])
def test_the_large_tile_in_looping_programs(provider, small_gpu, launched, dtype, name, neighbours):
    """These are the products that Hopper runs in the background."""
    stencil, channels = (POINT, 136) if name == "1x1" else (PLAIN, 16)
    x = activation((1, channels, 13, 21), provider, dtype, "interleaved")
    check_dense(stencil, x, 40, "interleaved", neighbours)
    gradient = launched["_weight_gradient"]
    assert launched["_convolve"]["PIXELS"] == 128
    assert gradient["OUTPUTS"] == 64 and gradient["tiles"] > 2 * gradient["parts"]


def test_the_small_tile(provider, launched):
    check_dense(PLAIN, activation((1, 12, 5, 7), provider), 8, "planar", neighbours=True)
    assert launched["_convolve"]["PIXELS"] == 16


@pytest.mark.parametrize(("dtype", "tf32"), TENSOR_CORES[:2], indirect=["tf32"])
def test_the_block_in_looping_programs(provider, small_gpu, launched, dtype):
    x = activation((3, 40, 2, 50), provider, dtype, "interleaved")
    check_block(PLAIN, x, 40, "interleaved", neighbours=True)
    assert launched["_block_backward"]["tiles"] > launched["_block_backward"]["parts"]


@pytest.mark.parametrize(("channels", "outputs"), [(1, 300), (300, 1), (130, 70)])
def test_dense_layers_of_any_width(provider, channels, outputs):
    x = activation((1, channels, 2, 3), provider, layout="interleaved")
    check_dense(Stencil([(0, 0, 0), (0, 1, -1)]), x, outputs, "interleaved", neighbours=False)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_several_tiles_along_every_axis(provider, layout):
    x = activation((1, 36, 9, 8), provider, torch.float16, layout)
    check_dense(Stencil([(0, -1, 0), (0, 0, 0), (0, 1, 2)]), x, 70, layout, neighbours=True)
    check_block(PLAIN, x, 70, layout, neighbours=False)


@pytest.mark.parametrize(
    "taps",
    [on_images(SQUARE), on_images([(1, 2), (3, -1)]), on_images([(-2, 0), (-1, 1)])],
    ids=["3x3", "below", "above"],
)
@pytest.mark.parametrize("shape", [(1, 4, 11, 3), (7, 4, 2, 11)], ids=["bands", "many tiles"])
def test_block_tiles_that_span_bands_and_images(provider, taps, shape):
    x = activation(shape, provider, layout="interleaved")
    check_block(Stencil(taps), x, 4, "interleaved", neighbours=True)


def test_blocks_with_more_outputs_than_a_tile(provider):
    x = activation((1, 4, 4, 5), provider, torch.float16, "interleaved")
    check_block(Stencil(on_images(RADIAL)), x, 260, "interleaved", neighbours=True)


@pytest.mark.parametrize(
    "layouts",
    [
        ("gapped planar", "interleaved"),
        ("gapped interleaved", "unaligned planar"),
        ("unaligned interleaved", "expanded"),
    ],
)
@pytest.mark.parametrize("shape", [(2, 4, 3, 4), (2, 1, 3, 1), (3, 4, 1, 1)])
def test_any_strides(provider, layouts, shape):
    x = activation(shape, provider, layout=layouts[0])
    check_dense(Stencil([(0, -1, 0), (0, 0, 0), (0, 0, 1)]), x, 1, layouts[1], neighbours=False)
    check_block(Stencil([(0, -1, 0), (0, 0, 0)]), x, 3, layouts[1], neighbours=True)


def test_a_stencil_larger_than_the_image(provider):
    stencil = Stencil(on_images(product(range(-2, 3), range(-3, 4))))
    check_block(stencil, activation((1, 2, 4, 5), provider), 2, "planar", neighbours=True)
    check_dense(stencil, activation((1, 2, 4, 5), provider), 2, "planar", neighbours=False)


def test_a_plan_serves_only_tensors_that_are_alike_and_keeps_none(provider):
    from pdconv.kernels.triton.launches import planned

    plans = []
    run = planned(lambda x: plans.append(1) or (lambda x: None))
    shape = (2, 4, 3, 3)
    kinds = [(torch.float32, layout) for layout in (*LAYOUTS, "unaligned")] + [(torch.half, "")]
    for count, kind in enumerate(kinds, 1):
        for _ in range(2):
            run((), activation(shape, provider, *kind))
        assert len(plans) == count
    x = activation(shape, provider, layout="interleaved")
    check_block(PLAIN, x, 4, "interleaved", neighbours=True)
    reference = weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("wanted", range(3))
def test_each_dense_gradient_alone(provider, wanted):
    check_dense(PLAIN, activation((1, 4, 3, 3), provider), 2, "planar", False, [wanted])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_rounded_weights_that_summed_to_zero_still_do(provider, dtype):
    from pdconv.kernels.triton.products import Gpu, arranged

    x = activation((1,), provider, dtype)
    weight = parameter(x, 7, 20, 9)
    weight[..., 4] -= weight.sum(-1)
    result = arranged(Gpu(0, 1, 0, tf32=True), weight, x).mT.float()
    assert not result.sum(-1).any()
    # TF32 has fp16's significand.
    expected = round_keeping_sum(weight, torch.float16 if dtype == torch.float32 else dtype)
    assert (result == expected).float().mean() > 0.99


@pytest.mark.parametrize("tf32", [True, False], indirect=True)
def test_tf32_follows_the_switch_for_convolutions(provider, tf32):
    x = activation((1, 8, 4, 4), provider, layout="interleaved")
    weight, out = parameter(x, 8, 8, 9), poisoned(x)
    kernels_for(x).dense_forward(PLAIN, x, weight, None, None, False, False, out, None)
    (expected,) = Dense(
        *exact(x, weight), None, None, PLAIN, False, False, False, False
    ).reference()
    error = (out.cpu() - expected).norm() / expected.norm()
    assert 1e-5 < error < 2e-3 if tf32 else error < 1e-6


@pytest.mark.parametrize("tf32", [True], indirect=True)
@pytest.mark.parametrize("name", ["1x1", "3x3", "block"])
def test_tf32_operands_are_rounded_so_that_products_do_not_shrink(provider, name):
    """Truncating one operand would take 0.035% off every result."""
    layer = {
        "1x1": pdconv.DiffConv2d(24, 24, 1, bias=False, branches=["conv"]),
        "3x3": pdconv.DiffConv2d(24, 24, padding=1, bias=False, branches=["conv"]),
        "block": pdconv.DiffBlock2d(24, 264, ["conv"], bias=False),
    }[name].to(provider)
    x = activation((1, 24, 5, 6), provider, layout="interleaved")
    grad = activation((1, 264 if name == "block" else 24, 5, 6), provider, layout="interleaved")

    def results(layer, x):
        y = layer(x.requires_grad_())
        weights = [weight for weight in layer.parameters() if weight.numel() > 100]
        return y, *torch.autograd.grad(y, [x, *weights], grad.to(y.dtype))

    found = results(layer, x)
    with pdconv.backend("reference"):
        expected = results(deepcopy(layer).double(), x.double())
    for result, value in zip(found, expected, strict=True):
        assert abs((result * value).sum() / value.square().sum() - 1) < 1e-4


@pytest.mark.filterwarnings("ignore:invalid value")  # the interpreter's NumPy
@pytest.mark.parametrize("tf32", [True], indirect=True)
def test_rounding_to_tf32_keeps_nan_and_infinity(provider):
    bits = torch.tensor([0x7FFFFFFF, -1, 0x7F800000, -0x800000], dtype=torch.int32)
    x = bits.view(torch.float32).view(1, 1, 1, 4).to(provider)
    out = torch.zeros_like(x)
    one = torch.ones(1, 1, 1, device=provider)
    kernels_for(x).dense_forward(POINT, x, one, None, None, False, False, out, None)
    torch.testing.assert_close(out, x, equal_nan=True)


def test_a_sample_with_too_many_pixels_is_refused(provider):
    x = torch.zeros(1, 2, 1, 1, device=provider).expand(1, 2, 2**16, 2**15)
    with pytest.raises(RuntimeError, match="2147483648 pixels"):
        kernels_for(x).dense_forward(POINT, x, parameter(x, 2, 2, 1), None, None, 0, 0, x, None)
