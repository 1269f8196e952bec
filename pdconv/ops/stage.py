"""The stage: blocks that follow each other, for inference with 8-bit products."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.interface import Kernels, Maybe
from ..stencil import Stencil
from .block import Block, block
from .call import Call, Output, Results, stencil_refusal
from .checks import check_activation, contiguous, needs_gradient
from .pool import max_pool, pooled
from .providers import lookup
from .registration import register
from .routing import run

# A block's tensors after its input.
PER_BLOCK = 6
# More products of bytes could overflow their 32-bit sum.
MAX_CHANNELS = 1 << 16


def stage(
    x: Tensor, parameters: Sequence[Maybe], stencils: Sequence[Stencil], pool: bool
) -> Tensor:
    """A 2x2 max-pool if `pool`, and then a `block` for each stencil and its six `parameters`.

    The pointwise layers multiply in 8 bits where there are kernels for that and no gradient is due.
    """
    call = Stage(x, parameters, tuple(stencils), pool)
    kernels = lookup(x)
    if isinstance(kernels, str) or call.refusal(kernels) or needs_gradient(x, *parameters):
        return call.stock()[0]
    return run(call)[0]


@register
@dataclass(slots=True)
class Stage(Call):
    name = "stage"
    is_product = True

    x: Tensor
    parameters: Sequence[Maybe]
    stencils: Sequence[Stencil]
    pool: bool

    def tensors(self) -> Sequence[Maybe]:
        return (self.x, *self.parameters)

    def constants(self) -> tuple[Any, ...]:
        return self.stencils, self.pool

    @classmethod
    def of(cls, tensors: Sequence[Any], constants: Sequence[Any]) -> Self:
        return cls(tensors[0], tensors[1:], *constants)

    def _blocks(self) -> Iterator[tuple[Sequence[Any], Stencil]]:
        for index, stencil in enumerate(self.stencils):
            yield self.parameters[index * PER_BLOCK : (index + 1) * PER_BLOCK], stencil

    def check(self) -> Sequence[Output]:
        x = self.x
        check_activation("input", x, ranks=(4,))
        if not self.stencils or len(self.parameters) != PER_BLOCK * len(self.stencils):
            raise ValueError(f"a stage needs a stencil and {PER_BLOCK} parameters for each block")
        output = Output.activation(x, x.shape)
        shape = pooled(output)[0].shape if self.pool else output.shape
        for parameters, stencil in self._blocks():
            if parameters[0] is None or parameters[3] is None or parameters[3].dim() != 2:
                raise ValueError("each block of a stage needs a weight, and a pointwise matrix")
            described = x.new_empty(()).expand(shape)
            shape = Block.of((described, *parameters), (stencil,)).check()[0].shape
        return (Output.activation(x, shape),)

    def refusal(self, kernels: Kernels) -> str | None:
        if not kernels.multiplies_int8 or self.x.dtype == torch.float64:
            return f"there are no 8-bit products for {self.x.dtype} on this device"
        for parameters, stencil in self._blocks():
            if parameters[0].shape[0] > MAX_CHANNELS:
                return f"the kernels take {MAX_CHANNELS} channels"
            if refusal := stencil_refusal(stencil):
                return refusal
        return None

    def forward(self, kernels: Kernels, outputs: Sequence[Tensor]) -> str:
        if refusal := self.refusal(kernels):  # for a direct caller of the operator
            raise RuntimeError(refusal)
        blocks = [(stencil, *map(contiguous, tensors)) for tensors, stencil in self._blocks()]
        return kernels.stage_forward(blocks, self.x, self.pool, outputs[0])

    def stock(self) -> Results:
        """Its blocks apart and unrounded, each of which may still run on our kernels."""
        x = max_pool(self.x) if self.pool else self.x
        for parameters, stencil in self._blocks():
            arguments: Any = (x, *parameters, stencil)
            x = block(*arguments)
        return (x,)

    def reference(self, kept: Maybe = None) -> Results:
        x = F.max_pool2d(self.x, 2) if self.pool else self.x
        for parameters, stencil in self._blocks():
            (x,) = Block.of((x, *parameters), (stencil,)).reference()
        return (x,)

    def flops(self, output: Sequence[int]) -> int:
        total = 0
        for (weight, _, _, pointwise, shortcut, _), _ in self._blocks():
            total += weight.numel() + pointwise.numel() * (1 if shortcut is None else 2)
        return 2 * output[0] * output[2] * output[3] * total
