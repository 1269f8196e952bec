"""Compiles and launches the Triton kernels without a GPU, as the operators would.

Prints what their machine code holds, as JSON. A process that interprets Triton cannot compile it,
so this is a program: `python -m tests.support.compile_triton ARCHITECTURE CASE...`, where a case is
`operator,channels,outputs,dtype,layout`, and then perhaps the batch, the side, and "norm".
"""

import json
import re
import sys
from tempfile import NamedTemporaryFile

import torch

from pdconv.kernels import triton as kernels
from pdconv.ops.operator import empty, like
from pdconv.stencil import POINT, Stencil

from .machine_code import SHARED_BYTES, cuobjdump, inspect_binary
from .operators import RADIAL, SQUARE, on_images
from .triton_driver import launching

STENCILS = {
    "1x1": POINT,
    "3x3": Stencil(on_images(SQUARE)),
    "cdcm": Stencil(on_images((r * y, r * x) for r in (5, 7, 9, 11) for y, x in SQUARE)),
    "stdc": Stencil([(t, 0, x) for t, x in SQUARE], replicate_time=True),
    "block": Stencil(on_images(SQUARE)),
    "radial-block": Stencil(on_images(RADIAL)),
}


def launch_case(
    architecture, operator, channels, outputs, dtype, layout, batch=8, side=72, norm=""
):
    channels, outputs, stencil = int(channels), int(outputs), STENCILS[operator]
    batch, side = int(batch), int(side)
    size = (8, side, side) if operator == "stdc" else (side, side)
    x = torch.empty(batch, *size, channels, dtype=getattr(torch, dtype.replace("tf32", "float32")))
    x = x.movedim(-1, 1) if layout == "interleaved" else x.view(batch, channels, *size)
    y, taps = empty(x, (batch, outputs, *size)), len(stencil.taps)
    start = (kernels.Gpu(0, 132, SHARED_BYTES[architecture], dtype == "tf32"), stencil)

    def parameter(*shape):
        return torch.empty(shape, dtype=torch.promote_types(x.dtype, torch.float32))

    bias = parameter(outputs)
    if "block" in operator:
        matrix, affine = parameter(outputs, channels), parameter(2, channels) if norm else None
        inputs = (x, parameter(channels, taps), parameter(channels), affine, matrix)
        kernels.block_forward(*start, *inputs, None if outputs == channels else matrix, bias, y)
        kernels.block_backward(*start, y, *inputs, like(x), matrix, bias)
    else:
        weight = parameter(outputs, channels, taps)
        kernels.dense_forward(*start, x, weight, bias, y, False, True, y, None)
        kernels.dense_backward(*start, y, x, weight, operator == "1x1", None, None, x, weight, bias)


def describe(compiled):
    with NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = cuobjdump("-res-usage", file.name)
        code = inspect_binary("nvdisasm", "--print-code", "--print-line-info", file.name)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    # Activations are loaded in pixels.py, and nothing else is.
    ours = [part for part in code.split("//## File ") if re.match(r'"[^"]*pixels\.py"', part)]
    loads = re.findall(r"\bLDG(?:STS)?\.\S+", "".join(ours))
    widths = [int(re.search(r"\.U?(16|64|128)\b|$", load)[1] or 32) for load in loads]
    return {
        "name": compiled.name,
        "registers": registers,
        "stack": stack,
        "shared": compiled.metadata.shared,
        "warps": compiled.metadata.num_warps,
        "tensor_cores": bool(re.search(r"\bHG?MMA\b", code)),
        "load_bits": sorted(set(widths)),
    }


def main(architecture, *cases):
    def report(compiled):
        print(json.dumps({"case": case} | describe(compiled)), flush=True)

    with launching(int(architecture), report):
        for case in cases:
            launch_case(int(architecture), *case.split(","))


if __name__ == "__main__":
    main(*sys.argv[1:])
