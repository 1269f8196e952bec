"""Patterns: constant linear maps from a layer's weights to the taps of a stencil."""

from collections.abc import Sequence
from math import prod
from operator import index

Offset = tuple[int, int]
# (pixel, constant, factor of theta): the weight multiplies that pixel by constant + factor * theta.
Term = tuple[Offset, float, float]

NAMES = ("conv", "central", "angular", "radial")
DEFAULT_BRANCHES = NAMES[:3]
MAX_OFFSET = 1024
_RING = ((-1, -1), (-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1))  # clockwise


class Pattern:
    """Weight k multiplies x[a] - theta * x[b], for the k-th of `pairs` (a, b).

    Pixels are (dy, dx) from the window's centre, and b may be None. A layer stores the pattern's
    weights as (out, in / groups, *shape); `shape` is (3, 3) for nine pairs and flat otherwise.
    """

    def __init__(
        self,
        pairs: Sequence[tuple[Sequence[int], Sequence[int] | None]],
        shape: Sequence[int] | None = None,
        name: str = "pattern",
    ) -> None:
        rows: list[tuple[Term, ...]] = []
        for pair in pairs:
            if not isinstance(pair, Sequence) or len(pair) != 2:
                raise ValueError(f"pairs must hold (pixel, pixel or None), not {pair!r}")
            plus: Term = (as_offset(pair[0]), 1.0, 0.0)
            rows.append((plus,) if pair[1] is None else (plus, (as_offset(pair[1]), 0.0, -1.0)))
        if not rows:
            raise ValueError("pairs must not be empty")
        self.rows = tuple(rows)
        self.shape = tuple(shape or ((3, 3) if len(rows) == 9 else (len(rows),)))
        self.name = name
        if prod(self.shape) != len(rows):
            raise ValueError(f"shape {self.shape} does not hold {len(rows)} weights")

    @classmethod
    def from_matrix(
        cls,
        taps: Sequence[Sequence[int]],
        matrix: Sequence[Sequence[float]],
        name: str = "pattern",
    ) -> "Pattern":
        """Weight k multiplies the sum over j of matrix[k][j] * x[taps[j]], whatever theta is."""
        if len(taps) == 0 or any(len(row) != len(taps) for row in matrix):
            raise ValueError(f"matrix must have a column for each of the {len(taps)} taps")
        pattern = cls([((0, 0), None)] * len(matrix), name=name)
        pattern.rows = tuple(
            tuple((as_offset(tap), float(value), 0.0) for tap, value in zip(taps, row, strict=True))
            for row in matrix
        )
        return pattern

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pattern) and (self.rows, self.shape) == (other.rows, other.shape)

    def __hash__(self) -> int:
        return hash(self.rows)

    def __repr__(self) -> str:
        return f"Pattern({self.name!r}, {len(self.rows)} weights)"


Branch = str | Pattern


def as_offset(pixel: Sequence[int]) -> Offset:
    try:
        dy, dx = pixel
        offset = index(dy), index(dx)
    except (TypeError, ValueError):
        raise ValueError(f"a pattern's pixel must be two integers, not {pixel!r}") from None
    if max(abs(offset[0]), abs(offset[1])) > MAX_OFFSET:
        raise ValueError(f"a pattern's pixel must be within {MAX_OFFSET} of the centre: {pixel!r}")
    return offset


def resolve(branch: Branch, kernel_size: tuple[int, int]) -> Pattern:
    """The pattern that a branch names at this kernel size."""
    if isinstance(branch, Pattern):
        return branch
    if branch not in NAMES:
        raise ValueError(f"branches must be among {NAMES} or be Patterns, not {branch!r}")
    if branch in ("angular", "radial") and kernel_size != (3, 3):
        raise ValueError(f"kernel_size must be 3 for {branch!r}, not {kernel_size}")
    rows, columns = (range(-(size // 2), size // 2 + 1) for size in kernel_size)
    grid, centre = [(dy, dx) for dy in rows for dx in columns], (0, 0)
    pairs: list[tuple[Offset, Offset | None]]
    if branch == "conv":
        pairs = [(pixel, None) for pixel in grid]
    elif branch == "central":
        pairs = [(pixel, centre) for pixel in grid]
    elif branch == "angular":
        following = dict(zip(_RING, _RING[1:] + _RING[:1], strict=True))
        pairs = [(pixel, following.get(pixel, centre)) for pixel in grid]
    else:
        pairs = [((2 * dy, 2 * dx), (dy, dx)) for dy, dx in (centre, *sorted(_RING))]
    return Pattern(pairs, kernel_size, branch)
