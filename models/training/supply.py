"""Where a run's batches come from: the files, or the caches that its recipe asks for."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from .batches import Batches
from .cache import Cache, read_all
from .clips import Clips
from .datasets import Shot
from .examples import Reader, find_damaged, read_outlined, read_pair, read_square
from .recipes import Recipe
from .teacher import teacher_features
from .windows import Windows
from .world import World


@dataclass(frozen=True)
class Supply:
    recipe: Recipe
    read: Reader
    teacher: Reader | None

    @staticmethod
    def of(
        recipe: Recipe, shots: list[Shot], folder: Path, world: World, progress: bool
    ) -> "Supply":
        """Fills the caches in `folder` that are still empty."""
        read: Reader = read_outlined if recipe.edges else partial(read_square, recipe.stored_size)
        if recipe.cache:
            cache = _cache(recipe, shots, folder)
            read = cache.fill(read_all("caching", read, cache.pairs, progress))
        teacher = None
        if recipe.teacher:
            teacher = teacher_features(recipe.teacher, shots, folder, world.device, progress)
        return Supply(recipe, read, teacher)

    def at_least(self, size: int) -> "Supply":
        """One whose squares need no enlarging to `size`, for plain batches only."""
        if self.recipe.edges or size <= self.recipe.stored_size:
            return self
        return replace(self, read=partial(read_square, size))

    def batches(self, shots: list[Shot], clip_length: int, rank: int, ranks: int) -> Batches:
        if self.recipe.edges:
            return Windows(shots, self.read, self.recipe, rank, ranks)
        return Clips(shots, self.read, self.recipe, clip_length, self.teacher, rank, ranks)


def find_unreadable(
    recipe: Recipe, shots: list[Shot], folder: Path, progress: bool
) -> dict[int, str]:
    """What is wrong with each damaged pair, by its index. Those in a cache have been read."""
    cache = _cache(recipe, shots, folder)
    if recipe.cache and cache.is_filled:
        return {}
    return find_damaged(read_outlined if recipe.edges else read_pair, cache.pairs, progress)


def _cache(recipe: Recipe, shots: list[Shot], folder: Path) -> Cache:
    return Cache(folder, "edges" if recipe.edges else str(recipe.stored_size), shots)
