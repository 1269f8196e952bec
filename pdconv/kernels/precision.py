"""PyTorch's switch for TF32, which the GPU's products follow."""

import torch

from ..stencil import constant_when_compiled


@constant_when_compiled
def convolutions_use_tf32() -> bool:
    return torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
