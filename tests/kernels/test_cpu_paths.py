"""A case for each path of each CPU operator, which fails if a threshold sends it elsewhere."""

import re
from pathlib import Path

import pytest
import torch

import pdconv
from pdconv import models
from pdconv.kernels import REGISTRY
from pdconv.kernels.cpu import instruction_sets
from pdconv.ops.dense import Neighbours
from pdconv.ops.dense import dense as dense_stencil
from pdconv.stencil import POINT, Stencil

from ..support import deform_cases
from ..support.operators import SQUARE, on_images
from ..support.oracle import assert_matches, randomised
from ..support.paths import watch_paths
from ..support.random_calls import integers
from ..support.strategies import TOLERANCE, laid_out

PLANAR, INTERLEAVED = "planar", "channels_last"
WITH_RADIAL = ("conv", "central", "angular", "radial")


def depthwise(channels, kind=pdconv.CPDC2d, **options):
    return lambda: kind(channels, channels, padding=1, groups=channels, **options)


def dense(inputs, outputs, **options):
    return lambda: pdconv.DiffConv2d(inputs, outputs, padding=1, **options)


def block(**options):
    return lambda: pdconv.DiffBlock2d(19, 19, **options)


# Operator, path, layer, input and layout. In fp32 each takes its path with vectors of any width.
LAYERS = [
    ("depthwise", "untiled along channels", depthwise(19), (2, 19, 9, 35), INTERLEAVED),
    (
        "depthwise",
        "untiled along channels",
        depthwise(19, pdconv.RPDC2d),
        (2, 19, 9, 35),
        INTERLEAVED,
    ),
    (
        "depthwise",
        "untiled along channels, down the rows",
        depthwise(19),
        (2, 19, 41, 5),
        INTERLEAVED,
    ),
    ("depthwise", "untiled along columns", depthwise(19), (2, 19, 9, 35), PLANAR),
    ("depthwise", "tiled along channels", depthwise(19, stride=2), (2, 19, 9, 35), INTERLEAVED),
    ("depthwise", "tiled along columns", depthwise(1, stride=2), (2, 1, 9, 35), PLANAR),
    (
        "moments",
        "tiled along channels",
        depthwise(19, pdconv.DiffConv2d, norm=True, stride=2),
        (2, 19, 9, 35),
        PLANAR,
    ),
    ("moments", "lags", depthwise(19, pdconv.DiffConv2d, norm=True), (2, 19, 19, 35), PLANAR),
    ("moments", "lags", block(norm=True, branches=WITH_RADIAL), (2, 19, 47, 53), INTERLEAVED),
    (
        "moments",
        "tiled along columns",
        depthwise(1, pdconv.DiffConv2d, norm=True),
        (2, 1, 9, 35),
        PLANAR,
    ),
    ("fold", "rows of taps", dense(14, 19), (2, 14, 3, 5), PLANAR),
    ("dense", "matrix product", dense(14, 19), (2, 14, 9, 35), INTERLEAVED),
    ("dense", "winograd", dense(17, 19), (2, 17, 9, 35), PLANAR),
    ("dense", "winograd in large cells", dense(33, 35), (2, 33, 11, 35), PLANAR),
    ("dense", "wide winograd", dense(161, 163), (3, 161, 7, 11), INTERLEAVED),
    ("dense", "few channels", dense(7, 1), (2, 7, 19, 35), PLANAR),
    ("block", "untiled along channels", block(), (2, 19, 9, 35), INTERLEAVED),
    ("block", "tiled along channels", block(), (2, 19, 9, 35), PLANAR),
    ("pool", "tiled along channels", block(downsample=True), (2, 19, 9, 35), INTERLEAVED),
    ("pool", "tiled along columns", block(downsample=True), (2, 19, 9, 35), PLANAR),
    ("mix", "untiled along channels", dense(5, 19, norm=True), (2, 5, 9, 35), INTERLEAVED),
    ("mix", "untiled along columns", dense(5, 19, norm=True), (2, 5, 9, 35), PLANAR),
]
SHARED_PLANES = "sampled sum in shared planes"
DEFORMABLE = {"sampled product": "grouped", "sampled sum": "depthwise"}
BIAS_ALONE, PLAIN_NORM = "channel sums", "scale and shift"
BF16, INT8 = "bf16 products", "8-bit products"
WINNERS = "winners alone"
STEM, MAPS = "bf16 products, pooled in registers", "rows of maps"
# Odd channels and rows leave a pair half empty.
PAIRED = {
    "block": ("block", block()),
    "shortcut": ("block", lambda: pdconv.DiffBlock2d(19, 24)),
    "whole pairs": ("block", lambda: pdconv.DiffBlock2d(38, 38, WITH_RADIAL)),
    "whole pairs and a shortcut": ("block", lambda: pdconv.DiffBlock2d(38, 70)),
    "square": ("dense", dense(17, 19)),
    "strided": ("dense", dense(17, 19, stride=2)),
    "grouped": ("dense", dense(36, 40, groups=2)),
}


