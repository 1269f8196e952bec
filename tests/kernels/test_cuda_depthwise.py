"""Every variant of the CUDA depthwise kernels, moments included."""

from itertools import product

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from pdconv.ops.depthwise import Depthwise
from pdconv.ops.moments import Moments
from pdconv.ops.providers import kernels_for
from pdconv.ops.reference import apply_affine
from pdconv.stencil import POINT, Stencil

from ..support.launches import recorded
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
from ..support.providers import EmulatedKernels, on_gpu_kernels


def square(radius):
    return on_images(product(range(-radius, radius + 1), repeat=2))


THREE_BRANCHES = [7, 7, 7, 7, 3, 7, 7, 7, 7]
TIME_AND_WIDTH = [(t, 0, x) for t, x in SQUARE]
STENCILS = {
    "point": POINT,
    "3x3": Stencil(square(1), readers=THREE_BRANCHES),
    "five branches": Stencil(square(1), readers=[31, 7, 15, 23, 3, 31, 7, 7, 31]),
    "eight branches": Stencil(square(1), readers=[255] * 9),
    "radial": Stencil(on_images(RADIAL), readers=[15] * 4 + [3] + [15] * 4 + [8] * 8),
    "radial first": Stencil(on_images(RADIAL), readers=[7] * 9 + [1] * 8),
    "two radials": Stencil(on_images(RADIAL), readers=[3] * 17),
    "5x5": Stencil(square(2)),
    "7x7": Stencil(square(3)),
    "stride 2": Stencil(square(1), stride=(2, 2), readers=THREE_BRANCHES),
    "stride 3": Stencil(square(1), stride=(1, 3), readers=THREE_BRANCHES),
    "stride 4 by 3": Stencil(square(1), stride=(4, 3), readers=THREE_BRANCHES),
    "dilated": Stencil(on_images((2 * y, 3 * x) for y, x in SQUARE), readers=THREE_BRANCHES),
    "unpadded": Stencil(on_images(product(range(3), repeat=2)), shrink=(0, 2, 2)),
    "overpadded": Stencil(on_images(product(range(-4, -1), repeat=2)), shrink=(0, -6, -6)),
    "wt": Stencil(TIME_AND_WIDTH, replicate_time=True, readers=THREE_BRANCHES),
    "ht": Stencil([(t, y, 0) for t, y in SQUARE], replicate_time=True, readers=THREE_BRANCHES),
    "wt zeros": Stencil(TIME_AND_WIDTH),
    "wt radial": Stencil([(t, 0, x) for t, x in RADIAL], replicate_time=True),
    "3x3x3": Stencil(list(product((-1, 0, 1), repeat=3)), replicate_time=True),
}


def check_depthwise(stencil, x, grad_layout, neighbours):
    kernels, channels = kernels_for(x), x.shape[1]
    shape = (*x.shape[:2], *stencil.output_size(x.shape[2:]))
    weight, bias = parameter(x, channels, len(stencil.taps)), parameter(x, channels)
    out = poisoned(x, shape)
    kernels.depthwise_forward(stencil, x, weight, bias, out)
    assert_close([out], [Depthwise(*exact(x, weight, bias), stencil).reference()[0]])

    affine, carry = companions(x, grad_layout) if neighbours else (None, None)
    grad = activation(shape, x.device, x.dtype, grad_layout, mean=0.5)
    found = [poisoned(tensor) for tensor in (x, weight, bias, affine)]
    kernels.depthwise_backward(stencil, grad, x, weight, affine, carry, *found)
    inputs = exact(x, weight, bias, affine)
    (y,) = Depthwise(apply_affine(inputs[0], inputs[3]), *inputs[1:3], stencil).reference()
    assert_gradients(found, gradients(y, grad, *inputs), carry)


def check_moments(stencil, x, carry_layout, neighbours):
    kernels, branches = kernels_for(x), max(stencil.readers).bit_length()
    weight = parameter(x, branches, x.shape[1], len(stencil.taps))
    affine, carry = companions(x, carry_layout) if neighbours else (None, None)
    grad = parameter(x, 2, branches, x.shape[1])
    moments, found = poisoned(grad), [poisoned(tensor) for tensor in (x, weight, affine)]
    kernels.moments_forward(stencil, x, weight, affine, moments)
    kernels.moments_backward(stencil, grad, moments, x, weight, affine, carry, *found)
    inputs = exact(x, weight, affine)
    expected = Moments(*inputs, stencil).reference()[0]
    assert_close([moments], [expected])
    assert_gradients(found, gradients(expected, grad, *inputs), carry)


def companions(x, layout):
    # A carry as small as the moments' gradient hides none of it.
    carry = activation(x.shape, x.device, x.dtype, layout, scale=0.01)
    return parameter(x, 2, x.shape[1]), carry


def assert_gradients(found, expected, carry):
    if carry is not None:
        expected[0] = expected[0] + carry.cpu()
    assert_close(found, expected)


def has_time(stencil):
    return stencil.low[0] != stencil.high[0]


@on_gpu_kernels
@pytest.mark.parametrize("check", [check_depthwise, check_moments])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", STENCILS)
def test_every_footprint_over_several_tiles(provider, check, layout, name):
    shape = (2, 8, 5, 6, 40) if has_time(STENCILS[name]) else (1, 36, 19, 12)
    check(STENCILS[name], activation(shape, provider, layout=layout), layout, neighbours=True)


@on_gpu_kernels
@pytest.mark.parametrize("check", [check_depthwise, check_moments])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("size", [8, 12, 7])
def test_every_dtype_and_pack(provider, check, dtype, layout, size):
    shape = (2, size, 5, 6) if layout == "interleaved" else (1, 2, 9, 64 + size)
    check(STENCILS["radial"], activation(shape, provider, dtype, layout), layout, neighbours=False)


