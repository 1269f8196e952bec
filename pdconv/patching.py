"""Runs torchvision's deformable convolution on our kernels, in code that is left as it is."""

from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor

from .ops.checks import no_autocast
from .ops.deform import deform_conv2d


class Patch:
    """What `patch_torchvision` returns. `undo`, or the end of a `with`, restores what it found."""

    def __init__(self, function: FunctionType, code: CodeType) -> None:
        self._function = function
        self._found = function.__code__
        function.__code__ = code

    def undo(self) -> None:
        self._function.__code__ = self._found

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch_torchvision() -> Patch:
    """Makes `torchvision.ops.deform_conv2d` and `DeformConv2d` run on our kernels, in all threads.

    Call it once, or use it in a `with`. Outputs keep torchvision's dtype and layout.
    """
    from torchvision.ops import deform_conv2d as theirs

    # Other modules hold the function itself, so its body is replaced and not its name.
    theirs.__globals__[_run_on_pdconv.__name__] = _run_on_pdconv
    return Patch(theirs, _body.__code__)


def _body(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: tuple[int, int] = (1, 1),
    padding: tuple[int, int] = (0, 0),
    dilation: tuple[int, int] = (1, 1),
    mask: Tensor | None = None,
) -> Tensor:
    """It runs among torchvision's globals."""
    if torch.jit.is_scripting():
        window = (stride, padding, dilation)
        output = torch.ops.pdconv.deform_conv2d(input, offset, weight, bias, *window, mask)
        return output.to(input.dtype).contiguous()
    else:  # TorchScript skips only a branch, and not what follows a return
        return _run_on_pdconv(input, offset, weight, bias, stride, padding, dilation, mask)


def _run_on_pdconv(input: Tensor, *arguments: Any) -> Tensor:
    if isinstance(input, torch.fx.Proxy):
        return input.tracer.create_proxy("call_function", _run_on_pdconv, (input, *arguments), {})
    with no_autocast(input):
        return deform_conv2d(input, *arguments).contiguous()
