"""Small constant tensors, made once for each device and dtype."""

from typing import Any

import torch
from torch import Tensor

from .tracing import transformed


class Constant:
    """Not a buffer, which `.half()` would round and `to_empty()` would lose."""

    def __init__(self, values: Any) -> None:
        self.values = values
        self._made: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    def like(self, other: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or _tensors_may_be_wrapped():
            return torch.tensor(self.values, dtype=other.dtype, device=other.device)
        key = (other.device, other.dtype)
        made = self._made.get(key)
        if made is None:
            with torch.inference_mode(False):
                made = torch.tensor(self.values, dtype=other.dtype, device=other.device)
            self._made[key] = made
        return made

    def __reduce__(self) -> tuple[Any, ...]:
        return Constant, (self.values,)


def _tensors_may_be_wrapped() -> bool:
    return bool(torch._C._len_torch_dispatch_stack()) or transformed() or torch.jit.is_tracing()
