"""Launches kernels. Planning and Triton's own look-up happen once for each shape, not each call."""

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, NamedTuple

import triton
from torch import Tensor
from triton.compiler import CompiledKernel

from ...stencil import MAX_CACHED
from ..interface import KernelError
from .races import Race, find_race

INTERPRETED: bool = triton.knobs.runtime.interpret

_race_in = cache(find_race)


class Gpu(NamedTuple):
    device: int
    multiprocessors: int
    shared_bytes: int  # the most that a program may have
    tf32: bool  # whether fp32 products may use it


class Launch:
    """A kernel with all its arguments but the tensors, which come first."""

    def __init__(self, kernel: Any, programs: int, **arguments: Any) -> None:
        self.kernel = kernel
        self.programs = programs
        self.arguments = [arguments.pop(name) for name in kernel.arg_names if name in arguments]
        self.options = arguments
        self._run: Callable[..., None] | None = None

    def __call__(self, *tensors: Any) -> None:
        if self._run is None:
            kernel = self.kernel if INTERPRETED else self.compile_checked(*tensors)
            self._run = kernel[self.programs, 1, 1]
        self._run(*tensors, *self.arguments)

    def compile_checked(self, *tensors: Any) -> CompiledKernel:
        """Machine code without a known race. Both come of pipelining, so that goes if it must."""
        for options in ({}, {"num_stages": 1}):
            compiled = self.compile(*tensors, **options)
            race = _race_in(compiled)
            if race is Race.NONE:
                return compiled
        raise KernelError(
            f"as Triton {triton.__version__} compiles it for this GPU, the kernel {compiled.name} "
            f"{race.value}, even without pipelining: try another version of Triton"
        )

    def compile(self, *tensors: Any, **options: Any) -> CompiledKernel:
        """For images of any size: the compiler learns no integer that is not a constant."""
        arguments = zip(self.kernel.params, (*tensors, *self.arguments), strict=True)
        shown = [arg if param.is_constexpr else _unremarkable(arg) for param, arg in arguments]
        return self.kernel.warmup(*shown, grid=(1,), **self.options | options)


def _unremarkable(argument: Any) -> Any:
    """Triton compiles anew for each integer that is 1 or a multiple of 16, and in a tuple it cannot
    be told not to. So it sees stand-ins of the same width that are neither."""
    if isinstance(argument, tuple):
        return argument._make(map(_unremarkable, argument))  # type: ignore[attr-defined]
    if type(argument) is int:
        return 3 if argument < 2**31 else 2**31 + 3
    return argument


def planned(plan: Callable[..., Callable[..., None]]) -> Callable[..., None]:
    """`planned(plan)(settings, *tensors)` is `plan(*settings, *tensors)(*tensors)`.

    Any of `tensors` may come as its `Pixels`, or be None. The plan must not keep one.
    """
    plans: dict[Hashable, Callable[..., None]] = {}

    def run(settings: tuple[Hashable, ...], *tensors: Any) -> None:
        key = (settings, *[None if x is None else _description(x) for x in tensors])
        launch = plans.get(key)
        if launch is None:
            if len(plans) >= MAX_CACHED:
                plans.clear()
            launch = plan(*settings, *tensors)
            plans[key] = launch
        launch(*tensors)

    return run


def _description(tensor: Any) -> Hashable:
    """All that a plan, or Triton's choice of machine code, depends on."""
    x: Tensor = tensor[0] if isinstance(tensor, tuple) else tensor
    return x.shape, x.stride(), x.dtype, x.data_ptr() % 16 == 0
