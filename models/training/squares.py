"""Each photo and its mask as one square of bytes, decoded on demand or once into a cache."""

from pathlib import Path

import numpy as np
from filelock import FileLock

from ..files import atomic_path, remove_unfinished
from ..media.images import as_batch, decoded_bytes, flatten, read_image, resize, size_text
from ..media.masks import Mask, read_mask
from ..memory import naming_memory_faults
from ..threads import each_image
from .datasets import Pair, Shot, fingerprint


def read_pair(pair: Pair) -> tuple[np.ndarray, Mask]:
    image = read_image(pair.image)
    mask = read_mask(pair.mask, pair.coding)
    height, width = image.shape[:2]
    mask_height, mask_width = mask.levels.shape
    # A mask may be stored at another scale, but not turned or cropped.
    if abs(height * mask_width - width * mask_height) > 0.05 * height * mask_width:
        raise ValueError(
            f"{pair.mask} is {size_text(mask.levels)}, but its photo is {size_text(image)}"
        )
    return image, mask


def find_damaged(pairs: list[Pair], progress: bool) -> dict[int, str]:
    """What is wrong with each pair that cannot be read, by its index."""
    faults = {}
    outcomes = each_image("checking", read_pair, pairs, progress, _weigh)
    for index, (_, result) in enumerate(outcomes):
        if isinstance(result, MemoryError):  # The file is sound, and must not be left out.
            raise result
        if isinstance(result, Exception):
            faults[index] = str(result)
    return faults


def _weigh(pair: Pair) -> int:
    return decoded_bytes(pair.image)


def cache_file(side: int, shots: list[Shot], folder: Path) -> Path:
    return folder / f"{side}-{fingerprint(shots, exact=True)}" / "squares.u8"


class Squares:
    """Maps a pair to (side, side, 4) bytes: red, green, blue and the mask.

    If the masks have ignored values, a fifth byte is the share of the pixel that counts.
    """

    def __init__(self, side: int) -> None:
        self.side = side

    def __getitem__(self, pair: Pair) -> np.ndarray:
        image, mask = read_pair(pair)
        with naming_memory_faults(pair.image):
            planes = [flatten(image), mask.levels]
            if mask.ignored is not None:
                planes.append(~mask.ignored * np.uint8(255))
            squares = [resize(as_batch(plane), self.side, self.side) for plane in planes]
            return np.dstack([square[0].permute(1, 2, 0).numpy() for square in squares])


class CachedSquares(Squares):
    """The same bytes, from one file in `folder` that is named for what it holds."""

    def __init__(self, side: int, shots: list[Shot], folder: Path, progress: bool) -> None:
        super().__init__(side)
        pairs = [pair for shot in shots for pair in shot]
        self.rows = {pair: row for row, pair in enumerate(pairs)}
        self._count = len(pairs)
        self.path = cache_file(side, shots, folder)
        self._mapped: np.ndarray | None = None
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path.with_suffix(".lock")):
            if not self.path.exists():
                remove_unfinished(self.path.parent)
                self._write(pairs, progress)

    def _write(self, pairs: list[Pair], progress: bool) -> None:
        with atomic_path(self.path) as partial, open(partial, "wb") as file:
            for _, square in each_image("caching", super().__getitem__, pairs, progress, _weigh):
                if isinstance(square, Exception):
                    raise square
                file.write(square.tobytes())

    def __getitem__(self, pair: Pair) -> np.ndarray:
        if self._mapped is None:
            shape = (self._count, self.side, self.side, -1)
            self._mapped = np.memmap(self.path, np.uint8, "r").reshape(shape)
        return np.array(self._mapped[self.rows[pair]])

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_mapped": None}  # A loader's worker maps the file for itself.
