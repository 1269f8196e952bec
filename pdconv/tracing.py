"""Keeps the work that depends on settings alone out of compiled graphs."""

from collections.abc import Callable
from functools import wraps
from itertools import count
from types import SimpleNamespace
from typing import Any, ParamSpec, TypeVar

import torch

from . import torch_private
from .torch_private import forward_mode_is_on, functorch_is_on

# Any other tensor is a subclass that wants to see what is done to it.
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# Dynamo calls methods only on objects that it can find again, so results get a home here.
_results = SimpleNamespace()
_numbers = count()


def at_compile_time(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Makes torch.compile run `function` while it traces, and specialise on its arguments."""

    def evaluate(*args: Any, **kwargs: Any) -> str:
        name = f"result_{next(_numbers)}"
        setattr(_results, name, function(*args, **kwargs))
        return name

    torch_private.mark_constant(evaluate)

    @wraps(function)
    def wrapper(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if not torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        keywords = {key: _specialised(value) for key, value in kwargs.items()}
        return getattr(_results, evaluate(*_specialised(args), **keywords))

    return wrapper


@at_compile_time
def exporting() -> bool:
    """Traced by PyTorch 2.11's torch.compile, `is_exporting` itself would always answer True."""
    return torch.compiler.is_exporting()


def _specialised(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return tuple([_specialised(item) for item in value])
    if isinstance(value, (int, float)):
        return torch.fx.experimental.symbolic_shapes.guard_scalar(value)
    return value


def transformed() -> bool:
    """Whether a torch.func transform or forward-mode differentiation is watching."""
    return functorch_is_on() or forward_mode_is_on()


def present_shape(x: torch.Tensor) -> tuple[int, ...]:
    """While compiling for any size, the shape of the example that is being traced."""
    hint = _size_hint().function
    return tuple([hint(size) for size in x.shape])


@at_compile_time
def _size_hint() -> SimpleNamespace:
    return SimpleNamespace(function=torch_private.size_hint_function())
