"""Makes thop and ptflops count our modules as they would count the folded ones.

Both look a module's class up in a table of rules, and take what is not there for free. pdconv
imports neither, so a class enters the tables as the tool walks the model with `apply`.
"""

import sys
import warnings
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn

from .held import remove_hooks
from .replacing import folded_form, private_copy, replace_all
from .torch_private import call_hooks


class Countable(nn.Module):
    """A module that does its arithmetic itself, and not in submodules that a counter knows."""

    def counted(self) -> nn.Module:
        """A module of `torch.nn` layers that takes the same inputs, at the same cost."""
        return folded_form(self, False)

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        for name, table, rule in _TABLES:
            rules = getattr(sys.modules.get(name), table, None)
            if rules is not None:
                rules.setdefault(type(self), rule)
        return super().apply(fn)

    def train(self, mode: bool = True) -> Self:
        if "torchinfo" in sys.modules:
            _warn_of_torchinfo(self)
        return super().train(mode)


def _stand_in(module: Countable) -> nn.Module:
    copy = private_copy(module)
    for part in copy.modules():
        remove_hooks(part)
        vars(part).pop("total_ops", None)
    with torch.no_grad():
        return replace_all(copy, lambda m: m.counted() if isinstance(m, Countable) else m).eval()


def _count_for_thop(module: Any, inputs: tuple[Any, ...], output: Any) -> None:
    thop = sys.modules["thop.profile"]
    stand_in = _stand_in(module)
    ours = {kind: rule for kind, rule in thop.register_hooks.items() if rule is _count_for_thop}
    # A module that does not fold is left in its stand-in, where it calls its submodules.
    for kind in ours:
        del thop.register_hooks[kind]
    try:
        count = thop.profile(_Unlisted(stand_in), inputs, verbose=False)[0]
    finally:
        thop.register_hooks.update(ours)
    total = module.total_ops + count
    for part in module.modules():
        part.total_ops *= 0  # some releases add the submodules' counts to their parent's
    module.total_ops = total


class _Unlisted(nn.Module):
    """Keeps thop's call of `apply` from entering our classes in its table again."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        for module in self.modules():
            fn(module)
        return self

    def forward(self, *inputs: Any) -> Any:
        return self.module(*inputs)


def _count_for_ptflops(module: Any, inputs: tuple[Any, ...], output: Any) -> None:
    rules = sys.modules["ptflops.pytorch_ops"].MODULES_MAPPING
    # It also wraps functions to list their costs, and has listed those of the module's own pass.
    lists = [getattr(function, "collector", []) for function in (torch.mm, nn.functional.relu)]
    lengths = [len(costs) for costs in lists]
    stand_in = _stand_in(module)
    parts: Any = [
        part
        for part in stand_in.modules()
        if type(part) in rules and not isinstance(part, Countable)
    ]
    for part in parts:
        part.__flops__ = 0
        part.register_forward_hook(rules[type(part)])
    stand_in(*inputs)
    module.__flops__ += sum(part.__flops__ for part in parts)
    for costs, length in zip(lists, lengths, strict=True):
        del costs[length:]


_TABLES = (
    ("thop.profile", "register_hooks", _count_for_thop),
    ("ptflops.pytorch_ops", "MODULES_MAPPING", _count_for_ptflops),
)


def _warn_of_torchinfo(module: nn.Module) -> None:
    """It has no table: it guesses from the names of classes and parameters."""
    hooks = call_hooks(module)[1].values()
    if "torchinfo.torchinfo" in [getattr(hook, "__module__", "") for hook in hooks]:
        warnings.warn(
            "torchinfo cannot count the mult-adds of pdconv's layers: "
            "give it pdconv.fold(model), or count with thop or ptflops",
            stacklevel=2,
        )
