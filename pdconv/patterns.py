"""Patterns: constant linear maps from a layer's weights to the taps of a stencil."""

from collections.abc import Sequence
from itertools import product
from math import prod
from operator import index

# (dy, dx), or (dt, dy, dx).
Offset = tuple[int, ...]
# (pixel, constant, factor of theta): the weight multiplies that pixel by constant + factor * theta.
Term = tuple[Offset, float, float]

NAMES = ("conv", "central", "angular", "radial")
DEFAULT_BRANCHES = NAMES[:3]
# RepVGG's other branches, which read the centre alone. The identity's one weight is a constant.
IDENTITY = "identity"
POINT_NAMES = ("1x1", IDENTITY)
# The central differences in 3D.
VOLUME_NAMES = ("st", "t", "tr")
MAX_OFFSET = 1024
_RING = ((-1, -1), (-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1))  # clockwise


class Pattern:
    """Weight k multiplies x[a] - theta * x[b], for the k-th of `pairs` (a, b).

    Pixels are (dy, dx) from the window's centre, or for `CPDC3d` (dt, dy, dx), and b may be None.
    A layer stores the pattern's weights as (out, in / groups, *shape). By default `shape` is (3, 3)
    for nine pairs in 2D, (3, 3, 3) for 27 in 3D, and flat otherwise.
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
        if len({len(pixel) for terms in rows for pixel, _, _ in terms}) > 1:
            raise ValueError("a pattern's pixels must all be (dy, dx), or all (dt, dy, dx)")
        self.shape = tuple(
            shape or ((3,) * self.axes if len(rows) == 3**self.axes else (len(rows),))
        )
        self.name = name
        if prod(self.shape) != len(rows):
            raise ValueError(f"shape {self.shape} does not hold {len(rows)} weights")

    @property
    def axes(self) -> int:
        return len(self.rows[0][0][0])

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
        cls([(tap, None) for tap in taps])  # which checks them
        pattern = cls([(taps[0], None)] * len(matrix), name=name)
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


def as_offset(pixel: Sequence[int], axes: Sequence[int] = (2, 3)) -> Offset:
    try:
        offset = tuple(map(index, pixel))
    except TypeError:
        offset = ()
    if len(offset) not in axes:
        count = "two or three" if 3 in axes else "two"
        raise ValueError(f"a pattern's pixel must be {count} integers, not {pixel!r}")
    if max(map(abs, offset)) > MAX_OFFSET:
        raise ValueError(f"a pattern's pixel must be within {MAX_OFFSET} of the centre: {pixel!r}")
    return offset


def resolve(branch: Branch, kernel_size: tuple[int, ...]) -> Pattern:
    """The pattern that a branch names at this kernel size, which has two axes or three."""
    if isinstance(branch, Pattern):
        if branch.axes != len(kernel_size):
            raise ValueError(f"{branch} has {branch.axes} axes, and the layer {len(kernel_size)}")
        return branch
    grid = list(product(*[range(-(size // 2), size // 2 + 1) for size in kernel_size]))
    if len(kernel_size) == 3:
        return _in_3d(branch, grid, kernel_size)
    if branch not in (*NAMES, *POINT_NAMES):
        names = (*NAMES, *POINT_NAMES)
        raise ValueError(f"branches must be among {names} or be Patterns, not {branch!r}")
    if branch in ("angular", "radial") and kernel_size != (3, 3):
        raise ValueError(f"kernel_size must be 3 for {branch!r}, not {kernel_size}")
    centre = (0, 0)
    pairs: list[tuple[Offset, Offset | None]]
    if branch in POINT_NAMES:
        return Pattern([(centre, None)], (1, 1), branch)
    if branch == "conv":
        pairs = [(pixel, None) for pixel in grid]
    elif branch == "central":
        pairs = [(pixel, centre) for pixel in grid]
    elif branch == "angular":
        following: dict[Offset, Offset] = dict(zip(_RING, _RING[1:] + _RING[:1], strict=True))
        pairs = [(pixel, following.get(pixel, centre)) for pixel in grid]
    else:
        pairs = [((2 * dy, 2 * dx), (dy, dx)) for dy, dx in (centre, *sorted(_RING))]
    return Pattern(pairs, kernel_size, branch)


def _in_3d(name: str, grid: Sequence[Offset], kernel_size: tuple[int, ...]) -> Pattern:
    """Yu et al.'s: all weights subtract the centre, or those of the other frames do."""
    if name not in VOLUME_NAMES:
        raise ValueError(f"pattern must be among {VOLUME_NAMES} or be a Pattern, not {name!r}")
    if name != "st" and kernel_size[0] != 3:
        raise ValueError(f"kernel_size must be 3 in time for {name!r}, not {kernel_size}")
    frames = (-1, 0, 1) if name == "tr" else (0,)
    subtracted = [((dt, 0, 0), 0.0, -1 / len(frames)) for dt in frames]
    pattern = Pattern([(pixel, None) for pixel in grid], kernel_size, name)
    pattern.rows = tuple(
        (*terms, *subtracted) if name == "st" or pixel[0] else terms
        for pixel, terms in zip(grid, pattern.rows, strict=True)
    )
    return pattern
