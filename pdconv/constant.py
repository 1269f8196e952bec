"""Small constant tensors, made once for each device and dtype."""

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from .torch_private import jit_is_tracing
from .tracing import PLAIN_TYPES, transformed

_all_made: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


def is_constant(x: Tensor) -> bool:
    return id(x) in _all_made


class Constant:
    """Not a buffer, which `.half()` would round and `to_empty()` would lose.

    `values` are nested lists, or a function of a dtype and a device that makes the tensor.
    """

    def __init__(self, values: Any) -> None:
        self.values = values
        self._made: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    def like(self, other: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or other.dtype
        if (
            torch.compiler.is_dynamo_compiling()
            or type(other) not in PLAIN_TYPES
            or jit_is_tracing()
        ):
            return self._make(dtype, other.device)
        key = (other.device, dtype)
        made = self._made.get(key)
        if made is None:
            with torch.inference_mode(False):
                made = self._make(dtype, other.device)
            if type(made) is Tensor and not transformed():  # or it is a tracer's stand-in
                made = self._made.setdefault(key, made)
                _all_made[id(made)] = made
        return made

    def _make(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        if callable(self.values):
            return self.values(dtype, device)
        return torch.tensor(self.values, dtype=dtype, device=device)

    def __reduce__(self) -> tuple[Any, ...]:
        return Constant, (self.values,)
