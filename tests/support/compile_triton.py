"""Compiles and launches the Triton kernels without a GPU, as the operators would.

`python -m tests.support.compile_triton ARCHITECTURE CASE...` prints what their machine code holds.
A case is `operator,channels,outputs,dtype,layout`, then perhaps the batch, the side, and "norm".
"""

import re
import sys
from tempfile import NamedTemporaryFile

import torch

from pdconv.kernels import triton as kernels
from pdconv.kernels.cuda_aggregate import channels_last
from pdconv.kernels.interface import Window
from pdconv.kernels.triton.races import disassemble
from pdconv.ops.layouts import empty, like
from pdconv.stencil import POINT, Stencil

from .machine_code import SHARED_BYTES, cuobjdump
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
    channels, outputs, batch, side = map(int, (channels, outputs, batch, side))
    stencil = STENCILS["3x3" if operator == "deform" else operator]
    size = (8, side, side) if operator == "stdc" else (side, side)
    x = torch.empty(batch, *size, channels, dtype=getattr(torch, dtype.replace("tf32", "float32")))
    x = x.movedim(-1, 1) if layout == "interleaved" else x.view(batch, channels, *size)
    y, taps = empty(x, (batch, outputs, *size)), len(stencil.taps)
    start = (kernels.Gpu(0, 132, SHARED_BYTES[architecture], dtype == "tf32"), stencil)

    def parameter(*shape):
        return torch.empty(shape, dtype=torch.promote_types(x.dtype, torch.float32))

    bias = parameter(outputs)
    if operator == "deform":
        given = (start[0], (1,) * 6, Window(3, 3, 1))
        fields = [empty(x, (batch, count, *size)) for count in (18, 9)]
        inputs = (channels_last(x), *fields, x.new_empty(outputs, 9, channels))
        lists = (*torch.empty(2, 4, dtype=torch.int32), x.new_empty(4))
        grads = (x, *fields, parameter(outputs, channels, 3, 3))
        kernels.fused_deform_forward(*given, *inputs, bias, y)
        kernels.fused_deform_backward(*given, channels_last(y), *inputs, lists, *grads)
    elif "block" in operator:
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
    code = disassemble(compiled, "--print-line-info")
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


def describe_cases(architecture, cases):
    kernels = []
    with launching(architecture, lambda found: kernels.append({"case": case} | describe(found))):
        for case in cases:
            launch_case(architecture, *case.split(","))
    return kernels


if __name__ == "__main__":
    print(*describe_cases(int(sys.argv[1]), sys.argv[2:]), sep="\n")
