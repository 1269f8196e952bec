"""What a device's kernels must compute. The operators check arguments and allocate outputs.

Activations are (N, C, H, W) or (N, C, T, H, W), never empty. Those that a kernel reads have any
strides; those that it writes are dense, in either layout, and arrive uninitialised. All share one
dtype. Parameters, statistics and their gradients are contiguous and fp32 (fp64 beside fp64).
A gradient that is None is not wanted. K counts the stencil's taps.

`affine` is (2, C): the stencil reads x * affine[0] + affine[1] inside the image, and zero outside.
`carry`, shaped like x, is added to `grad_x`. `winners` is uint8, shaped and laid out like a 2x2
max-pool's output: 2 * row + column of the window's first maximum, or of its last NaN.
"""

from typing import Protocol

from torch import Tensor

from ..stencil import Stencil

Maybe = Tensor | None


class Kernels(Protocol):
    name: str
    # Whether the dense kernels take strides, groups and `winners`.
    general_dense: bool
    # Whether to fold wide layers' weights with `dense_forward`, and there is a `round_forward`.
    folds_weights: bool

    def refusal(self, operator: str, x: Tensor) -> str | None:
        """Why "depthwise", "moments", "dense", "block", "pool" or "deform" cannot take x.

        torch.compile traces this and `beats_vendor`: there they read no size but the channels.
        """

    def beats_vendor(self, operator: str, x: Tensor, weight: Tensor, stencil: Stencil) -> bool:
        """Whether "dense" or "block" is expected to outrun PyTorch's convolutions.

        A block's `weight` is its pointwise layer's.
        """

    def depthwise_forward(
        self, stencil: Stencil, x: Tensor, weight: Tensor, bias: Maybe, out: Tensor
    ) -> None:
        """`weight` is (C, K)."""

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

    def moments_forward(
        self, stencil: Stencil, x: Tensor, weight: Tensor, affine: Maybe, moments: Tensor
    ) -> None:
        """The mean and biased variance, (2, B, C), of B depthwise stencils that are never stored.

        `weight` is (B, C, K). Branch b skips the taps that `stencil.readers` denies it.
        """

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

    def round_forward(self, weight: Tensor, least: float, factor: float, out: Tensor) -> None:
        """Rounds `weight` (O, C, K) to 16 bits, in any layout, as `ops.rounding` describes."""

    def pool_forward(self, x: Tensor, out: Tensor, winners: Tensor) -> None:
        """A 2x2 max-pool of images that drops an odd last row or column."""

    def pool_backward(self, grad: Tensor, winners: Tensor, grad_x: Tensor) -> None:
        """Writes all of `grad_x`, a dropped row or column too."""
