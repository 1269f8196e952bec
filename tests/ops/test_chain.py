"""A layer replayed as one chain gives what its calls give one by one."""

import copy

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import pdconv
from pdconv.dcr import branches
from pdconv.kernels import REGISTRY
from pdconv.ops import routing

from ..support.layers import DIFFERENCE_LAYERS, made, step
from ..support.oracle import assert_matches, randomised


def nodes(y):
    found, waiting = set(), [y.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and not hasattr(node, "variable"):
            found.add(node)
            waiting += [following for following, _ in node.next_functions]
    return sorted(node.name() for node in found)


@pytest.mark.parametrize("name", DIFFERENCE_LAYERS)
def test_a_chain_is_its_calls_bit_for_bit(name, monkeypatch):
    layer, x = made(name), torch.randn(DIFFERENCE_LAYERS[name][1], dtype=torch.float64)
    twin = copy.deepcopy(layer)
    chained = [[y.clone() for y in step(layer, x)] for _ in range(2)]
    monkeypatch.setattr(branches, "run_together", lambda name, inputs, calls: calls())
    apart = [[y.clone() for y in step(twin, x)] for _ in range(2)]
    torch.testing.assert_close(chained, apart, rtol=0, atol=0)


def test_a_block_with_norms_is_one_node():
    y = pdconv.DiffBlock2d(8, 8, norm=True)(torch.randn(2, 8, 5, 5))
    assert nodes(y) == ["pdconv_blockBackward"]


def test_layers_of_one_description_share_a_chain_but_no_tensor():
    x = torch.randn(2, 6, 5, 5).double()
    tied, *others = [randomised(pdconv.DiffBlock2d(6, 6, norm=True)).double() for _ in range(3)]
    tied.depthwise.weights[1] = tied.depthwise.weights[0]
    tied.depthwise.norms[2] = tied.depthwise.norms[1]
    for layer in (tied, *others, tied):
        layer.zero_grad()
        assert_matches(layer, x, 1e-10)


def test_a_counter_around_the_backward_alone_sees_it():
    y = pdconv.DiffBlock2d(8, 8)(torch.randn(1, 8, 5, 5, requires_grad=True))
    with FlopCounterMode(display=False) as counter:
        y.sum().backward()
    assert counter.get_total_flops() == 4 * y.numel() * (9 + 8)


def test_ever_new_sizes_keep_few_routes(monkeypatch):
    monkeypatch.setattr(routing, "MAX_ROUTES", 8)
    layer = pdconv.CPDC2d(1, 2)
    for width in range(3, 30):
        assert layer(torch.ones(1, 1, 3, width)).shape == (1, 2, 1, width - 2)
        assert len(routing._routes) <= 8


@torch.no_grad()
def test_a_chain_may_end_in_pytorch(monkeypatch):
    monkeypatch.setattr(routing, "_routes", {})
    monkeypatch.setattr(REGISTRY["cpu"], "beats_vendor", lambda *arguments: False)
    layers = [randomised(pdconv.CPDC2d(6, 7)).double() for _ in range(2)]
    x = torch.randn(2, 6, 5, 5).double()
    with pdconv.backend("native"):
        expected = [layer(x) for layer in layers]
    torch.testing.assert_close([layer(x) for layer in layers], expected)
    assert [route for route in routing._routes.values() if route.chain and route.chain.ending]
    assert [choice.operator for choice in pdconv.explain(layers[0], x)][-1] == "dense"
