"""What a device's kernels must compute. The operators check arguments and allocate outputs.

Activations are (N, C, H, W) or (N, C, T, H, W), never empty. Those that a kernel reads have any
strides; those that it writes are dense, in either layout, and arrive uninitialised. All share one
dtype. Parameters, statistics and their gradients are contiguous and fp32 (fp64 beside fp64).
A gradient that is None is not wanted. K counts the stencil's taps.

`affine` is (2, C): the stencil reads x * affine[0] + affine[1] inside the image, and zero outside.
`carry`, shaped like x, is added to `grad_x`. `winners` is uint8, shaped and laid out like a 2x2
max-pool's output: 2 * row + column of the window's first maximum, or of its last NaN.

Each entry point returns the name of the path that it took, which `pdconv.explain` shows.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import wraps
from typing import Any, Concatenate, NamedTuple, ParamSpec, Protocol, TypeVar

import torch
from torch import Tensor

from ..stencil import Stencil

Maybe = Tensor | None

_Parameters = ParamSpec("_Parameters")
_Provider = TypeVar("_Provider", bound="Kernels")


class KernelError(RuntimeError):
    """A kernel could not be compiled or launched. The message has the cause and the cure."""


def entry_point(
    declaration: Callable[Concatenate[_Provider, _Parameters], None],
) -> Callable[Concatenate[_Provider, _Parameters], str]:
    """Gives a declared method its body: `run` gets its name and its arguments, in order."""
    name = declaration.__name__

    def call(self: _Provider, /, *args: _Parameters.args, **kwargs: _Parameters.kwargs) -> str:
        if kwargs:
            raise TypeError(f"{name} takes its arguments by position")
        return self.run(name, args)

    wraps(declaration)(call)
    return call


class FoldInputs(Protocol):
    """The tensors and settings of a fold, which `ops.fold.Fold` describes."""

    matrix: Tensor
    logits: Maybe
    bias: Maybe
    statistics: Maybe
    pooled_count: Maybe
    weights: Sequence[Maybe]
    gains: Sequence[Maybe]
    shifts: Sequence[Maybe]
    means: Sequence[Maybe]
    variances: Sequence[Maybe]
    steps: Sequence[Maybe]
    outputs: int
    frozen: int
    count: int
    eps: Sequence[float]
    momenta: Sequence[float]


class FoldGradients(NamedTuple):
    """Those of the `FoldInputs` of the same names."""

    logits: Maybe
    bias: Maybe
    statistics: Maybe
    weights: Sequence[Maybe]
    gains: Sequence[Maybe]
    shifts: Sequence[Maybe]


class Window(NamedTuple):
    """The taps of a deformable aggregation, and how its offsets and mask list them."""

    kernel_height: int
    kernel_width: int
    groups: int  # of channels that share their offsets
    columns_first: bool = False  # taps run down the columns, and an offset is (dx, dy)
    skips_centre: bool = False
    packed: bool = False  # in one tensor, each group's masks follow its offsets

    @property
    def taps(self) -> int:
        return self.kernel_height * self.kernel_width - self.skips_centre


class Kernels:
    """A device's provider defines `run`, and overrides the answers that differ for it."""

    name: str
    # Whether the dense kernels take strides, groups and `winners`.
    general_dense: bool
    # Whether a kernel must pass `ops.trials` on this machine before it is the default.
    on_trial = False
    # `narrow_dense_forward` needs either of these, and `stage_forward` the second.
    multiplies_bf16 = False
    multiplies_int8 = False
    # Whether it has `mix_forward` and `mix_backward`.
    mixes = False
    # Whether it has `gate_forward`, `top_down_forward` and `join_forward`.
    makes_maps = False

    def run(self, entry: str, arguments: tuple[Any, ...]) -> str:
        raise NotImplementedError

    # torch.compile traces the next three: there they read no size but the channels.

    def lack(self, operator: str) -> str | None:
        """What is not installed for an operator's kernels, and the cure."""
        return None

    def refusal(self, operator: str, x: Tensor, training: bool) -> str | None:
        """Why an operator's kernels cannot take x, with a backward if `training`."""
        return None

    def beats_vendor(self, operator: str, x: Tensor, weight: Tensor, stencil: Stencil) -> bool:
        """A fixed rule for whether an operator outruns PyTorch.

        A block's `weight` is its pointwise layer's.
        """
        return True

    # Trials need the next four.

    def switches(self) -> Hashable:
        """The global settings that change which kernel runs, ours or the vendor's."""
        return None

    def identity(self, device: torch.device) -> str:
        """The hardware and the libraries that a verdict holds for."""
        return self.name

    def capturing(self) -> bool:
        """Whether launches are being recorded in a graph."""
        return False

    def synchronize(self, device: torch.device) -> None:
        """Waits for all that was launched."""

    @entry_point
    def depthwise_forward(
        self, stencil: Stencil, x: Tensor, weight: Tensor, bias: Maybe, out: Tensor
    ) -> None:
        """`weight` is (C, K)."""

    @entry_point
    def depthwise_backward(
        self,
        stencil: Stencil,
        grad: Tensor,
        x: Tensor,
        weight: Tensor,
        affine: Maybe,
        carry: Maybe,
        grad_x: Maybe,
        grad_weight: Maybe,
        grad_bias: Maybe,
        grad_affine: Maybe,
    ) -> None:
        """All gradients in one pass."""

    @entry_point
    def moments_forward(
        self, stencil: Stencil, x: Tensor, weight: Tensor, affine: Maybe, moments: Tensor
    ) -> None:
        """The mean and biased variance, (2, B, C), of B depthwise stencils that are never stored.

        `weight` is (B, C, K). Branch b skips the taps that `stencil.readers` denies it.
        """

    @entry_point
    def moments_backward(
        self,
        stencil: Stencil,
        grad: Tensor,
        moments: Tensor,
        x: Tensor,
        weight: Tensor,
        affine: Maybe,
        carry: Maybe,
        grad_x: Maybe,
        grad_weight: Maybe,
        grad_affine: Maybe,
    ) -> None:
        """Recomputes each branch's output z, and backpropagates through the branch
        (grad[0] + 2 * grad[1] * (z - mean)) / (the number of outputs in a channel).

        The gradient of a skipped tap is zero.
        """

    @entry_point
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
    ) -> None:
        """out = relu?(stencil(relu?(x)) + bias) + residual, with `weight` (O, C / groups, K).

        With `winners` there is neither `relu` nor `residual`, and `out` is max-pooled.
        """

    @entry_point
    def narrow_dense_forward(
        self,
        stencil: Stencil,
        x: Tensor,
        weight: Tensor,
        bias: Maybe,
        residual: Maybe,
        relu_input: bool,
        relu: bool,
        pool: bool,
        out: Tensor,
    ) -> None:
        """`dense_forward` with no backward, which may round its factors to bf16 or to 8 bits."""

    @entry_point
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
    ) -> None:
        """`relu_out` is the forward's output if it ended in a ReLU."""

    @entry_point
    def block_forward(
        self,
        stencil: Stencil,
        x: Tensor,
        weight: Tensor,
        hidden_bias: Maybe,
        affine: Maybe,
        pointwise: Tensor,
        shortcut: Maybe,
        bias: Maybe,
        out: Tensor,
    ) -> None:
        """out = skip + pointwise @ relu(hidden) + bias, on images, keeping the size.

        hidden is the depthwise stencil of x, with `affine`, plus `hidden_bias`. skip is
        shortcut @ x, or x itself, without `affine`. `pointwise` and `shortcut` are (O, C).
        """

    @entry_point
    def stage_forward(
        self, blocks: Sequence[tuple[Any, ...]], x: Tensor, pool: bool, out: Tensor
    ) -> None:
        """A max-pool if `pool`, then blocks, each as `block_forward`'s arguments but x and `out`.

        Each pixel's hidden values, and each row of `pointwise`, are scaled to 8-bit integers.
        """

    @entry_point
    def gate_forward(
        self, x: Tensor, squeeze: Tensor, squeeze_bias: Maybe, score: Tensor, out: Tensor
    ) -> None:
        """out = sigmoid(3x3(1x1(relu(x)) + squeeze_bias)), with weights (S, C, 1) and (1, S, 9)."""

    @entry_point
    def top_down_forward(
        self, levels: Sequence[tuple[Tensor, ...]], shift: Tensor, out: Tensor
    ) -> None:
        """`functional.top_down`, with each level's features, gate and weight."""

    @entry_point
    def join_forward(self, finer: Tensor, coarser: Tensor, gate: Tensor, out: Tensor) -> None:
        """`out` has the channels of `finer`, and then those of coarser * gate at its size."""

    @entry_point
    def block_backward(
        self,
        stencil: Stencil,
        grad: Tensor,
        x: Tensor,
        weight: Tensor,
        hidden_bias: Maybe,
        affine: Maybe,
        pointwise: Tensor,
        grad_hidden: Tensor,
        grad_pointwise: Maybe,
        grad_bias: Maybe,
    ) -> None:
        """Recomputes hidden and backpropagates as far as it. `depthwise_backward` goes on."""

    @entry_point
    def round_forward(self, weight: Tensor, least: float, factor: float, out: Tensor) -> None:
        """Rounds `weight` (O, C, K) to 16 bits, in any layout, as `ops.rounding` describes."""

    @entry_point
    def pool_forward(self, x: Tensor, out: Tensor, winners: Tensor) -> None:
        """A 2x2 max-pool of images that drops an odd last row or column."""

    @entry_point
    def pool_backward(self, grad: Tensor, winners: Tensor, grad_x: Tensor) -> None:
        """Writes all of `grad_x`, a dropped row or column too."""

    @entry_point
    def fold_forward(
        self, fold: FoldInputs, apart: bool, out: Tensor, out_bias: Maybe, used: Maybe
    ) -> None:
        """`out` is (O, I, K), the sum of the scaled branches, or with `apart` (B, O, I, K).

        With norms it also moves their running statistics, and writes the bias that is left and the
        statistics (2, B, O) that it used. The weights are dense in either layout.
        """

    @entry_point
    def fold_backward(
        self,
        fold: FoldInputs,
        apart: bool,
        used: Maybe,
        grad: Tensor,
        grad_out_bias: Maybe,
        grads: FoldGradients,
    ) -> None:
        """Reads no running statistic. A weight's gradient is dense in either layout."""

    @entry_point
    def mix_forward(
        self,
        fold: FoldInputs,
        owners: Sequence[int],
        interleaved: bool,
        stored: Sequence[Tensor],
        out: Tensor,
        used: Tensor,
    ) -> None:
        """Gathers the statistics of the branches that `ops.mix.Mix` describes, has `fold_forward`
        turn them into scales and a shift, and sums the branches by those.

        `fold` has no weights and no statistics. All activations are dense, in the same layout.
        """

    @entry_point
    def mix_backward(
        self,
        fold: FoldInputs,
        owners: Sequence[int],
        interleaved: bool,
        stored: Sequence[Tensor],
        used: Tensor,
        grad: Tensor,
        grad_stored: Sequence[Maybe],
        grads: FoldGradients,
    ) -> None:
        """`grad_stored` includes what flows back through the statistics."""

    @entry_point
    def deform_forward(
        self,
        geometry: Sequence[int],
        x: Tensor,
        offset: Tensor,
        mask: Maybe,
        weight: Tensor,
        bias: Maybe,
        out: Tensor,
    ) -> None:
        """`offset` and `mask` have x's dtype or the parameters'.

        `weight` is (O, C / groups, kh, kw), and dense in either layout.
        """

    @entry_point
    def deform_backward(
        self,
        geometry: Sequence[int],
        grad: Tensor,
        x: Tensor,
        offset: Tensor,
        mask: Maybe,
        weight: Tensor,
        grad_x: Maybe,
        grad_offset: Maybe,
        grad_mask: Maybe,
        grad_weight: Maybe,
    ) -> None:
        """`grad_weight` has the weight's layout."""

    @entry_point
    def aggregate_forward(
        self,
        geometry: Sequence[int],
        window: Window,
        x: Tensor,
        offset: Tensor,
        mask: Maybe,
        scale: Maybe,
        weight: Maybe,
        bias: Maybe,
        out: Tensor,
    ) -> None:
        """Sums each channel's masked samples, times `weight`, which is (C, 1, kh, kw), if given.

        `scale` is one number, which multiplies the offsets and the taps' distances from the centre.
        In a packed window, `mask` is a view of `offset` that begins at the first mask.
        """

    @entry_point
    def aggregate_backward(
        self,
        geometry: Sequence[int],
        window: Window,
        grad: Tensor,
        x: Tensor,
        offset: Tensor,
        mask: Maybe,
        scale: Maybe,
        weight: Maybe,
        grad_x: Maybe,
        grad_offset: Maybe,
        grad_mask: Maybe,
        grad_weight: Maybe,
    ) -> None:
        """It leaves the padding of packed gradients alone."""
