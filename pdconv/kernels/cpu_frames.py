"""Runs a dense 3x3x3 on the CPU as one 3x3 for each frame, which Winograd's method can take."""

from functools import lru_cache
from itertools import groupby

import torch
from torch import Tensor

from ..stencil import MAX_CACHED, Stencil
from .interface import Kernels, Maybe


class FrameByFrame(Kernels):
    def suits_winograd(self, stencil: Stencil, inputs: int, outputs: int) -> bool:
        raise NotImplementedError

    def _frames(self, stencil: Stencil, x: Tensor, weight: Tensor) -> tuple[Stencil, ...]:
        """Empty if the stencil is best left whole."""
        # In 16 bits each frame's sum would be rounded, before a large mean cancels between them.
        if len(stencil.taps) <= 9 or x.dtype.itemsize < 4:
            return ()
        frames = _squares(stencil)
        outputs = weight.shape[0] * weight.shape[1] // x.shape[1]
        return frames if frames and self.suits_winograd(frames[0], weight.shape[1], outputs) else ()

    def dense_forward(
        self,
        stencil: Stencil,
        x: Tensor,
        weight: Tensor,
        bias: Maybe,
        residual: Maybe,
        relu_input: bool,
        relu: bool,
        out: Tensor,
        winners: Maybe,
    ) -> str:
        whole = super().dense_forward
        frames = () if relu else self._frames(stencil, x, weight)
        if not frames:
            return whole(stencil, x, weight, bias, residual, relu_input, relu, out, winners)
        # Each frame adds the sum so far, so two buffers take turns, and `out` comes last.
        buffers = (out, torch.empty_like(out))
        for index, (frame, own) in enumerate(zip(frames, weight.split(9, 2), strict=True)):
            total = buffers[(len(frames) - 1 - index) % 2]
            path = whole(frame, x, own.contiguous(), bias, residual, relu_input, False, total, None)
            bias = None
            residual = total
        return f"{path}, frame by frame"

    def dense_backward(
        self,
        stencil: Stencil,
        grad: Tensor,
        x: Tensor,
        weight: Tensor,
        relu_input: bool,
        relu_out: Maybe,
        winners: Maybe,
        grad_x: Maybe,
        grad_weight: Maybe,
        grad_bias: Maybe,
    ) -> str:
        whole = super().dense_backward
        masks = (relu_input, relu_out, winners)
        frames = self._frames(stencil, x, weight)
        if not frames:
            return whole(stencil, grad, x, weight, *masks, grad_x, grad_weight, grad_bias)
        spare = None if grad_x is None else torch.empty_like(grad_x)
        parts = []
        for index, (frame, own) in enumerate(zip(frames, weight.split(9, 2), strict=True)):
            parts.append(own.new_empty(own.shape))
            part = None if grad_weight is None else parts[-1]
            wanted = (spare, part, None) if index else (grad_x, part, grad_bias)
            path = whole(frame, grad, x, own.contiguous(), *masks, *wanted)
            if index and grad_x is not None and spare is not None:
                grad_x += spare
        if grad_weight is not None:
            torch.cat(parts, 2, out=grad_weight)
        return f"{path}, frame by frame"


@lru_cache(MAX_CACHED)
def _squares(stencil: Stencil) -> tuple[Stencil, ...]:
    """The stencil's frames, if there are several and each has the same nine taps."""
    frames = [list(taps) for _, taps in groupby(stencil.taps, lambda tap: tap[0])]
    squares = {tuple(tap[1:] for tap in taps) for taps in frames}
    if len(frames) < 2 or len(squares) > 1 or len(frames[0]) != 9:
        return ()
    return tuple(
        Stencil(taps, stencil.stride, stencil.shrink, stencil.replicate_time) for taps in frames
    )
