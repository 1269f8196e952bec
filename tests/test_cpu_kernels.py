"""What is particular to the CPU kernels: instruction sets, threads and memory safety."""

import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pdconv
from pdconv.kernels import REGISTRY
from pdconv.kernels.cpu import CpuKernels, instruction_sets
from pdconv.ops.block import block
from pdconv.ops.dense import Neighbours, dense
from pdconv.ops.depthwise import depthwise
from pdconv.ops.moments import moments
from pdconv.stencil import Stencil

from .gpu.builds import run_sanitized
from .oracle import assert_matches, randomised, relative_error
from .strategies import TOLERANCE, block_cases, clip_cases, image_cases, laid_out, layouts
from .test_oracle import LARGE, SMOOTH

FUZZ_CASES = int(os.environ.get("PDCONV_FUZZ_CASES", "300"))
on_cpu = pytest.mark.parametrize("provider", ["cpu"], indirect=True)


@pytest.fixture(params=instruction_sets())
def instruction_set(request, monkeypatch):
    monkeypatch.setitem(REGISTRY, "cpu", CpuKernels(request.param))
    with pdconv.backend("native"):
        yield


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_every_instruction_set(instruction_set):
    @settings(max_examples=100)
    @given(st.data(), st.booleans(), st.booleans())
    def matches(data, is_depthwise, norm):
        images, clips = (
            cases("cpu", is_depthwise, 24, norm) for cases in (image_cases, clip_cases)
        )
        layer, x = data.draw(images | clips | block_cases("cpu", 24, norm))
        torch.manual_seed(0)
        assert_matches(layer, x, TOLERANCE[x.dtype])

    matches()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_value_is_read_and_rounded_as_pytorch_does(instruction_set, dtype):
    x = torch.arange(1 << 16).to(torch.int16).view(dtype).view(1, 1, 256, 256)
    for factor in (1.0, 1 / 3, 300.7):
        y = depthwise(x, torch.tensor([[factor]]), None, Stencil([(0, 0, 0)]))
        torch.testing.assert_close(
            y, (x.float() * factor).to(dtype), rtol=0, atol=0, equal_nan=True
        )
    for layout in ("planar", "channels_last"):
        for make, shape in [
            *SMOOTH.values(),
            (lambda: pdconv.APDC2d(9, 9, 3, 1, 1, groups=9), (2, 9, 5, 35)),
        ]:
            x = laid_out(torch.randn(shape, dtype=dtype), layout)
            assert_matches(randomised(make()).to(dtype), x, TOLERANCE[dtype])


@on_cpu
@pytest.mark.parametrize(("threads", "layout"), [(3, "planar"), (8, "channels_last")])
@pytest.mark.parametrize("name", LARGE)
def test_any_thread_count_is_right_and_repeats(provider, set_threads, threads, layout, name):
    make, shape = LARGE[name]
    layer, x = randomised(make()).double(), laid_out(torch.randn(shape).double(), layout)

    def run(x):
        set_threads(threads)
        steps = [torch.autograd.grad(layer(x).sin().sum(), (x, *layer.parameters())) for _ in "ab"]
        assert all(map(torch.equal, *steps))
        return steps[0]

    grads = run(x.requires_grad_())
    set_threads(1)
    for ours, alone in zip(
        grads, torch.autograd.grad(layer(x).sin().sum(), (x, *layer.parameters())), strict=True
    ):
        assert relative_error(ours, alone, floor=1.0) < 1e-9


@pytest.mark.parametrize("groups", [1, 16])
def test_a_nan_stays_in_its_window(instruction_set, groups):
    x = torch.randn(1, 16, 20, 20)
    x[:, :, 7, 10] = torch.nan
    spoilt = pdconv.DiffConv2d(16, 16, padding=1, groups=groups)(x).isnan()
    assert spoilt[:, :, 6:9, 9:12].all() and spoilt.sum() == 16 * 9


