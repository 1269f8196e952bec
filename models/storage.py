"""Our weight files: safetensors that also record which network they belong to."""

import json
import os
from dataclasses import asdict
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from .authors import State
from .files import atomic_path
from .networks.network import Network, Preprocessing
from .registry import build

SUFFIX = ".safetensors"
FORMAT_VERSION = 1


def save(model: Network, path: str | os.PathLike[str], *, dtype: torch.dtype | None = None) -> None:
    """Writes the weights, name, options and preprocessing, in one step or not at all.

    `dtype` is the type in which floating-point tensors are stored: by default, their own.
    """
    description = describe(model)
    if Path(path).suffix != SUFFIX:
        raise ValueError(f"path must end in {SUFFIX}, but is {path}")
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


def load(path: str | os.PathLike[str]) -> Network:
    """The network that `save` wrote: on the CPU, in the default dtype and in eval mode."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get("pdconv")
            if text is None:
                raise ValueError(f"{path} was not written by pdconv.models.save")
            state = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (not a dict)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is not a safetensors file: {error}") from error
    try:
        model = _described_by(json.loads(text))
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} describes no network that pdconv can build: {error}") from error
    if problem := misfit(state, model):
        raise ValueError(f"{path} does not fit the {model.name} that it describes: {problem}")
    model.load_state_dict(state)
    return model.eval()


def _described_by(record: dict) -> Network:
    if record["version"] != FORMAT_VERSION:
        raise ValueError(f"its format is version {record['version']}, not {FORMAT_VERSION}")
    model = scratch_network(record["network"], record["options"])
    model.preprocessing = Preprocessing(**record["preprocessing"])
    return model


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
