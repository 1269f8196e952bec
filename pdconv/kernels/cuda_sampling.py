"""The GPU's deformable sampling kernels, which csrc/cuda/kernels.h describes."""

from collections.abc import Sequence

from torch import Tensor

from .interface import Kernels, Maybe, entry_point


class SamplingKernels(Kernels):
    @entry_point
    def deform_columns(
        self,
        geometry: Sequence[int],
        x: Tensor,
        offset: Tensor,
        mask: Maybe,
        weight: Tensor,
        columns: Tensor,
    ) -> None:
        """Writes the samples."""

    @entry_point
    def deform_filter(
        self,
        geometry: Sequence[int],
        x: Tensor,
        offset: Tensor,
        mask: Maybe,
        weight: Tensor,
        taps: Maybe,
        bias: Maybe,
        out: Tensor,
    ) -> None:
        """The forward of a depthwise layer."""

    @entry_point
    def deform_filter_gradient(
        self,
        geometry: Sequence[int],
        x: Tensor,
        offset: Tensor,
        mask: Maybe,
        weight: Tensor,
        grad: Tensor,
        partials: Tensor,
    ) -> None:
        """Partial sums of a depthwise weight's gradient."""

    @entry_point
    def deform_differentiate(
        self,
        geometry: Sequence[int],
        x: Tensor,
        offset: Tensor,
        mask: Maybe,
        weight: Tensor,
        incoming: Tensor,
        taps: Maybe,
        wide: bool,
        columns: Maybe,
        grad_x: Maybe,
        grad_offset: Maybe,
        grad_mask: Maybe,
    ) -> None:
        """The gradients of the input, the offsets and the mask."""

    @entry_point
    def deform_keys(
        self,
        geometry: Sequence[int],
        x: Tensor,
        offset: Tensor,
        mask: Maybe,
        weight: Tensor,
        keys: Tensor,
    ) -> None:
        """What to sort the samples by."""

    @entry_point
    def deform_scatter_in_order(
        self,
        geometry: Sequence[int],
        x: Tensor,
        offset: Tensor,
        mask: Maybe,
        weight: Tensor,
        incoming: Tensor,
        taps: Maybe,
        keys: Tensor,
        order: Tensor,
        grad_x: Tensor,
    ) -> None:
        """The input's gradient, without atomics."""
