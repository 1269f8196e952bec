"""Features of each photo from a pretrained vision transformer, for a backbone to imitate."""

import hashlib
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..extras import require
from ..networks.network import Preprocessing
from ..runtime import is_bf16_cpu, normalised
from .cache import Cache, read_all
from .datasets import Pair, Shot
from .examples import read_square

GRID = 16  # Patches along a photo's side.
FEATURES = 64  # The principal components that are kept. A small network can learn no more.
SAMPLE = 256  # The photos from which those are found.
BATCH = 8


def teacher_features(
    name: str, shots: list[Shot], folder: Path, device: torch.device, progress: bool
) -> Cache:
    """Maps a pair to (FEATURES, GRID, GRID). `name` is a Hugging Face model's name or folder."""
    kind = f"teacher-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    cache = Cache(folder, kind, shots, np.float16)
    return cache.fill(_reduced_features(name, cache.pairs, device, progress))


def _reduced_features(
    name: str, pairs: list[Pair], device: torch.device, progress: bool
) -> Iterator[np.ndarray]:
    teacher = _load(name).to(device, torch.bfloat16 if is_bf16_cpu(device) else torch.float32)
    sample = pairs[:: max(len(pairs) // SAMPLE, 1)]
    patches = torch.cat(list(_features(teacher, sample, False))).flatten(0, 1)
    mean = patches.mean(0)
    components = torch.linalg.eigh(patches.T.cov()).eigenvectors[:, -FEATURES:]
    for features in _features(teacher, pairs, progress):
        yield from ((features - mean) @ components).mT.unflatten(2, (GRID, GRID)).numpy()


def _load(name: str) -> Any:
    transformers = require("transformers", "teacher")
    transformers.logging.disable_progress_bar()
    try:
        teacher = transformers.AutoModel.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot load the teacher {name}: {str(error).splitlines()[0]}") from error
    if not teacher.config.model_type.startswith("dinov2") or teacher.config.hidden_size < FEATURES:
        raise ValueError(
            f"the teacher must be a DINOv2 model with at least {FEATURES} features, "
            f"which {name} is not"
        )
    return teacher.eval()


@torch.no_grad()
def _features(teacher: Any, pairs: list[Pair], progress: bool) -> Iterator[Tensor]:
    """Batches of (N, GRID * GRID, the teacher's width)."""
    read = partial(read_square, GRID * teacher.config.patch_size)
    squares = read_all("teacher", read, pairs, progress)
    while batch := list(islice(squares, BATCH)):
        pixels = torch.from_numpy(np.stack(batch)).to(teacher.device)
        images = normalised(pixels.permute(0, 3, 1, 2)[:, :3] / 255, Preprocessing())
        tokens = teacher(images.to(teacher.dtype)).last_hidden_state
        yield tokens[:, -GRID * GRID :].float().cpu()  # The first tokens are not patches.
