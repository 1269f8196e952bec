"""Calls the kernels directly, and compares them with the operators' references in fp64."""

from itertools import product

import torch

from pdconv.ops.checks import real_dtype
from pdconv.ops.layouts import empty, like

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
LAYOUTS = ["planar", "interleaved"]
SQUARE = list(product((-1, 0, 1), repeat=2))
RADIAL = SQUARE + [(2 * y, 2 * x) for y, x in SQUARE if y or x]


def on_images(offsets):
    return [(0, y, x) for y, x in offsets]


def activation(shape, device, dtype=torch.float32, layout="planar", mean=0.0, scale=1.0):
    """Besides the two dense layouts there are "unaligned" and "gapped" ones, and "expanded"."""
    values = (torch.randn(shape) * scale + mean).to(device, dtype)
    if layout == "expanded":
        return values[:1, :1, ..., :1].expand(shape)
    if "interleaved" in layout:
        values = values.movedim(1, -1).contiguous()
    if "unaligned" in layout:
        values = torch.cat([values.new_zeros(1), values.flatten()])[1:].view(values.shape)
    if "gapped" in layout:
        values = torch.cat([values, torch.full_like(values, torch.nan)], -1).chunk(2, -1)[0]
    return values.movedim(-1, 1) if "interleaved" in layout else values


def parameter(x, *shape):
    return torch.randn(shape).to(x.device, real_dtype(x))


def poisoned(x, shape=None):
    return None if x is None else (like(x) if shape is None else empty(x, shape)).fill_(torch.nan)


def exact(*tensors):
    return [None if x is None else x.cpu().double().requires_grad_() for x in tensors]


def gradients(output, grad, *inputs):
    found = iter(torch.autograd.grad(output, [x for x in inputs if x is not None], exact(grad)))
    return [None if x is None else next(found) for x in inputs]


def assert_close(results, expected, precision=None, products=1):
    """To a few roundings of the largest value, in each result's dtype or else in `precision`.

    `products` says how many in a row have had their operands rounded to 16 bits.
    """
    for result, value in zip(results, expected, strict=True):
        if result is not None:
            dtype = precision or result.dtype
            roundings = products if dtype.itemsize == 2 else 64
            tolerance = roundings * torch.finfo(dtype).eps * max(value.abs().max().item(), 0.01)
            torch.testing.assert_close(result.cpu().double(), value, rtol=0, atol=tolerance)
