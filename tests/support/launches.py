"""Records what an H100 would be asked to launch, and runs none of it.

`python -m tests.support.launches` lists those of each kind of layer, and of SDNet, at batch 1.
"""

import ctypes
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple
from unittest import mock

import pdconv.models as models
import torch

import pdconv
from pdconv.kernels import REGISTRY

from . import builds
from .providers import EmulatedKernels

MULTIPROCESSORS = 132
# The widths and sides of SDNet's first three stages.
STAGES = [(60, 160), (120, 80), (240, 40)]
LAYERS = {
    "depthwise": lambda width: pdconv.DiffConv2d(width, width, padding=1, groups=width),
    "9x9 depthwise": lambda width: pdconv.CPDC2d(width, width, 9, padding=4, groups=width),
    "dense": lambda width: pdconv.CPDC2d(width, 24, padding=1),
    "block": lambda width: pdconv.DiffBlock2d(width, width),
    "block with a shortcut": lambda width: pdconv.DiffBlock2d(width, width, shortcut=True),
    "block with norms": lambda width: pdconv.DiffBlock2d(width, width, norm=True),
    "deformable": lambda width: pdconv.ModulatedDeformConv2d(width, 24, 3, padding=1),
}


class Launched(NamedTuple):
    name: str  # of a Triton kernel, or of a CUDA entry point
    blocks: int
    shape: tuple[int, ...]  # of the call's first tensor


class _Recorder(EmulatedKernels):
    def __init__(self, module, multiprocessors):
        super().__init__(module)
        self.multiprocessors = multiprocessors
        self.launches = []

    def _launch(self, kernel, *arguments):
        self.entry = getattr(kernel, "__name__", None)
        self.shape = tuple(next(x for x in arguments if isinstance(x, torch.Tensor)).shape)
        super()._launch(kernel, *arguments)

    def record(self, name, blocks):
        self.launches.append(Launched(name or self.entry, blocks, self.shape))


@contextmanager
def recorded(multiprocessors=MULTIPROCESSORS):
    """Yields the list of launches. Operators take CPU tensors, and their results mean nothing."""
    from pdconv.kernels.triton.launches import Launch  # once Triton knows whether to interpret

    module = builds.load("cuda", "_cuda")
    recorder = _Recorder(module, multiprocessors)
    observer = ctypes.CFUNCTYPE(None, ctypes.c_uint)(partial(recorder.record, None))
    hook = ctypes.c_void_p.in_dll(ctypes.CDLL(module.__file__), "launch_observer")

    def record_triton(launch, *_):
        recorder.record(launch.kernel.fn.__name__, launch.programs)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(REGISTRY, cpu=recorder))
        stack.enter_context(mock.patch.object(Launch, "__call__", record_triton))
        stack.callback(setattr, hook, "value", None)
        hook.value = ctypes.cast(observer, ctypes.c_void_p).value
        yield recorder.launches


def layer_step(name, width, side, dtype):
    x = torch.zeros(1, side, side, width, dtype=dtype).movedim(3, 1).requires_grad_()
    with recorded() as launches:
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
            y = LAYERS[name](width)(x)
        y.backward(torch.zeros_like(y))
    return launches


def sdnet_inference():
    network = pdconv.fold(models.create("sdnet").eval(), fused=True)
    with recorded() as launches, torch.no_grad():
        network(torch.zeros(1, 3, 320, 320).contiguous(memory_format=torch.channels_last))
    return launches


if __name__ == "__main__":
    steps = {
        (name, *stage): layer_step(name, *stage, torch.bfloat16)
        for name in LAYERS
        for stage in STAGES
    }
    for case, launches in (*steps.items(), ("SDNet inference", sdnet_inference())):
        print(case, *[f"{launch.name}:{launch.blocks}" for launch in launches])