@pytest.fixture(params=instruction_sets())
def taken(request, monkeypatch):
    with pdconv.backend("native"):
        yield watch_paths(monkeypatch, request.param)


def test_every_named_path_has_a_case():
    header = (Path(__file__).parents[2] / "csrc/cpu/paths.h").read_text()
    covered = {case[1] for case in LAYERS} | {*DEFORMABLE, BIAS_ALONE, PLAIN_NORM, BF16, INT8}
    covered |= {WINNERS, SHARED_PLANES, STEM, MAPS}
    assert covered == set(re.findall(r'Path \w+ =\s+"(.+)"', header))


@pytest.mark.parametrize("case", LAYERS, ids=lambda case: f"{case[0]} {case[1]}")
def test_both_passes_take_the_path_and_are_right(taken, case):
    operator, path, make, shape, layout = case
    x = laid_out(torch.randn(shape), layout)
    assert_matches(randomised(make()), x, TOLERANCE[x.dtype])
    assert path in taken[f"{operator}_forward"] & taken[f"{operator}_backward"]


@pytest.mark.parametrize("layout", [PLANAR, INTERLEAVED])
@pytest.mark.parametrize("case", PAIRED)
def test_bf16_is_multiplied_in_bf16_where_the_processor_can(taken, case, layout):
    operator, make = PAIRED[case]
    layer = randomised(make()).bfloat16()
    x = laid_out(torch.randn(2, layer.in_channels, 9, 35).bfloat16(), layout)
    assert_matches(layer, x, TOLERANCE[x.dtype])
    paths = taken[f"{operator}_forward"] & taken[f"{operator}_backward"]
    assert (BF16 in paths) == REGISTRY["cpu"].multiplies_bf16


@pytest.mark.parametrize(
    ("operator", "make"), [("stage", block()), ("narrow_dense", dense(19, 24, stride=2))]
)
def test_folded_layers_multiply_in_8_bits_where_the_processor_can(taken, operator, make):
    layer, x = randomised(make()), torch.randn(2, 19, 9, 35)
    y = pdconv.fold(layer, fused=True, int8=True)(x)
    assert (y - layer(x)).norm() < 0.04 * y.norm()
    assert (INT8 in taken[f"{operator}_forward"]) == REGISTRY["cpu"].multiplies_int8


def test_a_folded_stem_pools_in_registers_where_the_processor_has_pairs(taken):
    layer, x = randomised(pdconv.Fused(dense(3, 19)(), pool=True)), torch.randn(2, 3, 9, 35)
    y = pdconv.fold(layer, fused=True, int8=True)(x)
    assert (y - layer(x)).norm() < 0.02 * y.norm()
    assert (STEM in taken["narrow_dense_forward"]) == REGISTRY["cpu"].multiplies_bf16


