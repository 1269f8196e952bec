"""The mix of stored branches, against one `nn.BatchNorm2d` for each."""

import copy
from dataclasses import fields

import pytest
import torch
from torch import nn

import pdconv
from pdconv.dcr.norms import read_norms
from pdconv.kernels.cpu import instruction_sets
from pdconv.ops.mix import Mix
from pdconv.ops.routing import run

from ..support.operators import FLOATS, activation, assert_close
from ..support.oracle import assert_matches, randomised
from ..support.paths import watch_paths

OWNERS = (2, 0, 1, 2, 1, 2)
each_layout = pytest.mark.parametrize("interleaved", [False, True], ids=["planar", "interleaved"])


def arguments(shape, interleaved, dtype=torch.float64, owners=OWNERS):
    """The stored tensors, and norms of which the second is frozen."""
    batch, channels, *size = shape
    layout = "interleaved" if interleaved else "planar"
    widths = [channels * owners.count(index) for index in sorted(set(owners))]
    stored = [activation((batch, width, *size), "cpu", dtype, layout, mean=1) for width in widths]
    norms = randomised(nn.ModuleList([nn.BatchNorm2d(channels) for _ in owners]))
    norms[1].eval()
    return [z.requires_grad_() for z in stored], norms.to(torch.promote_types(dtype, torch.float32))


def call_of(stored, norms, interleaved, owners=OWNERS):
    held = read_norms(norms)
    settings = (owners, interleaved, held.frozen, held.eps, held.momenta)
    return Mix(stored, None, None, *held[:5], *settings)


def literal(stored, norms, interleaved):
    total = 0
    for b, owner in enumerate(OWNERS):
        rank, count, z = OWNERS[:b].count(owner), OWNERS.count(owner), stored[owner]
        total = total + norms[b](z.chunk(count, 1)[rank] if interleaved else z[:, rank::count])
    return total


def step(y, stored, norms, grad):
    grads = torch.autograd.grad(y, [*stored, *norms.parameters()], grad.to(y.dtype))
    return [y.detach(), *grads, *[x for x in norms.buffers() if x.is_floating_point()]]


def assert_mix_is_right(shape, interleaved, dtype):
    stored, norms = arguments(shape, interleaved, dtype)
    exact = ([z.detach().double().requires_grad_() for z in stored], copy.deepcopy(norms).double())
    grad = torch.randn(shape).to(dtype)
    results = step(run(call_of(stored, norms, interleaved))[0], stored, norms, grad)
    assert_close(results, step(literal(*exact, interleaved), *exact, grad))
    assert [int(norm.num_batches_tracked) for norm in norms] == [1, 0, 1, 1, 1, 1]


@each_layout
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_every_instruction_set(monkeypatch, instruction_set, dtype, interleaved):
    taken = watch_paths(monkeypatch, instruction_set)
    assert_mix_is_right((2, 19, 5, 7), interleaved, dtype)
    path = "untiled along channels" if interleaved else "untiled along columns"
    assert taken["mix_forward"] == taken["mix_backward"] == {path}


@each_layout
@pytest.mark.parametrize("provider", ["cpu"], indirect=True)
@pytest.mark.parametrize("shape", [(2, 17, 47, 49), (9, 1, 3, 1), (9, 3, 1, 1)], ids=str)
def test_long_planes_across_threads_and_lone_values(provider, set_threads, shape, interleaved):
    set_threads(3)
    assert_mix_is_right(shape, interleaved, torch.float64)


@each_layout
def test_the_pytorch_form(interleaved):
    with pdconv.backend("reference"):
        assert_mix_is_right((2, 3, 4, 5), interleaved, torch.float64)


@each_layout
def test_second_derivatives_and_opcheck(interleaved):
    stored, norms = arguments((2, 2, 2, 3), interleaved)

    def function(*tensors):
        return run(call_of(tensors, norms, interleaved))[0]

    assert torch.autograd.gradgradcheck(function, stored, fast_mode=True)
    call = call_of([z.detach() for z in stored], norms.requires_grad_(False), interleaved)
    values = [getattr(call, field.name) for field in fields(call)]
    checks = ("test_schema", "test_faketensor")
    results = torch.library.opcheck(torch.ops.pdconv.mix, values, test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


def test_tensors_that_the_kernels_would_misread_are_refused():
    stored, norms = arguments((2, 3, 4, 5), False)
    for tensors, owners, message in [
        ([*stored[:2], stored[2][:, 1:]], OWNERS, "stored must have shape"),
        ([*stored[:2], stored[2].mT.contiguous().mT], OWNERS, "must be dense"),
        (stored, (*OWNERS[:-1], 3), "owners must name"),
    ]:
        with pytest.raises(ValueError, match=message):
            run(call_of(tensors, norms, False, owners))


@pytest.mark.parametrize(("padding", "mixes"), [(1, True), (0, False), (2, False)])
def test_repvgg_is_one_autograd_node_unless_its_identity_changes_the_size(padding, mixes):
    names = ("conv", "1x1", "identity")
    layer = pdconv.DiffConv2d(4, 4, padding=padding, branches=names, norm=True)
    layer, x = randomised(layer).double(), torch.randn(2, 4, 5, 6).double()
    assert_matches(layer, x, 1e-10)
    node = layer(x).grad_fn
    sources = {type(source).__name__ for source, _ in node.next_functions if source}
    assert ("mix" in node.name() and sources == {"AccumulateGrad"}) == mixes
