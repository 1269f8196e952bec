"""Tells whether a submodule's parameters may be read in place of calling it.

Our layers and networks merge their submodules into fewer kernels. That is right only while calling
a submodule would do what its class does, so they ask here before each pass, and otherwise call it.
"""

from typing import Any

from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from .torch_private import call_hooks, convolves_as

# These hooks compute a module's weight before each call.
WEIGHT_HOOKS = (BasePruningMethod, SpectralNorm, WeightNorm)
# By name, as torchvision, timm and detectron2 each have a FrozenBatchNorm2d of their own.
_NORM_FORWARDS = frozenset(
    f"{name}.forward" for name in ("_BatchNorm", "SyncBatchNorm", "SyncNorm", "FrozenBatchNorm2d")
)

Settings = tuple[Any, ...]


def refresh_weights(*modules: nn.Module | None) -> None:
    """Runs the hooks that compute these modules' weights, as calling them would."""
    for module in modules:
        if module is not None:
            for hook in call_hooks(module)[0].values():
                if isinstance(hook, WEIGHT_HOOKS):
                    hook(module, ())


def remove_hooks(module: nn.Module) -> None:
    """All but the ones that compute a weight."""
    for hooks in call_hooks(module):
        for key in [key for key, hook in hooks.items() if not isinstance(hook, WEIGHT_HOOKS)]:
            del hooks[key]


def is_plain(module: nn.Module, forward: object) -> bool:
    """Whether calling `module` would run `forward` and nothing else.

    Hooks that compute a weight, as pruning's do, are no obstacle: they are run here.
    """
    kind = type(module)
    before, after, before_backward, after_backward = call_hooks(module)
    if (
        kind.forward is not forward
        or kind.__call__ is not nn.Module.__call__
        or after
        or before_backward
        or after_backward
        or "forward" in module.__dict__
    ):
        return False
    if before:
        for hook in before.values():
            if not isinstance(hook, WEIGHT_HOOKS):
                return False
        refresh_weights(module)
    return True


def conv_settings(size: int = 1, stride: int = 1, padding: int = 0, dilation: int = 1) -> Settings:
    """Those of a square convolution with one group and a border of zeros, for `is_plain_conv`."""
    pairs = [(value, value) for value in (size, stride, padding, dilation, 0)]
    return (*pairs, 1, "zeros")


def is_plain_conv(conv: Any, settings: Settings, kind: Any = nn.Conv2d) -> bool:
    """`is_plain` for a convolution, which must also have these settings."""
    is_unchanged = is_plain(conv, kind.forward) and convolves_as(conv, kind)
    return is_unchanged and settings == settings_of(conv)


def settings_of(conv: Any) -> Settings:
    return (
        conv.kernel_size,
        conv.stride,
        conv.padding,
        conv.dilation,
        conv.output_padding,
        conv.groups,
        conv.padding_mode,
    )


def is_plain_norm(norm: nn.Module) -> bool:
    """`is_plain` for a batch norm, which may be synchronised or frozen."""
    forward = type(norm).forward
    known = forward is nn.BatchNorm2d.forward or forward.__qualname__ in _NORM_FORWARDS
    return known and is_plain(norm, forward)
