"""Registers an operator with `torch.library`, for torch.compile and dispatch modes."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .. import torch_private
from ..kernels.interface import Maybe, Window
from ..stencil import Stencil
from . import native
from .call import Call, Incoming, Output
from .chain import Chain, is_empty
from .checks import check_tensor
from .deform_geometry import Geometry
from .layouts import like
from .providers import kernels_for

_Operator = TypeVar("_Operator", bound=type[Call])

_LIBRARY = torch.library.Library("pdconv", "DEF")
_FLOP_FORMULAS: dict[Any, Callable[..., int]] = {}


def _same(value: Any) -> Any:
    return value


class Spelling(NamedTuple):
    """How a schema carries a field of some type."""

    type: str
    encode: Callable[[Any], Any] = _same
    decode: Callable[[Any], Any] = _same


_SPELLINGS: dict[Any, Spelling] = {
    Tensor: Spelling("Tensor"),
    Maybe: Spelling("Tensor?"),
    Sequence[Maybe]: Spelling("Tensor?[]"),
    bool: Spelling("bool"),
    int: Spelling("int"),
    str: Spelling("str"),
    Sequence[int]: Spelling("int[]", list, tuple),
    Sequence[float]: Spelling("float[]", decode=tuple),
    torch.dtype: Spelling("ScalarType"),
    Stencil: Spelling("str", lambda stencil: stencil.text, Stencil.parse),
    Sequence[Stencil]: Spelling(
        "str[]",
        lambda stencils: [stencil.text for stencil in stencils],
        lambda texts: tuple(map(Stencil.parse, texts)),
    ),
    Geometry: Spelling("int[]", list, lambda numbers: Geometry(*numbers)),
    Window: Spelling("int[]", lambda window: [*map(int, window)], lambda numbers: Window(*numbers)),
}


def encoded(constants: Sequence[Any]) -> tuple[Any, ...]:
    """Constants as plain values, which torch.compile can hand to a function that it calls."""
    return tuple([item.text if isinstance(item, Stencil) else item for item in constants])


def decoded(operator: type[Call], constants: Sequence[Any]) -> tuple[Any, ...]:
    spellings = list(_spellings(operator).values())
    last = spellings[len(spellings) - len(constants) :]
    return tuple(spelling.decode(item) for spelling, item in zip(last, constants, strict=True))


def _spellings(operator: Any) -> dict[str, Spelling]:
    return {field.name: _SPELLINGS[field.type] for field in fields(operator)}


def _mutated(operator: Any) -> list[str]:
    return [field.name for field in fields(operator) if field.metadata.get("mutated")]


def register(operator: _Operator) -> _Operator:
    """Defines `torch.ops.pdconv.NAME`, which returns all the outputs, and `NAME_backward`.

    A field with the metadata "mutated" is written to. Such an operator has no derivative in the
    dispatcher, so torch.compile must be given its stock form.
    """
    spellings = _spellings(operator)
    mutated = _mutated(operator)

    def arguments(call: Call) -> list[Any]:
        return [spelling.encode(getattr(call, name)) for name, spelling in spellings.items()]

    def rebuilt(values: Sequence[Any]) -> Call:
        pairs = zip(spellings.values(), values, strict=True)
        return operator(*[spelling.decode(value) for spelling, value in pairs])

    def forward(*values: Any) -> list[Tensor]:
        call = rebuilt(values)
        described = call.check()
        outputs = _allocate(described, call.first().device)
        native.forward(call, kernels_for(call.first()), outputs, is_empty(call, described))
        return outputs

    def fake_forward(*values: Any) -> list[Tensor]:
        call = rebuilt(values)
        return _allocate(call.check(), call.first().device)

    def backward(
        wanted: Sequence[bool], grad: Tensor, second: Maybe, kept: Maybe, *values: Any
    ) -> list[Tensor]:
        call = rebuilt(values)
        described = call.check()
        incoming = Incoming(grad, second, kept)
        _check_incoming(call, described, incoming)
        grads = _allocate_grads(wanted, call)
        native.backward(call, kernels_for(grad), incoming, grads, is_empty(call, described))
        return [found for found in grads if found is not None]

    def fake_backward(
        wanted: Sequence[bool], grad: Tensor, second: Maybe, kept: Maybe, *values: Any
    ) -> list[Tensor]:
        return [found for found in _allocate_grads(wanted, rebuilt(values)) if found is not None]

    plain = [f"{spelling.type} {name}" for name, spelling in spellings.items()]
    marked = [
        text.replace("Tensor", f"Tensor({name}!)") if name in mutated else text
        for name, text in zip(spellings, plain, strict=True)
    ]
    forward_op = _define(operator.name, marked, forward, fake_forward)
    given = ["bool[] wanted", "Tensor grad", "Tensor? second", "Tensor? kept"]
    backward_op = _define(f"{operator.name}_backward", given + plain, backward, fake_backward)

    def save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        call = rebuilt(inputs)
        tensors = call.tensors()
        wanted = [x is not None and x.requires_grad for x in tensors]
        chain = Chain.of(call, call.check(), kernels_for(call.first()), wanted, observed=True)
        native.save(ctx, chain, [None, *tensors, *output], None)

    def differentiate(ctx: Any, grads: Sequence[Maybe]) -> tuple[Maybe, ...]:
        found = native.differentiate(ctx, grads[0])[:-1]
        return (*found, *[None] * (len(spellings) - len(found)))

    if not mutated:
        torch.library.register_autograd(forward_op, differentiate, setup_context=save, lib=_LIBRARY)

    def forward_flops(*values: Any, out_val: Sequence[Tensor]) -> int:
        return rebuilt(values).flops(out_val[0].shape)

    def backward_flops(wanted: Sequence[bool], grad: Tensor, *values: Any, out_val: Any) -> int:
        # As PyTorch counts a convolution: once more for the input and once more for the weights.
        return rebuilt(values[2:]).flops(grad.shape) * (wanted[0] + any(wanted[1:]))

    if not operator.on_weights:
        _count_flops(forward_op.overloadpacket, forward_flops)
        _count_flops(backward_op.overloadpacket, backward_flops)

    def dispatch_forward(call: Call) -> Sequence[Tensor]:
        if not torch.compiler.is_dynamo_compiling():
            _teach_flop_counters()
        return forward_op(*arguments(call))

    def dispatch_backward(
        call: Call, wanted: Sequence[bool], incoming: Incoming
    ) -> Sequence[Tensor]:
        _teach_flop_counters()
        return backward_op(wanted, *incoming, *arguments(call))

    native.REGISTERED[operator.name] = native.Registered(
        operator, native.make_apply(operator.name), dispatch_forward, dispatch_backward
    )
    return operator


def _define(
    name: str, parameters: Sequence[str], run: Callable[..., Any], fake: Callable[..., Any]
) -> Any:
    schema = f"{name}({', '.join(parameters)}) -> Tensor[]"
    _LIBRARY.define(schema, tags=(torch.Tag.needs_exact_strides,))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"pdconv::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.pdconv, name).default


def _allocate(outputs: Sequence[Output], device: torch.device) -> list[Tensor]:
    return [
        torch.empty(shape, dtype=dtype, device=device, memory_format=layout)
        for shape, dtype, layout in outputs
    ]


def _allocate_grads(wanted: Sequence[bool], call: Call) -> list[Maybe]:
    pairs = zip(wanted, call.tensors(), strict=True)
    return [like(x) if want and x is not None else None for want, x in pairs]


def _check_incoming(call: Call, outputs: Sequence[Output], incoming: Incoming) -> None:
    """For callers other than autograd, whose tensors need not fit each other."""
    x = call.first()
    check_tensor("grad", incoming.grad, outputs[0].shape, x, outputs[0].dtype)
    if call.result_count() > 1:
        check_tensor("second", incoming.second, outputs[1].shape, x, outputs[1].dtype)
    else:
        check_tensor("second", incoming.second, x.shape, x, x.dtype)
    kept = call.kept()
    if kept is not None:
        if incoming.kept is None:
            raise ValueError(f"the backward of {call.name} needs kept")
        check_tensor("kept", incoming.kept, outputs[kept].shape, x, outputs[kept].dtype)


def _count_flops(operator: Any, formula: Callable[..., int]) -> None:
    if torch_private.dispatch_modes is None:
        from torch.utils.flop_counter import register_flop_formula

        register_flop_formula(operator, get_raw=True)(formula)
    _FLOP_FORMULAS[operator] = formula


def _teach_flop_counters() -> None:
    """Registering at import would load torch's flop counter, and so Triton: 200 ms for everyone."""
    for mode in torch_private.dispatch_modes() if torch_private.dispatch_modes else ():
        registry = getattr(getattr(mode, "counter", None), "flop_registry", None)
        if registry is not None:
            for operator, formula in _FLOP_FORMULAS.items():
                registry.setdefault(operator, formula)
