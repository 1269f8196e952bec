"""The GPU kernels that use tensor cores. Importing this imports Triton."""

from .block import block_backward, block_forward
from .dense import dense_backward, dense_forward

__all__ = ["block_backward", "block_forward", "dense_backward", "dense_forward"]
