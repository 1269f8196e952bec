"""What an operator must say about itself."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from ..kernels.interface import Kernels, Maybe
from ..stencil import MAX_TAPS, Stencil
from .layouts import layout_of

Results = tuple[Tensor, ...]

# A tile holds its halo, so a stencil that reaches further would crowd the cache with it.
MAX_SPAN = 64


class Output(NamedTuple):
    """A tensor that the kernels will write."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    layout: torch.memory_format = torch.contiguous_format

    @staticmethod
    def activation(x: Tensor, shape: Sequence[int], channels_last: bool = False) -> "Output":
        return Output(tuple(shape), x.dtype, layout_of(x, channels_last))


class Incoming(NamedTuple):
    """What the backward is given."""

    grad: Tensor  # of the first result
    second: Maybe  # of the second, if there is one and it was used
    kept: Maybe  # the output that `Call.kept` names


class Call:
    """One call of an operator. A subclass is a dataclass of its tensors, then its constants.

    `routing.run` returns its results, from our kernels or from `stock`. The kernels write
    outputs: the results, then any that only the backward reads.
    """

    __slots__ = ()
    name: ClassVar[str]
    # Which of the tensors have a batch axis.
    activations: ClassVar[tuple[int, ...]] = (0,)
    # Whether the first tensor is returned too, as the second result. Its gradient then joins ours
    # in the kernel, which saves autograd a pass over memory.
    passes_input: ClassVar[bool] = False
    # Whether each sample's result depends on that sample alone.
    per_sample: ClassVar[bool] = True
    # Whether the operator only prepares weights, which PyTorch may do under any backend.
    on_weights: ClassVar[bool] = False
    # Whether it is a matrix product at heart, where the vendor's library is strongest.
    is_product: ClassVar[bool] = False
    # Whether it runs wherever it is right, since its caller has asked `routing.pays` already.
    raced_by_caller: ClassVar[bool] = False
    # A trial fills the tensors with a range's integers over a divisor. With these, products and
    # sums are exact in any precision, so no rounding tips a ReLU or a pool.
    trial_values: ClassVar[tuple[range, int]] = (range(-2, 3), 2)

    def tensors(self) -> Sequence[Maybe]:
        """The first is never None, and tells the device."""
        raise NotImplementedError

    def first(self) -> Tensor:
        x = self.tensors()[0]
        assert x is not None
        return x

    def constants(self) -> tuple[Any, ...]:
        raise NotImplementedError

    @classmethod
    def of(cls, tensors: Sequence[Maybe], constants: Sequence[Any]) -> Self:
        return cls(*tensors, *constants)

    def check(self) -> Sequence[Output]:
        """The one strict check of the arguments, which the kernels trust. Returns the outputs.

        Its answer is remembered, so it may read only the constants, and each tensor's shape,
        strides, dtype and device.
        """
        raise NotImplementedError

    def refusal(self, kernels: Kernels) -> str | None:
        """Why the kernels cannot take this call."""
        return None

    def beats_vendor(self, kernels: Kernels) -> bool:
        """The provider's fixed rule, where it has one for the operator."""
        return True

    def forward(self, kernels: Kernels, outputs: Sequence[Tensor]) -> str:
        """Fills the outputs, and returns the path that the kernels took."""
        raise NotImplementedError

    def result_count(self) -> int:
        """How many of the outputs are results."""
        return 1

    def kept(self) -> int | None:
        """Which output the backward needs, if any."""
        return None

    def saved(self) -> Sequence[Maybe]:
        """`tensors`, with None for those that the backward does not read."""
        return self.tensors()

    def added(self) -> int | None:
        """Which tensor is just added to the result, and so has the result's gradient."""
        return None

    def backward(self, kernels: Kernels, incoming: Incoming, grads: Sequence[Maybe]) -> str:
        """Fills `grads`, which has a tensor for each of `tensors` whose gradient is wanted."""
        raise NotImplementedError

    def stock(self) -> Results:
        """The results as a good user would get them from PyTorch, in the input's dtype."""
        raise NotImplementedError

    def reference(self, kept: Maybe = None) -> Results:
        """The results in PyTorch at the kernels' precision. It gives second derivatives."""
        raise NotImplementedError

    def trial_grads(self, grads: list[Tensor]) -> list[Tensor]:
        """Made-up gradients of the results, scaled so that no part of the backward is lost."""
        return grads

    def contestant(self, ours: "Callable[[Call], Results] | None") -> Results:
        """The work that a trial times: with `ours`, which runs a call on our kernels, or stock."""
        return self.stock() if ours is None else ours(self)

    @staticmethod
    def settings(constants: Sequence[Any]) -> Sequence[Any]:
        """Those of the constants that tell one class of call from another."""
        return constants

    def flops(self, output: Sequence[int]) -> int:
        """The forward's, for a first output of this shape."""
        return 0


def stencil_refusal(stencil: Stencil) -> str | None:
    if len(stencil.taps) > MAX_TAPS:
        return f"the stencil has {len(stencil.taps)} taps and the kernels take {MAX_TAPS}"
    if stencil.span > MAX_SPAN:
        return f"the stencil spans {stencil.span} pixels and the kernels take {MAX_SPAN}"
    if stencil.frame_stride > 1:
        return "the kernels take no stride in time"
    if max(stencil.stride) > MAX_SPAN:  # a tile holds the pixels between its windows too
        return f"the stride is {stencil.stride} and the kernels take {MAX_SPAN}"
    return None
