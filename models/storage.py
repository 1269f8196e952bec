"""Our weight files: safetensors that also record which network they belong to."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from .files import StrPath, atomic_path
from .formats import WEIGHTS_SUFFIX, State, check_has_content, check_version
from .networks.network import Network, Preprocessing
from .registry import build

FORMAT_VERSION = 1


def save(model: Network, path: StrPath, *, dtype: torch.dtype | None = None) -> None:
    """Writes the weights, name, options and preprocessing, in one step or not at all.

    `dtype` is the type in which floating-point tensors are stored: by default, their own.
    """
    description = describe(model)
    if Path(path).suffix != WEIGHTS_SUFFIX:
        raise ValueError(f"path must end in {WEIGHTS_SUFFIX}, but is {path}")
    if dtype is not None and not dtype.is_floating_point:
        raise TypeError(f"dtype must be floating point, not {dtype}")
    state = {key: _stored(key, value, dtype) for key, value in model.state_dict().items()}
    if problem := misfit(state, scratch_network(model.name, model.options)):
        raise ValueError(
            f"this {model.name} has been folded or altered, and would not load again: {problem}"
        )
    with atomic_path(path) as temporary:
        temporary.write_bytes(safetensors.torch.save(state, {"pdconv": description}))


def describe(model: Network) -> str:
    """The JSON that our files carry beside the weights."""
    if not isinstance(model, Network):
        raise TypeError(f"model must be a network from create or load, not {type(model).__name__}")
    record = {
        "version": FORMAT_VERSION,
        "network": model.name,
        "options": model.options,
        "preprocessing": asdict(model.preprocessing),
    }
    return json.dumps(record)


def _stored(key: str, tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    tensor = tensor.cpu().contiguous()
    if dtype is None or not tensor.is_floating_point():
        return tensor
    stored = tensor.to(dtype)
    if (tensor.isfinite() & ~stored.isfinite()).any():
        raise ValueError(f"{key} reaches {tensor.abs().max():.3g}, which overflows {dtype}")
    return stored


def load(path: StrPath) -> Network:
    """The network that `save` wrote: on the CPU, in the default dtype and in eval mode."""
    path = Path(path)
    check_has_content(path)
    try:
        with safetensors.safe_open(path, "pt") as file:
            model = _described_by(path, (file.metadata() or {}).get("pdconv"))
            state = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (not a dict)
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is damaged, cut short, or not a safetensors file ({error})"
        ) from error
    if problem := misfit(state, model):
        raise ValueError(f"{path} does not fit the {model.name} that it describes: {problem}")
    model.load_state_dict(state)
    return model.eval()


def _described_by(path: Path, description: str | None) -> Network:
    if description is None:
        raise ValueError(f"{path} was not written by pdconv, and does not record its network")
    with _naming_faults(path):
        record = json.loads(description)
        version = record["version"]
    check_version(path, version, FORMAT_VERSION)
    with _naming_faults(path):
        model = scratch_network(record["network"], record["options"])
        model.preprocessing = Preprocessing(**record["preprocessing"])
    return model


@contextmanager
def _naming_faults(path: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} describes no network that pdconv can build: {cause}") from error


def scratch_network(name: str, options: dict) -> Network:
    """A network whose weights don't matter, built without disturbing a seeded run."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        return build(name, options)


def misfit(state: State, module: nn.Module) -> str | None:
    """Why `state` is not the module's, or None if it is."""
    expected = module.state_dict()
    for key, tensor in expected.items():
        if key not in state:
            return f"it lacks {key}"
        if state[key].shape != tensor.shape:
            return f"its {key} has shape {tuple(state[key].shape)}, not {tuple(tensor.shape)}"
    return next((f"it has an extra {key}" for key in state if key not in expected), None)
