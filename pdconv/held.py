"""Keeps PyTorch's module tools working on layers that do not call their submodules."""

from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

# These hooks compute a module's weight before each call.
WEIGHT_HOOKS = (BasePruningMethod, SpectralNorm, WeightNorm)


def refresh_weights(*modules: nn.Module | None) -> None:
    for module in modules:
        if module is not None and module._forward_pre_hooks:
            for hook in module._forward_pre_hooks.values():
                if isinstance(hook, WEIGHT_HOOKS):
                    hook(module, ())


def check_held(name: str, module: nn.Module | None, *forwards: object) -> None:
    """Refuses a stand-in, such as an adapter or a quantiser, whose own forward would be skipped."""
    if module is not None and type(module).forward not in forwards:
        raise TypeError(
            f"{name} cannot be a {type(module).__name__}: pdconv only reads its parameters, so "
            "its forward would be skipped. Change weights with torch.nn.utils.parametrize"
        )
