"""Derivatives of every order and kind, the operators' registration, compilation and autocast."""

import copy

import pytest
import torch
from torch.func import functional_call
from torch.utils.flop_counter import FlopCounterMode

import pdconv
from pdconv import functional
from pdconv.plan import clip_plan, image_plan

from ..support.layers import DIFFERENCE_LAYERS
from ..support.oracle import assert_matches, forward, randomised, relative_error
from ..support.strategies import NAMES, laid_out


@pytest.fixture(params=DIFFERENCE_LAYERS)
def case(request):
    make, shape = DIFFERENCE_LAYERS[request.param]
    return randomised(make()).double(), torch.randn(shape, dtype=torch.float64, requires_grad=True)


def as_function(layer):
    names = [name for name, _ in layer.named_parameters()]
    return lambda x, *values: functional_call(layer, dict(zip(names, values, strict=True)), x)


def test_first_and_second_derivatives(case):
    layer, x = case
    inputs = (x, *layer.parameters())
    with pdconv.backend("native"):
        assert torch.autograd.gradcheck(as_function(layer), inputs, check_batched_grad=True)
        assert torch.autograd.gradgradcheck(as_function(layer), inputs, fast_mode=True)


def test_a_gradient_that_is_differentiable_is_the_same_gradient(case):
    layer, x = case
    loss, inputs = layer(x).sin().sum(), (x, *layer.parameters())
    expected = torch.autograd.grad(loss, inputs, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, inputs, create_graph=True), expected)


def test_each_gradient_alone(case):
    layer, x = case
    inputs = (x, *layer.parameters())
    expected = torch.autograd.grad(forward(layer, x).sin().sum(), inputs)
    for wanted, grad in zip(inputs, expected, strict=True):
        for tensor in inputs:
            tensor.requires_grad_(tensor is wanted)
        torch.testing.assert_close(torch.autograd.grad(layer(x).sin().sum(), wanted)[0], grad)


def test_function_transforms(case):
    layer, x = case
    layer, tangent = layer.eval(), torch.randn_like(x)
    for transform in (
        lambda f: torch.func.grad(lambda v: f(v).sin().sum())(x),
        lambda f: torch.func.jvp(f, (x,), (tangent,)),
        lambda f: torch.func.vmap(f)(torch.stack((x, tangent))),
    ):
        torch.testing.assert_close(transform(layer), transform(lambda v: forward(layer, v)))
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, tangent)
        unpack = torch.autograd.forward_ad.unpack_dual
        torch.testing.assert_close(unpack(layer(dual)), unpack(forward(layer, dual)))


def test_tensors_whose_values_are_not_in_their_memory(case):
    layer, x = case

    def penalty(run):
        (grad,) = torch.autograd.grad(run(x).abs().sum(), x, create_graph=True)
        return grad.square().sum()

    for loss in (
        penalty,
        lambda run: run(x).sgn().sum(),
        lambda run: (torch.complex(run(x).detach(), run(x)).conj() * (1 + 2j)).real.sum(),
        lambda run: run(torch.complex(x, x).conj().imag).sin().sum(),
    ):
        grads = [
            torch.autograd.grad(loss(run), list(layer.parameters()), materialize_grads=True)
            for run in (layer, lambda v: forward(layer, v))
        ]
        torch.testing.assert_close(*grads)


def test_outputs_may_be_changed_in_place(case):
    layer, x = case
    (actual,) = torch.autograd.grad(layer(x).relu_().sum(), x)
    torch.testing.assert_close(actual, torch.autograd.grad(forward(layer, x).relu().sum(), x)[0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(case, dtype):
    layer, x = case
    expected = forward(copy.deepcopy(layer), x)
    with torch.autocast("cpu", dtype):
        y = layer.float()(x.float())
        y.float().square().sum().backward()
    assert y.dtype == dtype
    assert relative_error(y, expected) < 4 * torch.finfo(dtype).eps
    assert all(
        p.grad.dtype == torch.float32 and p.grad.isfinite().all() for p in layer.parameters()
    )


def compiled_for_any_size(function, backend):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=True, backend=backend)


@pytest.mark.parametrize("chosen", ["native", "reference"])
def test_one_compiled_graph_serves_every_size(case, chosen):
    layer, x = case
    compiled = compiled_for_any_size(layer, "aot_eager")
    with pdconv.backend(chosen):
        for growth in (4, 7) if chosen == "native" else (4,):
            shape = [n + (axis != 1) * growth * (axis + 1) for axis, n in enumerate(x.shape)]
            with torch.compiler.set_stance("fail_on_recompile" if growth == 7 else "default"):
                assert_matches(layer, torch.randn(shape).double(), 1e-9, run=compiled)
            layer.zero_grad()


def test_inductor():
    layer = randomised(pdconv.DiffBlock2d(4, 6, downsample=True, norm=True))
    x = laid_out(torch.randn(2, 4, 9, 10), "channels_last")
    assert_matches(layer, x, 1e-4, run=compiled_for_any_size(layer, "inductor"))


def test_plain_pytorch_compiles_for_one_size():
    layer = randomised(pdconv.DiffBlock2d(4, 6, norm=True))
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=False, backend="eager")
    with pdconv.backend("reference"):
        assert_matches(layer, torch.randn(2, 4, 9, 10), 1e-4, run=compiled)


