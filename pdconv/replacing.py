"""Copies a model and replaces modules in it, keeping what others have put on them."""

import copy
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor, fx, nn

from .held import WEIGHT_HOOKS, refresh_weights
from .torch_private import buffer_persistence, call_hooks, own_modules, registered, takes_keywords

# What pruning and the weight and spectral norms append to the name of the weight that they compute.
_SOURCES = ("", "_orig", "_mask", "_g", "_v", "_u")


def private_copy(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    memo: dict[int, Any] = {}
    for module in model.modules():
        # deepcopy refuses the weights that hooks compute, and process groups.
        for name, value in vars(module).items():
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
            elif name == "process_group":
                memo[id(value)] = value
    return copy.deepcopy(model, memo)


def replace_all(model: nn.Module, replacement: Callable[[nn.Module], nn.Module]) -> nn.Module:
    """In place and outermost first. A module that is used twice stays shared."""
    done: dict[nn.Module, nn.Module] = {}

    def visit(module: nn.Module) -> nn.Module:
        if module not in done:
            done[module] = replacement(module)
            children = own_modules(done[module])
            for name, child in children.items():
                if child is not None:
                    children[name] = visit(child)
        return done[module]

    return visit(model)


def folded_form(module: Any, fused: bool) -> nn.Module:
    """What its method `folded` gives, if it has one."""
    if not hasattr(type(module), "folded"):
        return module
    for kind in type(module).__mro__:
        if "folded" in vars(kind):
            break
        if "forward" in vars(kind):
            raise TypeError(
                f"{kind.__name__} overrides forward, which folding would lose: "
                "give it a method folded(fused), or hold the pdconv layer as a submodule"
            )
    if "forward" in vars(module):
        raise TypeError(
            f"forward has been replaced on a {type(module).__name__}, which folding would lose: "
            "use a forward hook, or hold the pdconv layer as a submodule"
        )
    refresh_weights(module)
    return module.folded(fused)


def inherit(new: nn.Module, old: nn.Module, own: Collection[str] | None) -> nn.Module:
    """Gives a replacement the mode, the hooks and the attributes of the module that it replaces.

    `own` names the attributes that the replacement has taken over. If it is None, all of `old`'s
    tensors and submodules count as such.
    """
    attributes = {name: value for name, value in _added(old, own).items() if not hasattr(new, name)}
    hooks = [
        {key: hook for key, hook in group.items() if not isinstance(hook, WEIGHT_HOOKS)}
        for group in call_hooks(old)
    ]
    if isinstance(new, fx.GraphModule) and (attributes or any(hooks)):
        new = nn.Sequential(new)  # a copy of a GraphModule would have neither
    kept = set(old.modules())
    for module in new.modules():
        if module not in kept:
            module.training = old.training
    persistence = buffer_persistence(old)
    for name, value in attributes.items():
        if name in persistence:
            new.register_buffer(name, value, persistence[name])
        elif isinstance(value, nn.Module) and isinstance(new, nn.Sequential):
            raise TypeError(
                f"{name} cannot stay on a folded {type(old).__name__}, which is an nn.Sequential "
                "and would call it: hold it beside the layer"
            )
        else:
            setattr(new, name, value)
    before, after, before_backward, after_backward = hooks
    for key, hook in before.items():
        new.register_forward_pre_hook(hook, with_kwargs=takes_keywords(old, key))
    for key, hook in after.items():
        new.register_forward_hook(hook, with_kwargs=takes_keywords(old, key))
    for hook in before_backward.values():
        new.register_full_backward_pre_hook(hook)
    for hook in after_backward.values():
        new.register_full_backward_hook(hook)
    return new


def _added(module: nn.Module, own: Collection[str] | None) -> dict[str, Any]:
    if own is None:
        values = vars(module).items()
        return {name: value for name, value in values if not isinstance(value, Tensor)}
    taken = {"parametrizations", *[name + suffix for name in own for suffix in _SOURCES]}
    everything = vars(module) | registered(module)
    return {name: value for name, value in everything.items() if name not in taken}
