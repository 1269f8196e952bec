"""Every use of PyTorch's private names, any of which a new release may rename.

Each has a stand-in that is slower but right. Where PyTorch cannot be asked whether something is
watching a call, the stand-in answers that something is.
"""

from collections.abc import Callable
from copy import copy
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

# The names that this PyTorch lacks.
missing: list[str] = []


def _find(path: str, stand_in: Any) -> Any:
    found: Any = torch
    try:
        for name in path.split("."):
            found = getattr(found, name)
    except AttributeError:
        missing.append(path)
        return stand_in
    return found


def _maybe() -> bool:
    return True


def _has_memory(x: Tensor) -> bool:
    try:
        return x.data_ptr() != 0 or x.numel() == 0
    except RuntimeError:
        return False


def _add_each(sums: list[Tensor], terms: list[Tensor]) -> None:
    for total, term in zip(sums, terms, strict=True):
        total.add_(term)


# In place, and on a GPU in one launch.
add_all: Callable[[list[Tensor], list[Tensor]], None] = _find("_foreach_add_", _add_each)
any_autocast_is_on: Callable[[], bool] = _find("_C._is_any_autocast_enabled", _maybe)
functorch_is_on: Callable[[], bool] = _find("_C._are_functorch_transforms_active", _maybe)
function_mode_is_on: Callable[[], bool] = _find("_C._is_torch_function_mode_enabled", _maybe)
count_dispatch_modes: Callable[[], int] = _find("_C._len_torch_dispatch_stack", _maybe)
jit_is_tracing: Callable[[], bool] = _find("_C._is_tracing", torch.jit.is_tracing)
has_storage: Callable[[Tensor], bool] = _find("_C._has_storage", _has_memory)
# Autograd's zeros, which have no memory.
is_zero_tensor: Callable[[Tensor], bool] = _find(
    "Tensor._is_zerotensor", lambda x: not _has_memory(x)
)
# None where the modes cannot be listed.
dispatch_modes: Callable[[], list[Any]] | None = _find(
    "utils._python_dispatch._get_current_dispatch_mode_stack", None
)

# The base of all the batch norms.
BatchNorm: Any = _find("nn.modules.batchnorm._BatchNorm", nn.BatchNorm2d.__base__)

_knows_dual_level = _find("autograd.forward_ad._current_level", None) is not None


def forward_mode_is_on() -> bool:
    return not _knows_dual_level or forward_ad._current_level >= 0


def _public_stream(device: int) -> int:
    return torch.cuda.current_stream(device).cuda_stream


current_stream: Callable[[int], int] = _public_stream
if torch.version.cuda:
    current_stream = _find("_C._cuda_getCurrentRawStream", _public_stream)

_function_base = _find("_C._FunctionBase", None)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python wrapper, which only `torch.func` needs."""
    native = getattr(_function_base, "__dict__", {}).get("apply")
    return function.apply if native is None else native.__get__(None, function)


def mark_constant(function: Callable[..., Any]) -> None:
    """`torch.compiler.assume_constant_result`, without the second that importing Dynamo takes."""
    function.__dict__["_dynamo_marked_constant"] = True


def size_hint_function() -> Callable[[int], int]:
    """What gives a symbolic size's present value, if possible without specialising on it."""
    shapes = import_module("torch.fx.experimental.symbolic_shapes")
    for name in ("optimization_hint", "size_hint"):
        if hasattr(shapes, name):
            return getattr(shapes, name)
    return shapes.guard_scalar


def call_hooks(module: nn.Module) -> tuple[dict[int, Any], ...]:
    """The hooks that run before and after its forward pass, and before and after its backward."""
    return (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    )


def takes_keywords(module: nn.Module, key: int) -> bool:
    """Whether the forward hook with this key in `call_hooks` was registered `with_kwargs`."""
    return key in module._forward_pre_hooks_with_kwargs or key in module._forward_hooks_with_kwargs


def convolves_as(conv: Any, kind: Any) -> bool:
    """A subclass can change what a convolution does without a `forward` of its own."""
    return type(conv)._conv_forward is kind._conv_forward


def registered(module: nn.Module) -> dict[str, Any]:
    """Its own parameters, buffers and submodules, with those that are None."""
    return module._parameters | module._buffers | module._modules


def shallow_copy(module: Any) -> Any:
    """A copy with the same submodules, which can be replaced without touching the original."""
    twin = copy(module)
    twin._modules = dict(module._modules)
    return twin


def buffer_persistence(module: nn.Module) -> dict[str, bool]:
    """For each of its own buffers, whether its state dict has it."""
    return {name: name not in module._non_persistent_buffers_set for name in module._buffers}


def parameter_of(module: nn.Module, name: str) -> Any:
    """`getattr`, but much quicker, unless pruning or a parametrisation has moved the tensor."""
    own = module._parameters
    return own[name] if name in own else getattr(module, name)


def buffer_of(module: nn.Module, name: str) -> Any:
    own = module._buffers
    return own[name] if name in own else getattr(module, name)


def child_of(module: nn.Module, name: str) -> Any:
    own = module._modules
    return own[name] if name in own else getattr(module, name)


def own_modules(module: nn.Module) -> dict[str, Any]:
    return module._modules