@torch.no_grad()
def test_a_folded_decoder_makes_its_maps_in_rows(taken):
    network, x = models.create("stdnet").eval(), torch.randn(1, 3, 2, 19, 35)
    torch.testing.assert_close(pdconv.fold(network, fused=True)(x), network(x))
    assert taken["gate_forward"] == taken["top_down_forward"] == taken["join_forward"] == {MAPS}


# With four lanes, the matrix product wins.
@pytest.mark.parametrize("taken", sorted({*instruction_sets()} - {"baseline"}), indirect=True)
def test_few_channels_take_a_stride(taken):
    x = torch.randn(2, 2, 39, 75)
    assert_matches(randomised(dense(2, 1, stride=2)()), x, TOLERANCE[x.dtype])
    assert "few channels" in taken["dense_forward"] & taken["dense_backward"]


@pytest.mark.parametrize("taken", sorted({*instruction_sets()} - {"baseline"}), indirect=True)
@pytest.mark.parametrize("layout", [PLANAR, INTERLEAVED])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("inputs", "offsets"), [(3, SQUARE), (17, [(-2, 1), (0, 0), (1, 3)])])
def test_a_stem_learns_from_its_winners_alone(taken, layout, dtype, inputs, offsets):
    x = laid_out(integers(2, inputs, 29, 43).to(dtype), layout)
    parameters = [integers(19, inputs, len(offsets)).float(), integers(19).float()]
    grad = laid_out(integers(2, 19, 14, 21).to(dtype), layout)
    neighbours = Neighbours(relu_input=inputs > 3, pool=True)

    def gradients(x, grad, weight, bias):
        leaves = [weight.requires_grad_(), bias.requires_grad_()]
        y = dense_stencil(x, *leaves, Stencil(on_images(offsets)), None, neighbours)
        return [each.double() for each in torch.autograd.grad(y, leaves, grad)]

    with pdconv.backend("reference"):
        exact = gradients(*[each.double() for each in (x, grad, *parameters)])
    assert all(map(torch.equal, gradients(x, grad, *parameters), exact))
    assert taken["dense_backward"] == {WINNERS}


