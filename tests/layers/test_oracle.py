"""Every layer on every set of kernels against the literal fp64 oracle."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pdconv

from ..support.oracle import assert_matches, randomised
from ..support.strategies import (
    NAMES,
    TOLERANCE,
    block_cases,
    clip_cases,
    has_general_dense,
    image_cases,
    laid_out,
    repvgg_cases,
    volume_cases,
)

kinds = pytest.mark.parametrize("depthwise", [True, False], ids=["depthwise", "dense"])
norms = pytest.mark.parametrize("norm", [False, True], ids=["plain", "norm"])
both_layouts = pytest.mark.parametrize("layout", ["planar", "channels_last"])
real_kernels = pytest.mark.parametrize(
    "provider", ["cpu", "cuda"][: 1 + torch.cuda.is_available()], indirect=True
)


@pytest.fixture
def check(request):
    """Runs the cases of `make_cases(most)`: fewer and smaller ones where a GPU is emulated."""
    emulated, on_gpu = ("emulated" in request.node.name), ("cuda" in request.node.name)

    def run(make_cases, slow=False):
        @settings(max_examples=(3 if slow else 12) if emulated else 8 if slow and on_gpu else 60)
        @given(make_cases(10 if emulated else 40), st.sampled_from([False, False, False, True]))
        def matches(case, frozen):
            layer, x = case
            torch.manual_seed(0)
            assert_matches(layer.train(not frozen), x, TOLERANCE[x.dtype])

        matches()

    return run


@kinds
@norms
def test_image_layers(provider, check, depthwise, norm):
    check(lambda most: image_cases(provider, depthwise, most, norm), slow=not depthwise)


@kinds
@norms
def test_clip_layers(provider, check, depthwise, norm):
    check(lambda most: clip_cases(provider, depthwise, most, norm), slow=not depthwise)


@kinds
def test_volume_layers(provider, check, depthwise):
    check(lambda most: volume_cases(provider, depthwise, most // 2), slow=True)


@kinds
@norms
def test_repvggs_branches(provider, check, depthwise, norm):
    check(lambda most: repvgg_cases(provider, depthwise, most, norm), slow=not depthwise or norm)


@norms
def test_blocks(provider, check, norm):
    check(lambda most: block_cases(provider, most, norm), slow=True)


@kinds
@norms
def test_reference_backend(check, depthwise, norm):
    with pdconv.backend("reference"):
        check(
            lambda _: (
                image_cases("cpu", depthwise, 6, norm, stride=(2, 1))
                | clip_cases("cpu", depthwise, 6, norm)
                | block_cases("cpu", 6, norm)
            )
        )


@both_layouts
@norms
@pytest.mark.parametrize("channels", [(4, 6, 2), (3, 6, 3)], ids=["grouped", "multiplier"])
def test_groups_between_dense_and_depthwise(layout, norm, channels):
    inputs, outputs, groups = channels
    layer = pdconv.DiffConv2d(inputs, outputs, stride=2, groups=groups, branches=NAMES, norm=norm)
    x = laid_out(torch.randn(1, inputs, 9, 8).double(), layout)
    y = assert_matches(randomised(layer).double(), x, 1e-9)
    assert y.stride() == laid_out(torch.empty(y.shape), layout).stride()


LARGE = {
    "depthwise": (
        lambda: pdconv.DiffConv2d(37, 37, 3, 1, 1, groups=37, branches=NAMES, norm=True),
        (1, 37, 67, 131),
    ),
    "long_rows": (lambda: pdconv.DiffConv2d(2, 2, 3, 1, 1, groups=2, norm=True), (1, 2, 9, 5003)),
    "strided": (lambda: pdconv.DiffConv2d(19, 19, 3, 2, 1, groups=19, norm=True), (1, 19, 93, 141)),
    "dilated": (
        lambda: pdconv.DiffConv2d(5, 5, 3, 1, 18, 18, groups=5, norm=True),
        (1, 5, 65, 131),
    ),
    "wide": (lambda: pdconv.APDC2d(301, 301, padding=1, groups=301), (1, 301, 23, 21)),
    "dense": (lambda: pdconv.RPDC2d(21, 70, padding=3, dilation=2), (1, 21, 47, 75)),
    "stem": (lambda: pdconv.Fused(pdconv.DiffConv2d(3, 60, padding=1), pool=True), (1, 3, 61, 135)),
    "rectified": (
        lambda: pdconv.Fused(pdconv.CPDC2d(9, 9, padding=1), relu=True, residual=True),
        (1, 9, 61, 75),
    ),
    "winograd": (
        lambda: pdconv.Fused(pdconv.APDC2d(35, 35, padding=1), relu=True, residual=True),
        (2, 35, 31, 45),
    ),
    "winograd_padded": (lambda: pdconv.DiffConv2d(70, 83, padding=(0, 3)), (1, 70, 29, 22)),
    "winograd_dilated": (lambda: pdconv.CPDC2d(17, 24, padding=3, dilation=3), (1, 17, 47, 63)),
    "winograd_wt": (lambda: pdconv.STDC3d(33, 40, "wt"), (1, 33, 5, 9, 27)),
    "winograd_grouped": (lambda: pdconv.CPDC2d(51, 210, padding=1, groups=3), (1, 51, 23, 29)),
    "dense_strided": (lambda: pdconv.RPDC2d(22, 70, 3, (2, 3), 1, groups=2), (1, 22, 87, 95)),
    "one_output": (
        lambda: pdconv.Fused(pdconv.CPDC2d(37, 1, padding=1), relu=True),
        (1, 37, 61, 75),
    ),
    "few_channels_grouped": (lambda: pdconv.STDC3d(21, 14, groups=7), (1, 21, 4, 31, 45)),
    "few_channels": (lambda: pdconv.RPDC2d(3, 3, 3, 2, 1, groups=3), (1, 3, 93, 141)),
    "tall": (lambda: pdconv.APDC2d(19, 19, padding=2, dilation=2, groups=19), (1, 19, 301, 9)),
    "long_wt": (lambda: pdconv.STDC3d(5, 5, "wt", NAMES, groups=5, norm=True), (1, 5, 61, 3, 150)),
    "long_ht": (lambda: pdconv.STDC3d(18, 7, "ht", norm=True), (1, 18, 21, 19, 23)),
    "block": (lambda: pdconv.DiffBlock2d(60, 60, NAMES, norm=True), (1, 60, 45, 71)),
    "down": (lambda: pdconv.DiffBlock2d(70, 130, downsample=True), (1, 70, 67, 83)),
}


@real_kernels
@both_layouts
@pytest.mark.parametrize("name", LARGE)
def test_inputs_of_many_tiles(provider, layout, name):
    make, shape = LARGE[name]
    x = laid_out(torch.randn(shape, dtype=torch.float64, device=provider), layout)
    on_vendor = name.endswith(("_grouped", "_strided")) and not has_general_dense(provider)
    with pdconv.backend("auto" if on_vendor else "native"):
        assert_matches(randomised(make()).to(x), x, 1e-9)


SMOOTH = {
    "depthwise": (
        lambda **k: pdconv.DiffConv2d(19, 19, 3, 1, 1, groups=19, branches=NAMES, **k),
        (2, 19, 5, 35),
    ),
    "dense": (lambda **k: pdconv.DiffConv2d(5, 19, padding=1, **k), (2, 5, 5, 19)),
    "clip": (lambda **k: pdconv.STDC3d(6, 6, groups=6, **k), (1, 6, 3, 4, 9)),
}


@both_layouts
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", SMOOTH)
def test_16_bit_types(provider, layout, dtype, name):
    make, shape = SMOOTH[name]
    x = laid_out(torch.randn(shape, dtype=dtype, device=provider), layout)
    assert assert_matches(randomised(make()).to(x), x, TOLERANCE[dtype]).dtype == dtype


@real_kernels
@both_layouts
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_block_in_narrow_types(provider, layout, dtype):
    x = laid_out(torch.randn(2, 20, 14, 23, dtype=dtype, device=provider), layout)
    layer = randomised(pdconv.DiffBlock2d(20, 36, NAMES, downsample=True, norm=True)).to(x)
    # On a GPU the hidden values are rounded too, and a few change sign at the ReLU.
    assert_matches(layer, x, TOLERANCE[dtype] * (1 if provider.type == "cpu" else 5))


@both_layouts
@pytest.mark.parametrize("name", SMOOTH)
def test_a_large_mean_leaves_the_statistics_their_digits(provider, layout, name):
    make, shape = SMOOTH[name]
    layer = randomised(make(norm=True)).to(provider)
    if hasattr(layer, "padding"):
        layer.padding_mode = "replicate"  # a border of zeros would swamp the variance
    assert_matches(layer, laid_out(100 + torch.randn(shape, device=provider), layout), 2e-3)


@real_kernels
@both_layouts
def test_block_with_a_large_mean(provider, layout):
    layer = randomised(pdconv.DiffBlock2d(7, 7, NAMES, norm=True)).to(provider)
    assert_matches(layer, laid_out(100 + torch.randn(2, 7, 9, 37, device=provider), layout), 2e-3)
