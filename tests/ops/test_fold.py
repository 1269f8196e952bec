"""The fold's kernels against its PyTorch form in fp64. The layers' tests have the oracle."""

import copy
from itertools import product

import pytest
import torch
from torch import nn

import pdconv
from pdconv.dcr.norms import read_norms
from pdconv.ops import journal
from pdconv.ops.fold import APART, STENCIL, Fold
from pdconv.ops.routing import run

from ..support.oracle import randomised

SHAPES = [(3, 3), (2,), (1, 5), (19,), (3, 1)]


def strided(x):
    return torch.stack((x, x * torch.nan), -1)[..., 0]


def fold_once(norms, tensors, form):
    """The results, the gradients and the running statistics."""
    matrix, logits, bias, statistics, *weights = tensors
    if norms:
        results = read_norms(norms).fold(form, matrix, weights, logits, bias, statistics, 7)
    else:
        leading = (matrix, None if form == APART else logits, None, None, None)
        results = run(Fold(*leading, weights, *[()] * 5, form, len(weights[0]), 0, 0, (), ()))
    sources = [x for x in (*tensors, *norms.parameters()) if x.requires_grad]
    loss = sum(y.sin().sum() for y in results)
    return [*results, *torch.autograd.grad(loss, sources, materialize_grads=True), *norms.buffers()]


@pytest.mark.parametrize(("outputs", "inputs", "taps"), [(1, 1, 1), (37, 1, 17), (5, 70, 9)])
@pytest.mark.parametrize(("form", "norm"), [(APART, 0), (STENCIL, 0), (STENCIL, 1)])
def test_any_shapes_layouts_and_norms(provider, set_threads, outputs, inputs, taps, form, norm):
    set_threads(3)
    for dtype, layout in product((torch.float32, torch.float64), ("dense", "awkward")):
        norms = nn.ModuleList()
        for b in range(len(SHAPES) * norm):
            settings = {"eps": 0.1**b, "momentum": 0.2 * b, "affine": b != 2}
            norms.append(
                nn.BatchNorm2d(outputs, track_running_stats=b != 3, **settings).train(b != 1)
            )
        norms = randomised(nn.ModuleDict({"norm": norms})).norm.double()
        weights = [torch.randn(outputs, inputs, *shape) for shape in SHAPES]
        rows = sum(weight[0, 0].numel() for weight in weights)
        given = [torch.randn(len(SHAPES)), torch.randn(outputs), torch.rand(2, 5, outputs) + 0.5]
        exact = [torch.randn(rows, taps).double() / 8]
        exact += [x.double().requires_grad_() for x in (*given, *weights)]
        placed = [x.detach().to(provider, dtype) for x in exact]
        if layout == "awkward":
            placed = [strided(x) for x in placed]
            placed[4] = placed[4].contiguous(memory_format=torch.channels_last)
        placed[1:] = [x.requires_grad_() for x in placed[1:]]
        with journal.recording() as entries:
            actual = fold_once(copy.deepcopy(norms).to(provider, dtype), placed, form)
        assert [entry.native for entry in entries] == [True]
        with pdconv.backend("reference"):
            expected = fold_once(norms, exact, form)
        for ours, theirs in zip(actual, expected, strict=True):
            limit = 3000 * torch.finfo(dtype).eps * max(theirs.abs().max().item(), 1)
            torch.testing.assert_close(ours.cpu().to(theirs.dtype), theirs, rtol=0, atol=limit)


def test_a_frozen_norms_gradient_is_by_the_statistics_that_it_used():
    layer, x = randomised(pdconv.DiffConv2d(3, 3, groups=3, norm=True)), torch.randn(2, 3, 6, 6)
    expected = torch.autograd.grad(layer.eval()(x).sin().sum(), list(layer.parameters()))
    for create_graph in (False, True):
        twin = copy.deepcopy(layer)
        loss = twin.eval()(x).sin().sum()
        twin.train()(x * 9)
        actual = torch.autograd.grad(loss, list(twin.parameters()), create_graph=create_graph)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_opcheck():
    vectors = [[torch.rand(4), torch.rand(4)] for _ in range(4)]
    tensors = (torch.randn(18, 9), torch.randn(2), None, torch.rand(2, 2, 4), None)
    weights, steps = [torch.randn(4, 3, 3, 3) for _ in range(2)], [torch.tensor(0), None]
    arguments = (*tensors, weights, *vectors, steps, STENCIL, 4, 2, 7, [0.1, 0.1], [0.1, 0.1])
    checks = ("test_schema", "test_faketensor")  # compilers are given the stock form
    results = torch.library.opcheck(torch.ops.pdconv.fold, arguments, test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}