@on_gpu_kernels
@pytest.mark.parametrize("check", [check_depthwise, check_moments])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_large_images_in_looping_blocks(provider, small_gpu, check, layout):
    check(
        STENCILS["3x3"],
        activation((4, 3, 90, 140), provider, layout=layout),
        layout,
        neighbours=True,
    )


LOOPING = ["3x3", "radial", "stride 2", "wt"]


def many_samples(name, device, layout):
    shape = (200, 2, 3, 1, 4) if has_time(STENCILS[name]) else (200, 2, 3, 4)
    return activation(shape, device, layout=layout)


@on_gpu_kernels
@pytest.mark.parametrize("check", [check_depthwise, check_moments])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", LOOPING)
def test_many_samples_in_looping_blocks(provider, small_gpu, check, layout, name):
    check(STENCILS[name], many_samples(name, provider, layout), layout, neighbours=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", LOOPING)
def test_the_emulated_gpu_has_fewer_blocks_than_those_samples(layout, name):
    """So those blocks do loop, and reuse their shared memory, which is where they could race."""
    stencil = STENCILS[name]
    x = many_samples(name, "cpu", layout)
    weight = parameter(x, 2, len(stencil.taps))
    out = poisoned(x, (*x.shape[:2], *stencil.output_size(x.shape[2:])))
    with recorded(EmulatedKernels.multiprocessors) as launches:
        # Of all the passes, the forward has the most blocks.
        kernels_for(x).depthwise_forward(stencil, x, weight, None, out)
    assert 0 < launches[0].blocks <= len(x) / 2


@pytest.mark.parametrize("provider", ["emulated"], indirect=True)
@pytest.mark.parametrize("check", [check_depthwise, check_moments])
def test_tiles_fit_the_shared_memory_of_compute_capability_7_5(provider, monkeypatch, check):
    monkeypatch.setattr(kernels_for(torch.empty(0)), "shared_bytes", 64 * 1024)
    check(STENCILS["radial"], activation((4, 2, 64, 8), provider), "planar", neighbours=True)


ANY_LAYOUT = st.sampled_from(
    [f"{flaw} {layout}" for layout in LAYOUTS for flaw in ("", "unaligned", "gapped")]
    + ["expanded"]
)


@on_gpu_kernels
@settings(max_examples=150)
@given(
    stencil=st.sampled_from(list(STENCILS.values())),
    shape=st.tuples(
        st.integers(1, 2),
        st.sampled_from([1, 3, 8, 20, 33]),
        st.sampled_from([1, 2, 5]),
        st.integers(1, 9),
        st.sampled_from([1, 2, 5, 8, 16]),
    ),
    dtype=st.sampled_from(FLOATS),
    layouts=st.tuples(ANY_LAYOUT, ANY_LAYOUT),
    neighbours=st.booleans(),
)
def test_any_shape_and_strides(provider, stencil, shape, dtype, layouts, neighbours):
    assume(min(stencil.output_size(shape[2:])) > 0)
    x = activation(shape, provider, dtype, layouts[0])
    check_depthwise(stencil, x, layouts[1], neighbours)
    # The variance of a few equal values is all rounding.
    if layouts[0] != "expanded" and x[:, 0].numel() > 16:
        check_moments(stencil, x, layouts[1], neighbours)


@on_gpu_kernels
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("stencil", [POINT, STENCILS["unpadded"], Stencil([(0, 0, 0)], (4, 4))])
def test_variance_survives_a_large_mean(provider, layout, stencil):
    x = activation((2, 4, 70, 70), provider, layout=layout, mean=100)
    weight = parameter(x, 1, 4, len(stencil.taps))
    moments = poisoned(parameter(x, 2, 1, 4))
    kernels_for(x).moments_forward(stencil, x, weight, None, moments)
    expected = Moments(*exact(x, weight), None, stencil).reference()[0]
    torch.testing.assert_close(moments.cpu().double(), expected, rtol=1e-5, atol=0)


@on_gpu_kernels
@pytest.mark.parametrize("name", ["3x3", "stride 4 by 3"])
@pytest.mark.parametrize("wanted", range(4))
def test_each_gradient_alone_repeats_bit_for_bit(provider, name, wanted):
    stencil, x = STENCILS[name], activation((2, 4, 20, 20), provider)
    grad = activation((2, 4, *stencil.output_size((20, 20))), provider)
    weight, bias, affine = parameter(x, 4, 9), parameter(x, 4), parameter(x, 2, 4)
    together = [poisoned(tensor) for tensor in (x, weight, bias, affine)]
    alone = [poisoned(tensor) if i == wanted else None for i, tensor in enumerate(together)]
    for found in (together, alone):
        kernels_for(x).depthwise_backward(stencil, grad, x, weight, affine, x, *found)
    assert torch.equal(alone[wanted], together[wanted])


@pytest.mark.parametrize("provider", ["emulated"], indirect=True)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "name", ["3x3", "five branches", "radial", "stride 2", "stride 3", "dilated", "wt", "ht"]
)
def test_common_stencils_are_tiled_and_so_store_no_branch(provider, monkeypatch, layout, name):
    requests = []
    allocate = kernels_for(torch.empty(0)).scratch
    monkeypatch.setattr(
        kernels_for(torch.empty(0)), "scratch", lambda size: requests.append(size) or allocate(size)
    )
    x = activation((2, 4, 4, 24, 24), provider, layout=layout)
    check_moments(STENCILS[name], x, layout, neighbours=False)
    assert 0 < max(requests) < x.numel()
