"""Refuses our layers as the `conv` of a YOLO's `Conv`, whose `fuse()` takes it for an nn.Conv2d.

By version and layer, that fails only once training is over, or silently makes a plain convolution
of the raw weights. Neither YOLO asks the layer anything, so the assignment is the place to object.
"""

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from ..counting import Countable

_ADVICE = (
    "import pdconv.yolo, and write a row of the model's YAML as Conv+{0}, or use "
    "pdconv.yolo.ConvNormAct in place of Conv. See 'Ultralytics YOLO' in pdconv's docs/tools.md"
)


def _check(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name != "conv" or not _is_yolo_conv(parent):
        return
    present = getattr(parent, "conv", None)
    if isinstance(child, Countable) and not isinstance(present, Countable):
        kind = type(child).__name__
        raise TypeError(
            f"a {kind} cannot be the conv of a YOLO Conv, whose fuse() would take it for an "
            f"nn.Conv2d: {_ADVICE.format(kind)}"
        )
    # A checkpoint can hold the pair all the same.
    if isinstance(present, Countable) and _is_rebuilt(child, present):
        kind = type(present).__name__
        raise TypeError(
            f"this YOLO's fuse() would make an nn.Conv2d of a {kind}'s raw weights, and change the "
            "output. Skip it, or for difference layers call it on pdconv.fold(model). "
            f"For new models, {_ADVICE.format(kind)}"
        )


def _is_yolo_conv(module: nn.Module) -> bool:
    return any(k.__name__ == "Conv" and hasattr(k, "forward_fuse") for k in type(module).__mro__)


def _is_rebuilt(conv: nn.Module | None, layer: nn.Module) -> bool:
    """`fuse()` gives its convolution a bias, and freezes it."""
    if type(conv) is not nn.Conv2d or conv.bias is None:
        return False
    return not conv.weight.requires_grad and getattr(layer, "bias", None) is None


def install() -> None:
    register_module_module_registration_hook(_check)