def test_functions_compile():
    def function(x, weight, stride):
        y = functional.cpdc2d(x, weight, None, stride, 1, theta=0.7)
        y = functional.diff_conv2d(y, [weight] * 2, padding="same", branches=["conv", "radial"])
        return functional.astdc3d(y.unsqueeze(2), weight, plane="ht")

    compiled = compiled_for_any_size(function, "aot_eager")
    for stride in (1, 2):
        arguments = (torch.randn(2, 4, 9, 10).double(), torch.randn(4, 4, 3, 3).double(), stride)
        torch.testing.assert_close(compiled(*arguments), function(*arguments))


@pytest.mark.parametrize("strict", [False, True])
def test_exported_graphs_hold_stock_operators(case, strict):
    layer, x = case
    program = torch.export.export(layer.eval(), (x.detach(),), strict=strict)
    assert "pdconv" not in " ".join(str(node.target) for node in program.graph.nodes)
    torch.testing.assert_close(program.module()(x), forward(layer, x))


SQUARE = image_plan(NAMES[:3], padding=1).stencil.text
TIME = clip_plan(NAMES[:3], 1.0, "wt", "replicate").stencil.text
OPERATORS = {
    "depthwise": ([(2, 3, 2, 4, 5), (3, 9), (3,)], [TIME]),
    "moments": ([(2, 3, 4, 5), (3, 3, 9), (2, 3)], [SQUARE]),
    "dense": ([(2, 3, 4, 5), (4, 3, 9), (4,), (2, 4, 4, 5)], [SQUARE, True, False, False, True]),
    "block": ([(2, 3, 4, 5), (3, 9), (3,), (2, 3), (4, 3), (4, 3), (4,)], [SQUARE]),
    "pool": ([(2, 3, 4, 5)], []),
}


@pytest.mark.parametrize("layout", ["planar", "channels_last"])
@pytest.mark.parametrize("name", OPERATORS)
def test_opcheck(name, layout):
    shapes, constants = OPERATORS[name]
    x, *others = (torch.randn(shape) for shape in shapes)
    tensors = [tensor.requires_grad_() for tensor in (laid_out(x, layout), *others)]
    results = torch.library.opcheck(getattr(torch.ops.pdconv, name), (*tensors, *constants))
    assert set(results.values()) == {"SUCCESS"}


CUBE = pdconv.CPDC3d(1, 1, padding=1).tensors().plan.stencil.text
MOBILEONE = image_plan(("conv", "conv", "1x1", "identity"), padding=1).stencil.text


@pytest.mark.parametrize(
    ("name", "shapes", "constants"),
    [
        ("depthwise", [(1, 2, 2, 2, 3), (2, 27), (2,)], [CUBE]),
        ("dense", [(1, 2, 2, 2, 2), (2, 2, 27), (2,)], [None, CUBE, False, False, False, False]),
        ("moments", [(2, 2, 3, 4), (4, 2, 9)], [None, MOBILEONE]),
    ],
    ids=["depthwise volume", "dense volume", "MobileOne"],
)
def test_opcheck_on_every_provider(provider, name, shapes, constants):
    tensors = [torch.randn(shape, device=provider, requires_grad=True) for shape in shapes]
    results = torch.library.opcheck(getattr(torch.ops.pdconv, name), (*tensors, *constants))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", OPERATORS)
def test_raw_operators_refuse_tensors_that_do_not_fit(name):
    shapes, constants = OPERATORS[name]
    tensors = [torch.randn(shape) for shape in shapes]
    operator, backward = (getattr(torch.ops.pdconv, name + end) for end in ("", "_backward"))
    for index in range(1, len(tensors)):
        with pytest.raises(ValueError, match="must have shape"):
            operator(*tensors[:index], tensors[index][..., :1], *tensors[index + 1 :], *constants)
    with pytest.raises(ValueError, match="grad must have shape"):
        backward([True] * len(tensors), torch.zeros(1, 1, 1, 1), None, None, *tensors, *constants)


@pytest.mark.parametrize(("groups", "taps"), [(1, 8 * 16), (8, 16)])
def test_flops_are_counted(groups, taps):
    x = torch.randn(2, 8, 10, 10, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        pdconv.RPDC2d(8, 8, padding=1, groups=groups)(x).sum().backward()
    counts = counter.get_flop_counts()["Global"]
    ours = sorted(count for operator, count in counts.items() if "pdconv" in str(operator))
    assert ours == [2 * x.numel() * taps, 4 * x.numel() * taps]
