"""Deformable convolution as ONNX's own DeformConv, for both of PyTorch's exporters."""

import inspect
from typing import Any

import torch
from torch import Tensor

from ..kernels.interface import Maybe
from ..tracing import at_compile_time
from .deform_geometry import Geometry
from .deform_reference import reference

FIRST_OPSET = 19


def stock(
    x: Tensor, offset: Tensor, mask: Maybe, weight: Tensor, bias: Maybe, geometry: Geometry
) -> Tensor:
    """DeformConv while it is being exported, and otherwise the plain PyTorch form."""
    compute = _onnx_node if _exporting_deform_conv() else reference
    return compute(x, offset, mask, weight, bias, geometry)


def _exporting_deform_conv() -> bool:
    """Whether an export to ONNX is under way, at an opset that has DeformConv."""
    # The first test keeps torch.onnx, which is slow to import, out of ordinary calls.
    return (torch.compiler.is_exporting() or torch.jit.is_tracing()) and _opset_has_it()


@at_compile_time
def _opset_has_it() -> bool:
    """The exporter tells nobody its opset, and writes a node that the opset lacks without a word.

    So this reads the argument of the running `torch.onnx.export`. Plain operators are always valid.
    """
    export = inspect.unwrap(torch.onnx.export).__code__
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not export:
        frame = frame.f_back
    if frame is None:
        return False
    opset = frame.f_locals.get("opset_version", 0)
    return opset is None or opset >= FIRST_OPSET  # the default is later


def _onnx_node(
    x: Tensor, offset: Tensor, mask: Maybe, weight: Tensor, bias: Maybe, geometry: Geometry
) -> Tensor:
    kernel = [int(length) for length in weight.shape[2:]]
    attributes: dict[str, Any] = {
        "kernel_shape": kernel,
        "strides": list(geometry[:2]),
        "dilations": list(geometry[2:4]),
        "pads": [int(side) for side in geometry[4:]],
        "group": int(x.shape[1] // weight.shape[1]),
        "offset_group": int(offset.shape[1]) // (2 * kernel[0] * kernel[1]),
    }
    # The tracing exporter can leave out only the last inputs.
    bias = weight.new_zeros(int(weight.shape[0])) if bias is None else bias
    given = [tensor for tensor in (x, weight, offset, bias, mask) if tensor is not None]
    inputs = [tensor if tensor.dtype == x.dtype else tensor.to(x.dtype) for tensor in given]
    if torch.jit.is_tracing():
        result = reference(x, offset, mask, weight, bias, geometry)
        return _TracedNode.apply(attributes, result, *inputs)
    shape = (x.shape[0], weight.shape[0], *offset.shape[2:])
    return torch.onnx.ops.symbolic(
        "DeformConv", inputs, attributes, dtype=x.dtype, shape=shape, version=FIRST_OPSET
    )


class _TracedNode(torch.autograd.Function):
    """Stands for `result`, whose own operators the exporter then drops as unused."""

    @staticmethod
    def forward(ctx: Any, attributes: dict[str, Any], result: Tensor, *inputs: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def symbolic(graph: Any, attributes: dict[str, Any], result: Any, *inputs: Any) -> Any:
        integers = {f"{name}_i": value for name, value in attributes.items()}
        return graph.op("DeformConv", *inputs, **integers).setType(result.type())
