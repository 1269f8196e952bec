"""The GPU kernels that use tensor cores. Importing this imports Triton."""

from .block import block_backward, block_forward
from .deform_backward import fused_deform_backward
from .deform_forward import fused_deform_forward
from .dense import dense_backward, dense_forward
from .launches import Gpu

__all__ = [
    "Gpu",
    "block_backward",
    "block_forward",
    "dense_backward",
    "dense_forward",
    "fused_deform_backward",
    "fused_deform_forward",
]
