"""The Triton kernels: the dense stencil and the block."""

import gc
import weakref
from itertools import product

import pytest
import torch

from pdconv.ops.block import Block
from pdconv.ops.dense import Dense
from pdconv.ops.dispatch import kernels_for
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
from ..support.providers import HAS_GPU

pytestmark = pytest.mark.parametrize("provider", ["cuda" if HAS_GPU else "emulated"], indirect=True)

PLAIN = Stencil(on_images(SQUARE))
STENCILS = {
    "1x1": POINT,
    "two rates": Stencil(on_images((r * y, r * x) for r in (1, 3) for y, x in SQUARE)),
    "unpadded": Stencil(on_images(product(range(3), repeat=2)), shrink=(0, 2, 2)),
    "overpadded 1x1": Stencil([(0, -1, -2)], shrink=(0, -2, -4)),
    "wt": Stencil([(t, 0, x) for t, x in SQUARE], replicate_time=True),
    "ht zeros": Stencil([(t, y, 0) for t, y in SQUARE]),
    "far frames": Stencil([(-2, 0, 0), (0, 1, 0), (2, 0, -1)], replicate_time=True),
}


def rounded(x, *shape):
    """Weights that every dtype holds exactly, so that no ReLU flips for their rounding."""
    return (parameter(x, *shape) * 8).round() / 64


def precision_of(x):
    tf32 = x.dtype == torch.float32 and torch.backends.cudnn.allow_tf32
    return torch.float16 if tf32 else x.dtype


def check_dense(stencil, x, outputs, other_layout, fused, wanted=(0, 1, 2)):
    kernels, shape = kernels_for(x), (len(x), outputs, *stencil.output_size(x.shape[2:]))
    weight, bias = rounded(x, outputs, x.shape[1], len(stencil.taps)), parameter(x, outputs)
    grad, out = activation(shape, x.device, x.dtype, other_layout, 0.5), poisoned(x, shape)
    kernels.dense_forward(
        stencil, x, weight, bias, None if fused else grad, fused, fused, out, None
    )
    inputs = exact(x, weight, bias)
    residual = None if fused else grad.cpu()
    expected = Dense().reference(*inputs, residual, stencil.text, fused, fused, False, False)
    assert_close([out], [expected], precision_of(x))

    found = [
        poisoned(tensor) if i in wanted else None for i, tensor in enumerate((x, weight, bias))
    ]
    gate = out.copy_(expected.detach()) if fused else None
    kernels.dense_backward(stencil, grad, x, weight, fused, gate, None, *found)
    assert_close(found, gradients(expected, grad, *inputs), precision_of(x))


def check_block(stencil, x, outputs, grad_layout, fused):
    kernels, channels = kernels_for(x), x.shape[1]
    weight, pointwise = parameter(x, channels, len(stencil.taps)), rounded(x, outputs, channels)
    shortcut = rounded(x, outputs, channels) if outputs != channels else None
    hidden_bias, affine, bias = (
        parameter(x, *shape) if fused else None for shape in ([channels], [2, channels], [outputs])
    )
    tensors = (x, weight, hidden_bias, affine, pointwise, shortcut, bias)
    out = poisoned(x, (len(x), outputs, *x.shape[2:]))
    Block().forward(kernels, [out], *tensors, stencil.text)
    inputs = exact(*tensors)
    expected = Block().reference(*inputs, stencil.text)
    grad = activation(out.shape, x.device, x.dtype, grad_layout, 0.5)
    found = [poisoned(tensor) for tensor in tensors]
    Block().backward(kernels, found, grad, None, None, *tensors, stencil.text)
    expected = [expected, *gradients(expected, grad, *inputs)]
    assert_close([out, *found], expected, precision_of(x), products=3)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", STENCILS)
def test_dense_stencils(provider, layout, name):
    stencil = STENCILS[name]
    shape = (2, 3, 6, 7) if stencil.low[0] == stencil.high[0] else (1, 3, 5, 5, 9)
    check_dense(stencil, activation(shape, provider, layout=layout), 5, layout, fused=False)


@pytest.mark.parametrize("frames", [1, 2])
@pytest.mark.parametrize("name", ["wt", "far frames"])
def test_dense_clips_shorter_than_the_stencil(provider, frames, name):
    check_dense(STENCILS[name], activation((2, 2, frames, 2, 3), provider), 3, "planar", fused=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_dtype(provider, layout, dtype):
    check_dense(PLAIN, activation((1, 12, 3, 5), provider, dtype, layout), 12, layout, fused=True)
    check_block(PLAIN, activation((1, 20, 3, 5), provider, dtype, layout), 20, layout, fused=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_several_tiles_along_every_axis(provider, layout):
    x = activation((1, 36, 9, 8), provider, torch.float16, layout)
    check_dense(Stencil([(0, -1, 0), (0, 0, 0), (0, 1, 2)]), x, 70, layout, fused=True)
    check_block(PLAIN, x, 70, layout, fused=False)


@pytest.mark.parametrize(
    "taps",
    [on_images(SQUARE), on_images([(1, 2), (3, -1)]), on_images([(-2, 0), (-1, 1)])],
    ids=["3x3", "below", "above"],
)
@pytest.mark.parametrize("shape", [(1, 4, 11, 3), (7, 4, 2, 11)], ids=["bands", "many tiles"])
def test_block_tiles_that_span_bands_and_images(provider, taps, shape):
    x = activation(shape, provider, layout="interleaved")
    check_block(Stencil(taps), x, 4, "interleaved", fused=True)


def test_blocks_with_more_outputs_than_a_tile(provider):
    x = activation((1, 4, 4, 5), provider, torch.float16, "interleaved")
    check_block(Stencil(on_images(RADIAL)), x, 260, "interleaved", fused=True)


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
    check_dense(Stencil([(0, -1, 0), (0, 0, 0), (0, 0, 1)]), x, 1, layouts[1], fused=False)
    check_block(Stencil([(0, -1, 0), (0, 0, 0)]), x, 3, layouts[1], fused=True)


def test_a_stencil_larger_than_the_image(provider):
    stencil = Stencil(on_images(product(range(-2, 3), range(-3, 4))))
    check_block(stencil, activation((1, 2, 4, 5), provider), 2, "planar", fused=True)
    check_dense(stencil, activation((1, 2, 4, 5), provider), 2, "planar", fused=False)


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
    check_block(PLAIN, x, 4, "interleaved", fused=True)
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


@pytest.mark.parametrize("tf32", [False, True])
def test_tf32_follows_the_switch_for_convolutions(provider, monkeypatch, tf32):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", tf32)
    x = activation((1, 8, 4, 4), provider, layout="interleaved")
    weight, out = parameter(x, 8, 8, 9), poisoned(x)
    kernels_for(x).dense_forward(PLAIN, x, weight, None, None, False, False, out, None)
    expected = Dense().reference(
        *exact(x, weight), None, None, PLAIN.text, False, False, False, False
    )
    error = (out.cpu() - expected).norm() / expected.norm()
    assert 1e-5 < error < 2e-3 if tf32 else error < 1e-6


def test_a_sample_with_too_many_pixels_is_refused(provider):
    x = torch.zeros(1, 2, 1, 1, device=provider).expand(1, 2, 2**16, 2**15)
    with pytest.raises(ValueError, match="2147483648 pixels"):
        kernels_for(x).dense_forward(POINT, x, parameter(x, 2, 2, 1), None, None, 0, 0, x, None)
