"""Registers a pair of kernels as one differentiable, compilable PyTorch operator."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from .checks import check_tensor
from .dispatch import kernels_for, transformed

Maybe = Tensor | None

_LIBRARY = torch.library.Library("pdconv", "DEF")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_FLOP_FORMULAS: dict[Any, Callable[..., int]] = {}


class Operator:
    """A subclass describes one operator, and `register` returns the function that calls it.

    An operator's inputs are tensors, any but the first of which may be None, and then constants.
    Only its first output is differentiable. The methods get `inputs` in the schema's order.
    """

    name: str
    tensors: tuple[str, ...]
    constants = ""  # as a schema spells them: "str stencil, bool relu"
    output_count = 1
    # Whether the first input is also returned, as a last output. What uses that alias hands its
    # gradient to our backward as `carry`, which saves autograd a pass over memory to add the two.
    passes_input = False
    # An input that is just added to the output: it is not saved, and its gradient is the output's.
    added: str | None = None

    def allocate(self, *inputs: Any) -> Sequence[Tensor]:
        """Checks the inputs strictly, as the kernels trust them, and returns empty outputs."""
        raise NotImplementedError

    def forward(self, kernels: Any, outputs: Sequence[Tensor], *inputs: Any) -> None:
        raise NotImplementedError

    def keep(self, outputs: Sequence[Tensor], *inputs: Any) -> Maybe:
        """The one output, if any, that the backward needs."""
        return None

    def backward(self, kernels: Any, grads: Sequence[Maybe], *arguments: Any) -> None:
        """Fills `grads`, which has a tensor for each input whose gradient is wanted.

        `arguments` are the output's gradient, what `keep` chose, `carry`, and the inputs.
        """
        raise NotImplementedError

    def reference(self, *inputs: Any) -> Tensor:
        """The first output in plain PyTorch, which also gives second derivatives."""
        raise NotImplementedError

    def flops(self, output_shape: Sequence[int], *shapes: Any) -> int:
        """The forward's, from the inputs with shapes in place of tensors."""
        raise NotImplementedError

    def register(self) -> Callable[..., Any]:
        tensors = ", ".join(f"Tensor{'?' * (i > 0)} {name}" for i, name in enumerate(self.tensors))
        inputs = f"{tensors}, {self.constants}".rstrip(", ")
        self._added = self.tensors.index(self.added) if self.added else None
        returns = f"({', '.join(['Tensor'] * self.output_count)})"
        self._forward_op = self._define(
            f"{self.name}({inputs}) -> {returns}", self._run_forward, self._fake_forward
        )
        self._backward_op = self._define(
            f"{self.name}_backward(bool[] wanted, Tensor grad, Tensor? kept, Tensor? carry, "
            f"{inputs}) -> Tensor[]",
            self._checked_backward,
            self._fake_backward,
        )
        torch.library.register_autograd(
            self._forward_op,
            lambda ctx, grad, *_: self._differentiate(ctx, grad, None),
            setup_context=lambda ctx, inputs, output: self._save(ctx, inputs, output),
            lib=_LIBRARY,
        )
        _FLOP_FORMULAS[self._forward_op.overloadpacket] = self._forward_flops
        _FLOP_FORMULAS[self._backward_op.overloadpacket] = self._backward_flops
        return self._caller()

    def _caller(self) -> Callable[..., Any]:
        forward_op, run_forward = self._forward_op, self._run_forward
        count, passes_input = len(self.tensors), self.passes_input

        def forward(ctx: Any, *inputs: Any) -> Any:
            output = run_forward(*inputs)
            self._save(ctx, inputs, output)
            if passes_input:
                ctx.set_materialize_grads(False)
                return output, inputs[0]
            return output

        def backward(ctx: Any, grad: Maybe, last: Maybe = None) -> Any:
            return self._differentiate(ctx, grad, last if passes_input else None)

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(f"pdconv_{self.name}", (torch.autograd.Function,), methods)

        def call(*inputs: Any) -> Any:
            # The dispatcher costs more than a small kernel, so it is used only if anyone listens.
            tensors = inputs[:count]
            if torch.compiler.is_compiling() or _observed(tensors):
                output = forward_op(*inputs)
            elif torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors):
                output = function.apply(*inputs)
                if not passes_input or inputs[0].requires_grad:
                    return output
                output = output[0]
            else:
                output = run_forward(*inputs)
            return (output, inputs[0]) if passes_input else output

        return call

    @staticmethod
    def _define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
        name = _LIBRARY.define(schema, tags=(torch.Tag.needs_exact_strides,))
        _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"pdconv::{name}", fake, lib=_LIBRARY)
        return getattr(torch.ops.pdconv, name).default

    def _fake_forward(self, *inputs: Any) -> Any:
        outputs = self.allocate(*inputs)
        return outputs[0] if self.output_count == 1 else tuple(outputs)

    def _run_forward(self, *inputs: Any) -> Any:
        outputs = self.allocate(*inputs)
        if inputs[0].numel() and outputs[0].numel():
            self.forward(kernels_for(inputs[0]), outputs, *inputs)
        else:
            with torch.no_grad():
                outputs[0].copy_(self.reference(*inputs))
        return outputs[0] if self.output_count == 1 else tuple(outputs)

    def _allocate_grads(self, wanted: Sequence[bool], inputs: Sequence[Any]) -> list[Maybe]:
        return [like(x) if want else None for want, x in zip(wanted, inputs, strict=False)]

    def _fake_backward(self, wanted: Sequence[bool], *rest: Any) -> list[Tensor]:
        return [grad for grad in self._allocate_grads(wanted, rest[3:]) if grad is not None]

    def _checked_backward(
        self, wanted: Sequence[bool], grad: Tensor, kept: Maybe, carry: Maybe, *inputs: Any
    ) -> list[Tensor]:
        """For callers other than autograd, whose tensors need not fit each other."""
        x, outputs = inputs[0], self.allocate(*inputs)
        check_tensor("grad", grad, outputs[0].shape, x, outputs[0].dtype)
        check_tensor("carry", carry, x.shape, x, x.dtype)
        expected = self.keep(outputs, *inputs)
        if expected is not None:
            if kept is None:
                raise ValueError(f"the backward of {self.name} needs kept")
            check_tensor("kept", kept, expected.shape, x, expected.dtype)
        return self._run_backward(wanted, grad, kept, carry, *inputs)

    def _run_backward(self, wanted: Sequence[bool], grad: Tensor, *rest: Any) -> list[Tensor]:
        grads = self._allocate_grads(wanted, rest[2:])
        found = [result for result in grads if result is not None]
        if rest[2].numel() and grad.numel():
            self.backward(kernels_for(grad), grads, grad, *rest)
        elif found:
            torch._foreach_zero_(found)
        return found

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        count = len(self.tensors)
        outputs = (output,) if self.output_count == 1 else output
        tensors = list(inputs[:count])
        if self._added is not None:
            tensors[self._added] = None
        ctx.save_for_backward(self.keep(outputs, *inputs), *tensors)
        ctx.constants, ctx.kinds = inputs[count:], _kinds(tensors)

    def _differentiate(self, ctx: Any, grad: Maybe, carry: Maybe) -> tuple[Maybe, ...]:
        kept, *tensors = ctx.saved_tensors
        if _kinds(tensors) != ctx.kinds:  # the kernels would read and write out of bounds
            raise RuntimeError(
                f"a tensor of {self.name} changed its shape, dtype or device between the forward "
                f"and the backward: from {ctx.kinds} to {_kinds(tensors)}"
            )
        inputs = (*tensors, *ctx.constants)
        if grad is None:
            return (carry, *[None] * (len(inputs) - 1))
        wanted = list(ctx.needs_input_grad[: len(tensors)])
        if self._added is not None:
            wanted[self._added] = False
        if not any(wanted):
            found = []
        elif torch.is_grad_enabled() or transformed() or not torch._C._has_storage(grad):
            found = self._reference_backward(wanted, grad, carry, inputs)
        elif _observed((grad, carry, *tensors)):
            found = self._backward_op(wanted, grad, kept, carry, *inputs)
        else:
            found = self._run_backward(wanted, grad, kept, carry, *inputs)
        remaining = iter(found)
        grads = [next(remaining) if want else None for want in wanted]
        if self._added is not None and ctx.needs_input_grad[self._added]:
            grads[self._added] = grad
        return (*grads, *[None] * len(ctx.constants))

    def _reference_backward(
        self, wanted: Sequence[bool], grad: Tensor, carry: Maybe, inputs: Sequence[Any]
    ) -> list[Tensor]:
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
            # Aliases keep the partial derivatives apart where one input was computed from another.
            aliases = [x.view_as(x) if isinstance(x, Tensor) else x for x in inputs]
            sources = [x for want, x in zip(wanted, aliases, strict=False) if want]
            output = self.reference(*aliases)
        found = list(torch.autograd.grad(output, sources, grad, create_graph=create_graph))
        if carry is not None and wanted[0]:
            found[0] = found[0] + carry
        return found

    def _forward_flops(self, *shapes: Any, out_shape: Any) -> int:
        return self.flops(out_shape if self.output_count == 1 else out_shape[0], *shapes)

    def _backward_flops(self, wanted: Sequence[bool], grad: Any, *rest: Any, out_shape: Any) -> int:
        # As PyTorch counts a convolution: once more for the input and once more for the weights.
        return self.flops(grad, *rest[2:]) * (wanted[0] + any(wanted[1:]))


