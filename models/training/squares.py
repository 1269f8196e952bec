"""Each photo and its mask as one square of bytes, decoded on demand or once into a cache."""

from pathlib import Path

import numpy as np
from filelock import FileLock

from ..files import atomic_path, remove_unfinished
from ..media.images import as_batch, read_image, read_mask, resize, size_text
from ..threads import each_image
from .datasets import Pair, Shot, fingerprint


def read_pair(pair: Pair) -> tuple[np.ndarray, np.ndarray]:
    image, mask = read_image(pair.image), read_mask(pair.mask)
    (height, width), (mask_height, mask_width) = image.shape[:2], mask.shape
    # A mask may be stored at another scale, but not turned or cropped.
    if abs(height * mask_width - width * mask_height) > 0.05 * height * mask_width:
        raise ValueError(f"{pair.mask} is {size_text(mask)}, but its photo is {size_text(image)}")
    return image, mask


def find_damaged(pairs: list[Pair], progress: bool) -> dict[int, str]:
    """What is wrong with each pair that cannot be read, by its index."""
    outcomes = enumerate(each_image("checking", read_pair, pairs, progress))
    return {index: str(result) for index, (_, result) in outcomes if isinstance(result, Exception)}


def cache_file(side: int, shots: list[Shot], folder: Path) -> Path:
    return folder / f"{side}-{fingerprint(shots, dated=True)}" / "squares.u8"


class Squares:
    """Maps a pair to (side, side, 4) bytes: red, green, blue and the mask."""

    def __init__(self, side: int) -> None:
        self.side = side

    def __getitem__(self, pair: Pair) -> np.ndarray:
        parts = [resize(as_batch(part), self.side, self.side) for part in read_pair(pair)]
        return np.dstack([part[0].permute(1, 2, 0).numpy() for part in parts])


class CachedSquares(Squares):
    """The same bytes, from one file in `folder` that is named for what it holds."""

    def __init__(self, side: int, shots: list[Shot], folder: Path, progress: bool) -> None:
        super().__init__(side)
        pairs = [pair for shot in shots for pair in shot]
        self.rows = {pair: row for row, pair in enumerate(pairs)}
        self.path = cache_file(side, shots, folder)
        self._mapped: np.ndarray | None = None
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path.with_suffix(".lock")):
            if not self.path.exists():
                remove_unfinished(self.path)
                self._write(pairs, progress)

    def _write(self, pairs: list[Pair], progress: bool) -> None:
        with atomic_path(self.path) as partial, open(partial, "wb") as file:
            for _, square in each_image("caching", super().__getitem__, pairs, progress):
                if isinstance(square, Exception):
                    raise square
                file.write(square.tobytes())

    def __getitem__(self, pair: Pair) -> np.ndarray:
        if self._mapped is None:
            self._mapped = np.memmap(self.path, np.uint8, "r").reshape(-1, self.side, self.side, 4)
        return np.array(self._mapped[self.rows[pair]])

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_mapped": None}  # A loader's worker maps the file for itself.
