"""The GPU's deformable sampling kernels. csrc/cuda/kernels.h describes those in CUDA C++."""

from collections.abc import Sequence

from torch import Tensor

from .interface import Kernels, Maybe, Window, entry_point


class SamplingKernels(Kernels):
    @entry_point
    def sample_forward(
        self,
        geometry: Sequence[int],
        window: Window,
        x: Tensor,
        offset: Tensor,
        mask: Maybe,
        scale: Maybe,
        taps: Maybe,
        bias: Maybe,
        run: int,
        out: Tensor,
    ) -> None:
        """The samples' sums, or with `run` the samples themselves."""

    @entry_point
    def sample_differentiate(
        self,
        geometry: Sequence[int],
        window: Window,
        x: Tensor,
        offset: Tensor,
        mask: Maybe,
        scale: Maybe,
        taps: Maybe,
        run: int,
        grad: Maybe,
        grad_offset: Maybe,
        grad_mask: Maybe,
        ordered: bool,
        heads: Maybe,
        nexts: Maybe,
        shares: Maybe,
    ) -> None:
        """The gradients of the offsets and the mask, and the lists of samples."""

    @entry_point
    def sample_gather(
        self,
        geometry: Sequence[int],
        window: Window,
        offset: Tensor,
        taps: Maybe,
        run: int,
        grad: Tensor,
        heads: Tensor,
        nexts: Tensor,
        shares: Tensor,
        grad_x: Tensor,
    ) -> None:
        """The input's gradient, from the lists."""

    @entry_point
    def sample_weight_gradient(
        self,
        geometry: Sequence[int],
        window: Window,
        x: Tensor,
        offset: Tensor,
        mask: Maybe,
        scale: Maybe,
        grad: Tensor,
        partials: Tensor,
    ) -> None:
        """Partial sums of a depthwise weight's gradient."""

    @entry_point
    def fused_deform_forward(
        self,
        geometry: Sequence[int],
        window: Window,
        x: Tensor,
        offset: Tensor,
        mask: Maybe,
        matrix: Tensor,
        bias: Maybe,
        out: Tensor,
    ) -> None:
        """In Triton. `x` is channels-last, and `matrix` is (output, tap, channel) in its dtype."""

    @entry_point
    def fused_deform_backward(
        self,
        geometry: Sequence[int],
        window: Window,
        grad: Tensor,
        x: Tensor,
        offset: Tensor,
        mask: Maybe,
        matrix: Tensor,
        lists: Sequence[Tensor] | None,
        grad_x: Maybe,
        grad_offset: Maybe,
        grad_mask: Maybe,
        grad_weight: Maybe,
    ) -> None:
        """`grad` is channels-last too. `grad_x` needs `lists`, with one for each cell and tap."""
