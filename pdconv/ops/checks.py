"""Argument checks and dtype rules that the operators share."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from ..stencil import Stencil
from ..torch_private import any_autocast_is_on
from .providers import device_type


def real_dtype(x: Tensor) -> torch.dtype:
    """The dtype of the parameters and sums that go with the activation x."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def autocasting(x: Tensor) -> bool:
    if not any_autocast_is_on():
        return False
    return not x.is_meta and torch.is_autocast_enabled(device_type(x))


def autocast(x: Tensor) -> Tensor:
    """x as autocast would hand it to a convolution."""
    if not autocasting(x):
        return x
    dtype = torch.get_autocast_dtype(device_type(x))
    kept = x.dtype is dtype or x.dtype is torch.float64 or not x.is_floating_point()
    return x if kept else x.to(dtype)


def no_autocast(x: Tensor) -> AbstractContextManager[object]:
    return torch.autocast(x.device.type, enabled=False) if autocasting(x) else nullcontext()


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and True in [x is not None and x.requires_grad for x in tensors]


def widened(parameter: Tensor) -> Tensor:
    """A 16-bit parameter in fp32, and any other as it is."""
    return parameter.float() if parameter.dtype.itemsize < 4 else parameter


def check_activation(name: str, x: Tensor, ranks: Sequence[int] = (4, 5)) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
    if x.dim() not in ranks:
        expected = " or ".join(map(str, ranks))
        raise ValueError(f"{name} must have {expected} dimensions, but has shape {tuple(x.shape)}")
    if not x.is_floating_point():
        raise TypeError(f"{name} must be floating point, not {x.dtype}")
    if x.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, not {x.layout}")


def check_tensor(
    name: str, tensor: Tensor | None, shape: Sequence[int], x: Tensor, dtype: torch.dtype
) -> None:
    """An optional companion of the input x must have this shape and dtype, and x's device."""
    if tensor is None:
        return
    if tensor.shape != shape:
        raise ValueError(
            f"{name} must have shape {tuple(shape)} for an input of shape {tuple(x.shape)}, "
            f"but has {tuple(tensor.shape)}"
        )
    if tensor.dtype != dtype:
        raise TypeError(f"{name} must be {dtype} for a {x.dtype} input, not {tensor.dtype}")
    if tensor.device != x.device:
        raise ValueError(f"{name} is on {tensor.device} but the input is on {x.device}")


def check_parameters(x: Tensor, **parameters: tuple[Tensor | None, tuple[int, ...]]) -> None:
    """`check_tensor` for (parameter, shape) pairs."""
    for name, (tensor, shape) in parameters.items():
        check_tensor(name, tensor, shape, x, real_dtype(x))


def check_norm_fits(vectors: Iterable[Tensor | None], channels: int, device: torch.device) -> None:
    """A norm's gain, shift and running statistics, where it has them, must suit its input."""
    for vector in vectors:
        if vector is not None and (vector.shape != (channels,) or vector.device != device):
            raise ValueError(
                f"the norm has {vector.numel()} channels on {vector.device}, "
                f"but its input has {channels} on {device}"
            )


def checked_output_size(x: Tensor, stencil: Stencil) -> tuple[int, ...]:
    check_activation("input", x)
    shape = tuple(x.shape)
    size = shape[2:] if stencil.keeps_size else stencil.output_size(shape[2:])
    if 0 in shape[1:] or size[0] < 1 or size[-2] < 1 or size[-1] < 1:
        raise ValueError(
            f"input of shape {tuple(x.shape)} is too small: with this kernel and padding "
            f"the output's size would be {size}"
        )
    return size


def contiguous(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else parameter.contiguous()
