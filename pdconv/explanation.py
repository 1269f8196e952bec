"""Tells what runs each of a model's layers, and why."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from .ops import journal
from .replacing import private_copy


@dataclass(frozen=True)
class Choice:
    """What ran one operator of one layer."""

    layer: str  # its name in the model
    operator: str
    native: bool  # whether our kernels ran, and not PyTorch's
    reason: str
    # The paths that our kernels took. They are empty for a pass that did not run on them.
    forward: str
    backward: str


class Explanation(list[Choice]):
    """The choices, in the order that they ran. Printed, it is a table."""

    def __repr__(self) -> str:
        rows = [("Layer", "Operator", "Runs on", "Forward", "Backward", "Why")]
        for choice in self:
            runner = "pdconv" if choice.native else "PyTorch"
            paths = (choice.forward or "-", choice.backward or "-")
            rows.append((choice.layer or "(model)", choice.operator, runner, *paths, choice.reason))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def explain(model: nn.Module, /, *inputs: Any, **keywords: Any) -> Explanation:
    """Runs a copy of `model` on the inputs, and lists each of our operators that it called.

    It follows the model's mode, autocast and the backend, and runs the backward too unless
    gradients are off. The model, the inputs and the random generators are left as they were.
    """
    model = private_copy(model)
    inputs, keywords = _private((inputs, keywords))
    devices = {
        x.device.index for x in _tensors_in((inputs, keywords, [*model.parameters()])) if x.is_cuda
    }
    layers: list[str] = []  # for each entry so far
    with torch.random.fork_rng(devices), journal.recording() as entries:
        with _naming(model, entries, layers):
            result = model(*inputs, **keywords)
        outputs = [y for y in _tensors_in(result) if y.requires_grad]
        if outputs:
            torch.autograd.backward(outputs, [torch.ones_like(y) for y in outputs])
    # A checkpoint's recomputation adds entries, which repeat the forward's.
    return Explanation(
        Choice(layer, **vars(entry)) for layer, entry in zip(layers, entries, strict=False)
    )


@contextmanager
def _naming(model: nn.Module, entries: list[journal.Entry], layers: list[str]) -> Iterator[None]:
    """Notes the innermost module that is running when each entry is made.

    The hooks are global, since a hook on a submodule would change how its owner runs.
    """
    names = {module: name for name, module in model.named_modules()}
    running = [""]

    def catch_up() -> None:
        layers.extend([running[-1]] * (len(entries) - len(layers)))

    def enter(module: nn.Module, *_: Any) -> None:
        if module in names:
            catch_up()
            running.append(names[module])

    def leave(module: nn.Module, *_: Any) -> None:
        if module in names:
            catch_up()
            running.pop()

    with register_module_forward_pre_hook(enter), register_module_forward_hook(leave):
        yield


def _private(value: Any) -> Any:
    if isinstance(value, dict):
        return type(value)({key: _private(item) for key, item in value.items()})
    if isinstance(value, list | tuple):
        items = [_private(item) for item in value]
        return getattr(type(value), "_make", type(value))(items)
    if not isinstance(value, Tensor):
        return value
    return value.detach().requires_grad_(value.requires_grad).clone()


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)