@st.composite
def stencils(draw, frames, strided, keeps_size):
    """Taps anywhere, even twice or wholly outside the image, with or without a 3x3 among them."""
    near, far = st.integers(-2 * frames, 2 * frames), st.integers(-5, 5)
    taps = draw(st.lists(st.tuples(near, far, far), max_size=12))
    dilation = draw(st.integers(0 if taps else 1, 3))
    if dilation:
        taps = taps * draw(st.booleans())
        taps += [(0, dilation * y, dilation * x) for y in (-1, 0, 1) for x in (-1, 0, 1)]
    if keeps_size or draw(st.booleans()):
        return {"taps": taps}
    steps, shrink = st.integers(1, 3 if strided else 1), st.integers(-3, 1)
    return {
        "taps": taps,
        "stride": draw(st.tuples(steps, steps)),
        "shrink": (0, draw(shrink), draw(shrink)),
    }


@st.composite
def activations(draw, shape, dtype):
    """Any layout, or windows that overlap in memory, starting at any element."""
    offset = draw(st.integers(0, 3))
    if draw(st.integers(0, 4)):
        values = torch.randn(torch.Size(shape).numel() + offset).to(dtype)
        return laid_out(values[offset:].view(shape), draw(layouts))
    strides = [draw(st.integers(0, 7)) for _ in shape]
    return torch.randn(7 * sum(shape) + offset + 1).to(dtype).as_strided(shape, strides, offset)


@on_cpu
@settings(max_examples=FUZZ_CASES)
@given(data=st.data())
def test_fuzzed_operators(provider, data):
    draw = data.draw
    torch.manual_seed(0)
    name = draw(st.sampled_from(["depthwise", "moments", "dense", "block"]))
    clip = name != "block" and draw(st.booleans())
    dtype = draw(st.sampled_from([torch.float64, torch.float64, torch.float32, torch.bfloat16]))
    channels, outputs = draw(st.integers(1, 35)), draw(st.integers(1, 35))
    size = [draw(st.integers(1, 4))] * clip + [draw(st.integers(2, 7)), draw(st.integers(2, 110))]
    x = draw(activations([draw(st.integers(0, 2)), channels, *size], dtype))
    geometry = draw(stencils(clip, name != "dense", name == "block"))
    replicate = clip and min(t for t, _, _ in geometry["taps"]) <= 0 <= max(
        t for t, _, _ in geometry["taps"]
    )
    stencil = Stencil(**geometry, replicate_time=replicate and draw(st.booleans()))
    count, real = len(stencil.taps), torch.promote_types(dtype, torch.float32)
    # A ReLU or a pool would turn a rounding into another gradient.
    exact = dtype == torch.float64
    pool = exact and not clip and min(stencil.output_size(size)) > 1 and not x.stride().count(0)
    fused = Neighbours(
        draw(st.booleans()), exact and draw(st.booleans()), False, draw(st.booleans())
    )
    fused = fused._replace(pool=pool and stencil.span < 4 and draw(st.booleans()))
    shapes, operator = {
        "depthwise": ([(channels, count), (channels,)], lambda *t: depthwise(*t, stencil)),
        "moments": ([(1, channels, count), (2, channels)], lambda *t: moments(*t, stencil)[0]),
        "dense": (
            [(outputs, channels, count), (outputs,)],
            lambda *t: dense(*t, stencil, fused=fused),
        ),
        "block": (
            [(channels, count), (channels,), (2, channels), *[(outputs, channels)] * 2, (outputs,)],
            lambda *t: block(*t, stencil),
        ),
    }[name]
    inputs = [
        t.requires_grad_() for t in (x.detach(), *(torch.randn(s, dtype=real) for s in shapes))
    ]
    wide = [t.detach().double().contiguous().requires_grad_() for t in inputs]
    y = operator(*inputs)
    grad = draw(activations(list(y.shape), y.dtype))
    with pdconv.backend("reference"):
        expected = operator(*wide)
    ours = (y, *torch.autograd.grad(y, inputs, grad))
    theirs = (expected, *torch.autograd.grad(expected, wide, grad.double()))
    for actual, wanted in zip(ours, theirs, strict=True):
        assert relative_error(actual, wanted, floor=1.0) <= TOLERANCE[dtype]


def test_under_asan_and_ubsan():
    selection = "fuzzed or (many_tiles and cpu)"
    run_sanitized("tests/test_cpu_kernels.py", "tests/test_oracle.py", "-k", selection)
