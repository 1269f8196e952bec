"""What a call does besides taking time: its memory, its FLOPs and the libraries under it."""

import os
from itertools import accumulate
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

from .timing import Call

# By a part of an operator's name, what runs it.
LIBRARIES = {
    "mkldnn_convolution": "oneDNN",
    "mkldnn::_convolution": "oneDNN",
    "cudnn_convolution": "cuDNN",
    "::_conv_depthwise2d": "PyTorch's depthwise kernel",
    "::conv_depthwise3d": "PyTorch's depthwise kernel",
    "slow_conv": "PyTorch's im2col",
    "nnpack_spatial": "NNPACK",
    "torchvision::": "torchvision",
}


class Trace(NamedTuple):
    peak: int  # bytes from PyTorch's allocator, beyond those held before the call
    held: int  # those still held while the call's result lives
    libraries: list[str]


def trace(call: Call, device: torch.device) -> Trace:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    gpu = device.type == "cuda"
    if gpu:
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=not gpu) as profiler:
        result = call()
    assert profiler.profiler is not None and profiler.profiler.kineto_results is not None
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    if gpu:
        peak = torch.cuda.max_memory_allocated(device) - before
        held = torch.cuda.memory_allocated(device) - before
    else:
        levels = [0, *accumulate(event.nbytes() for event in events if event.name() == "[memory]")]
        peak = max(levels)
        held = levels[-1]
    del result
    names = {event.name() for event in events}
    used = {label for part, label in LIBRARIES.items() if any(part in name for name in names)}
    return Trace(peak, held, sorted(used))


def count_flops(call: Call) -> tuple[int, bool]:
    """The FLOPs of the call's products, and whether any of our kernels ran."""
    with FlopCounterMode(display=False) as counter:
        call()
    operators = counter.get_flop_counts().get("Global", {})
    return counter.get_total_flops(), any(str(name).startswith("pdconv") for name in operators)
