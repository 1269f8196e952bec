"""What is particular to the CPU kernels: instruction sets and threads."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pdconv
from pdconv.kernels import REGISTRY
from pdconv.kernels.cpu import CpuKernels, instruction_sets
from pdconv.ops.depthwise import depthwise
from pdconv.stencil import Stencil

from ..layers.test_oracle import LARGE, SMOOTH
from ..support.oracle import assert_matches, randomised, relative_error
from ..support.paths import watch_paths
from ..support.strategies import TOLERANCE, block_cases, clip_cases, image_cases, laid_out

on_cpu = pytest.mark.parametrize("provider", ["cpu"], indirect=True)
# The large cases that are there for a path, with its operator.
MEANT_FOR = {
    **{name: ("dense", "winograd") for name in LARGE if name.startswith("winograd")},
    **dict.fromkeys(("dense", "dense_strided", "stem"), ("dense", "matrix product")),
    **dict.fromkeys(("depthwise", "dilated", "wide", "tall"), ("depthwise", "untiled")),
    **dict.fromkeys(("strided", "long_wt"), ("depthwise", "tiled along channels")),
}
# These have too many channels for narrower vectors of fp64.
if instruction_sets()[:1] == ["avx512"]:
    MEANT_FOR |= {
        **dict.fromkeys(("one_output", "few_channels_grouped"), ("dense", "few channels")),
        "few_channels": ("depthwise", "tiled along columns"),
        "long_rows": ("moments", "tiled along columns"),
    }


@pytest.fixture(params=instruction_sets())
def instruction_set(request, monkeypatch):
    monkeypatch.setitem(REGISTRY, "cpu", CpuKernels(request.param))
    with pdconv.backend("native"):
        yield request.param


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
def test_any_thread_count_is_right_and_repeats(
    provider, monkeypatch, set_threads, threads, layout, name
):
    make, shape = LARGE[name]
    taken = watch_paths(monkeypatch)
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
    if name in MEANT_FOR:
        operator, path = MEANT_FOR[name]
        for entry in (f"{operator}_forward", f"{operator}_backward"):
            assert any(other.startswith(path) for other in taken[entry]), taken


@pytest.mark.parametrize(
    ("groups", "entry", "path"),
    [(1, "dense_forward", "winograd"), (16, "depthwise_forward", "untiled along columns")],
)
def test_a_nan_stays_in_its_window(instruction_set, monkeypatch, groups, entry, path):
    taken = watch_paths(monkeypatch, instruction_set)
    x = torch.randn(1, 16, 20, 20)
    x[:, :, 7, 10] = torch.nan
    spoilt = pdconv.CPDC2d(16, 16, padding=1, groups=groups)(x).isnan()
    assert spoilt[:, :, 6:9, 9:12].all() and spoilt.sum() == 16 * 9
    assert path in taken[entry]
