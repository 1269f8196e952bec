"""Keeps PyTorch's module tools working on layers that do not call their submodules."""

from torch import fx, nn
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


def as_leaf(module: nn.Module, input: fx.Proxy) -> fx.Proxy:
    """Has `torch.fx.symbolic_trace` record a call of `module`, as it does for `nn.Conv2d`."""
    tracer = input.tracer
    path = tracer.path_of_module(module) if isinstance(tracer, fx.Tracer) else ""
    if not path:
        raise TypeError("torch.fx traces a pdconv layer only as a submodule, or once it is folded")
    return tracer.create_proxy("call_module", path, (input,), {})