@pytest.mark.parametrize("relu_input", [False, True])
@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(38, 70, 1), (19, 33, 1), (36, 40, 2)])
def test_a_1x1_reads_its_bf16_gradient_in_place(taken, relu_input, inputs, outputs, groups):
    x = laid_out(integers(2, inputs, 23, 35).bfloat16(), INTERLEAVED)
    parameters = [integers(outputs, inputs // groups, 1).float(), integers(outputs).float()]
    grad = laid_out(integers(2, outputs, 23, 35).bfloat16(), INTERLEAVED)

    def gradients(grad, *tensors):
        leaves = [each.requires_grad_() for each in tensors]
        y = dense_stencil(*leaves, POINT, None, Neighbours(relu_input))
        return [each.double() for each in torch.autograd.grad(y, leaves, grad)]

    with pdconv.backend("reference"):
        exact = gradients(*[each.double() for each in (grad, x, *parameters)])
    assert all(map(torch.equal, gradients(grad, x, *parameters), exact))
    assert (BF16 in taken["dense_backward"]) == REGISTRY["cpu"].multiplies_bf16


@pytest.mark.parametrize("size", [(9, 175), (41, 5)], ids=["wide", "tall"])
def test_two_grids_round_a_16_bit_gradient_once(taken, size):
    layer = pdconv.RPDC2d(19, 19, padding=1, groups=19)
    x = laid_out(torch.randn(2, 19, *size).bfloat16(), INTERLEAVED).requires_grad_()
    grad = (100 + torch.randn_like(x)).detach()  # of which each grid's share nearly cancels
    with torch.autocast("cpu", torch.bfloat16):
        (found,) = torch.autograd.grad(layer(x), x, grad)
    assert {path[:7] for path in taken["depthwise_backward"]} == {"untiled"}
    x = x.double()
    (exact,) = torch.autograd.grad(layer.double()(x), x, grad.double())
    torch.testing.assert_close(found.double(), exact, rtol=2**-8, atol=1e-3)


@pytest.mark.parametrize("path", DEFORMABLE)
def test_deformable_paths(taken, path):
    case = deform_cases.KINDS[DEFORMABLE[path]]
    arguments = (*case.tensors(), case.window)
    deform_cases.assert_near(deform_cases.ours(*arguments), deform_cases.plain(*arguments))
    operator = "aggregate" if path == "sampled sum" else "deform"
    assert taken[f"{operator}_forward"] == taken[f"{operator}_backward"] == {path}


def test_threads_share_a_lone_deformable_plane(taken, set_threads):
    set_threads(3)
    case = deform_cases.Case(1, 83, 83, (20, 21), groups=83)
    arguments = (*case.tensors(), case.window)
    deform_cases.assert_near(deform_cases.ours(*arguments), deform_cases.plain(*arguments))
    assert taken["aggregate_forward"] == taken["aggregate_backward"] == {SHARED_PLANES}


@pytest.mark.parametrize("layout", deform_cases.LAYOUTS[:2])
@pytest.mark.parametrize(
    ("channels", "outputs", "groups", "offset_groups"),
    [(6, 20, 1, 1), (36, 20, 2, 3), (150, 20, 1, 1), (9, 20, 1, 1), (37, 53, 1, 1), (81, 9, 1, 1)],
)
def test_deformable_products_in_bf16(taken, layout, channels, outputs, groups, offset_groups):
    case = deform_cases.Case(2, channels, outputs, (9, 13), (3, 2), groups, offset_groups)
    arguments = (*deform_cases.arranged(case, layout, torch.bfloat16), case.window)
    expected = deform_cases.plain(*arguments)
    deform_cases.assert_near(deform_cases.ours(*arguments), expected, TOLERANCE[torch.bfloat16])
    paths = taken["deform_forward"] & taken["deform_backward"]
    assert (BF16 in paths) == REGISTRY["cpu"].multiplies_bf16


@pytest.mark.parametrize(("operator", "groups"), [("depthwise", 19), ("dense", 1)])
def test_a_bias_alone_takes_channel_sums(taken, operator, groups):
    layer = pdconv.CPDC2d(19, 19, stride=2, groups=groups).requires_grad_(False)
    layer.bias.requires_grad_()
    y = layer(torch.randn(2, 19, 9, 35))
    grad = torch.randn_like(y)
    y.backward(grad)
    torch.testing.assert_close(layer.bias.grad, grad.sum((0, 2, 3)))
    assert taken[f"{operator}_backward"] == {BIAS_ALONE}


@pytest.mark.parametrize("layout", [PLANAR, INTERLEAVED])
def test_a_plain_norm_takes_a_scale_and_shift(taken, layout):
    x = laid_out(torch.randn(2, 5, 9, 99), layout)
    layer = randomised(dense(5, 6, norm=True)())
    layer.norms[0].momentum = None  # which keeps it from the mix
    assert_matches(layer, x, TOLERANCE[x.dtype])
    assert taken["moments_backward"] == {PLAIN_NORM}


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("offsets", "ours"),
    [
        (SQUARE, True),
        ([(0, x) for x in range(-4, 5)], False),
        ([(y, 2 * x) for y, x in SQUARE], False),
    ],
    ids=["square", "line", "oblong"],
)
def test_only_winograd_keeps_a_wide_bf16_layer_from_pytorch(monkeypatch, compiled, offsets, ours):
    taken = watch_paths(monkeypatch)
    monkeypatch.setattr(REGISTRY["cpu"], "_only_vendor_has_bf16", True)
    monkeypatch.setattr(REGISTRY["cpu"], "_vendor_has_amx", False)
    stencil = Stencil(on_images(offsets))

    def run(x, weight):
        return dense_stencil(x, weight, None, stencil)

    if compiled:
        torch.compiler.reset()
        run = torch.compile(run, backend="aot_eager", fullgraph=True, dynamic=True)
    run(torch.randn(1, 64, 16, 18).bfloat16(), torch.randn(64, 64, 9))
    assert bool(taken["dense_forward"]) == ours
