"""PyTorch's switch for TF32, which the GPU's products follow."""

import torch

from ..tracing import at_compile_time


@at_compile_time
def convolutions_use_tf32() -> bool:
    return torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
