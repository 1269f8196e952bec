"""An array for each pair, computed once into a file and mapped from there."""

from collections.abc import Iterable, Iterator
from itertools import accumulate
from pathlib import Path

import numpy as np
from filelock import FileLock

from ..files import atomic_path, remove_unfinished
from ..threads import each_image
from .datasets import Pair, Shot, fingerprint
from .examples import Reader, weigh


class Cache:
    """It lies in a subfolder of `folder` that is named for its `kind` and for the files."""

    def __init__(
        self, folder: Path, kind: str, shots: list[Shot], dtype: type[np.generic] = np.uint8
    ) -> None:
        self.pairs = [pair for shot in shots for pair in shot]
        self._path = folder / f"{kind}-{fingerprint(shots, exact=True)}" / "arrays.bin"
        self._dtype = dtype
        self._places: dict[Pair, tuple[int, np.ndarray]] = {}
        self._mapped: np.ndarray | None = None

    @property
    def is_filled(self) -> bool:
        return self._path.exists()

    def fill(self, arrays: Iterable[np.ndarray]) -> "Cache":
        """Takes one array for each of `pairs`, unless an earlier run has stored them."""
        shapes_path = self._path.with_name("shapes.npy")
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self._path.with_suffix(".lock")):
            if not self.is_filled:
                remove_unfinished(self._path.parent)
                self._write(arrays, shapes_path)
        shapes = np.load(shapes_path)
        starts = accumulate(shapes.prod(1).tolist(), initial=0)
        self._places = dict(zip(self.pairs, zip(starts, shapes, strict=False), strict=True))
        return self

    def _write(self, arrays: Iterable[np.ndarray], shapes_path: Path) -> None:
        shapes = []
        with atomic_path(self._path) as partial, open(partial, "wb") as file:
            for array in arrays:
                shapes.append(array.shape)
                file.write(array.astype(self._dtype, copy=False).tobytes())
            with atomic_path(shapes_path) as partial_shapes:
                np.save(partial_shapes, shapes)

    def __call__(self, pair: Pair) -> np.ndarray:
        """A view that cannot be written to."""
        if self._mapped is None:
            self._mapped = np.asarray(np.memmap(self._path, self._dtype, "r"))
        start, shape = self._places[pair]
        return self._mapped[start : start + shape.prod()].reshape(shape)

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_mapped": None}  # A loader's worker maps the file for itself.


def read_all(label: str, read: Reader, pairs: list[Pair], progress: bool) -> Iterator[np.ndarray]:
    for _, array in each_image(label, read, pairs, progress, weigh):
        if isinstance(array, Exception):
            raise array
        yield array
