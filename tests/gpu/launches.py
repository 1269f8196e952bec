"""Records what an H100 would be asked to launch, and runs none of it.

`python -m tests.gpu.launches` lists the launches of SDNet at batch 1.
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


class Launched(NamedTuple):
    name: str  # of a Triton kernel, or of a CUDA entry point
    blocks: int
    threads: int
    shape: tuple[int, ...]  # of the call's first tensor


class _Recorder(EmulatedKernels):
    multiprocessors = MULTIPROCESSORS

    def __init__(self, module):
        super().__init__(module)
        self.launches = []

    def _launch(self, kernel, *arguments):
        self.entry = getattr(kernel, "__name__", None)
        self.shape = tuple(next(x for x in arguments if isinstance(x, torch.Tensor)).shape)
        super()._launch(kernel, *arguments)

    def record(self, name, blocks, threads):
        self.launches.append(Launched(name or self.entry, blocks, threads, self.shape))


@contextmanager
def recorded():
    """Yields the list of launches. Operators take CPU tensors, and their results mean nothing."""
    from pdconv.kernels.triton.launches import Launch  # once Triton knows whether to interpret

    module = builds.load("cuda", "_cuda")
    recorder = _Recorder(module)
    observer = ctypes.CFUNCTYPE(None, ctypes.c_uint, ctypes.c_uint)(partial(recorder.record, None))
    hook = ctypes.c_void_p.in_dll(ctypes.CDLL(module.__file__), "launch_observer")

    def record_triton(launch, *_):
        warps = launch.options.get("num_warps", 4)
        recorder.record(launch.kernel.fn.__name__, launch.programs, 32 * warps)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(REGISTRY, cpu=recorder))
        stack.enter_context(mock.patch.object(Launch, "__call__", record_triton))
        stack.callback(setattr, hook, "value", None)
        hook.value = ctypes.cast(observer, ctypes.c_void_p).value
        yield recorder.launches


def sdnet_inference():
    network = pdconv.fold(models.create("sdnet").eval(), fused=True)
    with recorded() as launches, torch.no_grad():
        network(torch.zeros(1, 3, 320, 320).contiguous(memory_format=torch.channels_last))
    return launches


if __name__ == "__main__":
    print(*sdnet_inference(), sep="\n")
