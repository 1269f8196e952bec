"""Our layers in Ultralytics' YOLO models. Importing this module extends their YAML files.

A row whose module is written `C2f+DiffConv2d`, or `Conv+CPDC2d(theta=0.7)`, is built as usual, and
its 3x3 `Conv`s then get that layer. The YAML is the place to say so because Ultralytics builds the
model anew from it whenever training starts or resumes.
"""

import ast
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from .folding import absorb_norm, fold
from .held import is_plain, is_plain_norm
from .layers.deform import ModulatedDeformConv2d
from .layers.image import APDC2d, CPDC2d, DiffConv2d, RPDC2d

try:
    from ultralytics.nn import tasks
    from ultralytics.nn.modules import Conv, DWConv, RepConv
except ImportError as error:
    raise ImportError("pdconv.yolo needs Ultralytics: pip install ultralytics") from error

__all__ = ["ConvNormAct"]

_LAYERS = {
    kind.__name__: kind for kind in (APDC2d, CPDC2d, DiffConv2d, ModulatedDeformConv2d, RPDC2d)
}


class ConvNormAct(RepConv):
    """Ultralytics' `Conv` around one of our layers, with the same keys in its state dict.

    It is a `RepConv` only in name: `fuse()` lets those fuse themselves.
    """

    def __init__(self, conv: Any, act: nn.Module | None = None) -> None:
        nn.Module.__init__(self)
        self.conv = conv
        self.bn: nn.Module = nn.BatchNorm2d(conv.out_channels)
        self.act = Conv.default_act if act is None else act

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.bn(self.conv(x)))

    forward_fuse = forward

    def fuse_convs(self) -> None:
        self.conv = fold(self.conv)
        kinds = (nn.Conv2d, ModulatedDeformConv2d)
        mergeable = type(self.conv) in kinds and is_plain(self.conv, type(self.conv).forward)
        if mergeable and is_plain_norm(self.bn) and self.conv.weight.dtype.itemsize >= 4:
            absorb_norm(self.conv, self.bn)
            self.bn = nn.Identity()
        self.requires_grad_(False)


def _parse_layer(text: str) -> Callable[..., nn.Module]:
    """From a name, with or without keyword arguments in brackets."""
    name, _, arguments = text.strip().partition("(")
    if name not in _LAYERS:
        raise ValueError(f"after a '+' must come one of {', '.join(_LAYERS)}, not {text!r}")
    try:
        call: Any = ast.parse(f"f({arguments or ')'}", mode="eval").body
        options = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
        if call.args:
            raise ValueError("an argument has no name")
    except (AttributeError, SyntaxError, ValueError) as error:
        raise ValueError(
            f"{text!r} must look like CPDC2d(theta=0.7), and needs quotes in YAML if it has a comma"
        ) from error
    return partial(_LAYERS[name], **options)


def _swappable(module: Any) -> list[Any]:
    """Its 3x3 `Conv`s, but for those whose parent merges their weights itself."""
    if type(module) in (Conv, DWConv):
        return [module] if module.conv.kernel_size == (3, 3) else []
    if isinstance(module, RepConv) or type(module).__name__ == "RepVGGDW":
        return []
    return [conv for child in module.children() for conv in _swappable(child)]


def _swap(row: Any, text: str) -> None:
    make = _parse_layer(text)
    blocks = _swappable(row)
    if not blocks:
        raise ValueError(f"row {row.i} of the YAML has no 3x3 Conv to take {text}")
    for block in blocks:
        old = block.conv
        window = (old.kernel_size, old.stride, old.padding, old.dilation, old.groups)
        block.__class__ = ConvNormAct
        block.conv = make(old.in_channels, old.out_channels, *window, bias=False)
        if row.i == 0 and isinstance(block.conv, DiffConv2d):
            # Ultralytics reads the image's channels off the model's first parameter.
            block.image_channels = nn.Parameter(torch.empty(0, old.in_channels))
    row.np = sum(parameter.numel() for parameter in row.parameters())


def _with_our_layers(parse_model: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(parse_model)
    def parse(d: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        layers = []
        plain = dict(d)
        for part in ("backbone", "head"):
            plain[part] = []
            for source, repeats, module, arguments in d[part]:
                name, _, layer = module.partition("+")
                plain[part].append([source, repeats, name.strip(), arguments])
                layers.append(layer)
        rows, *others = parse_model(plain, *args, **kwargs)
        for row, layer in zip(rows, layers, strict=True):
            if layer:
                _swap(row, layer)
        return rows, *others

    return parse


tasks.parse_model = _with_our_layers(tasks.parse_model)