def _kinds(tensors: Sequence[Maybe]) -> list[Any]:
    """What `module.to()` or an assignment to `.data` can change without autograd's noticing."""
    return [(x.shape, x.dtype, x.device) for x in tensors if x is not None]


def _observed(tensors: Sequence[Maybe]) -> bool:
    if torch._C._len_torch_dispatch_stack():
        _teach_flop_counters()
        return True
    for x in tensors:
        # Lazily negated tensors, and autograd's zeros, do not hold their values in memory.
        if x is not None and (type(x) not in _PLAIN_TYPES or x.is_neg() or x._is_zerotensor()):
            return True
    return torch._C._is_torch_function_mode_enabled()


def _teach_flop_counters() -> None:
    """Registering at import would load torch's flop counter, and so Triton: 200 ms for everyone."""
    for mode in _get_current_dispatch_mode_stack():
        registry = getattr(getattr(mode, "counter", None), "flop_registry", None)
        if registry is not None:
            from torch.utils.flop_counter import shape_wrapper

            for operator, formula in _FLOP_FORMULAS.items():
                registry.setdefault(operator, shape_wrapper(formula))


def is_channels_last(x: Tensor) -> bool:
    return x.stride(1) == 1 and (x.stride(-1) > 1 or x.stride(-2) > 1 or x.stride(2) > 1)


def layout_of(x: Tensor, channels_last: bool = False) -> torch.memory_format:
    if x.dim() < 4 or not (channels_last or is_channels_last(x)):
        return torch.contiguous_format
    return torch.channels_last if x.dim() == 4 else torch.channels_last_3d


def empty(
    x: Tensor,
    shape: Sequence[int],
    dtype: torch.dtype | None = None,
    layout: torch.memory_format | None = None,
) -> Tensor:
    """An uninitialised activation, by default with x's dtype and layout."""
    layout = layout_of(x) if layout is None else layout
    return torch.empty(shape, dtype=dtype or x.dtype, device=x.device, memory_format=layout)


def like(x: Tensor) -> Tensor:
    return empty(x, x.shape)
