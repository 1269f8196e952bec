"""The geometry that every kernel shares: a list of taps, a stride and a border."""

import json
from array import array
from collections.abc import Sequence
from functools import lru_cache, reduce
from operator import or_

Tap = tuple[int, int, int]

# csrc/stencil.h has the same limits.
MAX_TAPS = 128
MAX_BRANCHES = 8
# How many stencils each cache holds, lest taps that change with every step fill the memory.
MAX_CACHED = 512


class Stencil:
    """Output (t, y, x) reads the input at (t, y * stride[0], x * stride[1]) plus each tap.

    Taps include the padding. Outside the input lie zeros or, along time with `replicate_time`,
    the nearest frame. An axis of size n gives ceil((n - shrink) / stride) outputs. Images are clips
    of one frame. Bit b of `readers[k]` says whether branch b uses tap k. Only PyTorch's
    convolution takes a `frame_stride`, along t.

    Treat it as immutable. Operator schemas carry it as `text`, and C++ reads `packed`.
    """

    def __init__(
        self,
        taps: Sequence[Sequence[int]],
        stride: Sequence[int] = (1, 1),
        shrink: Sequence[int] = (0, 0, 0),
        replicate_time: bool = False,
        readers: Sequence[int] = (),
        frame_stride: int = 1,
    ) -> None:
        self.taps: tuple[Tap, ...] = tuple((t, y, x) for t, y, x in taps)
        self.stride = (stride[0], stride[1])
        self.frame_stride = frame_stride
        self.shrink: Tap = (shrink[0], shrink[1], shrink[2])
        self.replicate_time = replicate_time
        self.readers = tuple(readers) or (1,) * len(self.taps)
        self.branches = max(self.readers).bit_length()
        if reduce(or_, self.readers) != (1 << self.branches) - 1 or min(*stride, frame_stride) < 1:
            raise ValueError("a stencil needs positive strides, and a tap for each branch")
        fields = [self.taps, self.stride, self.shrink, replicate_time, self.readers, frame_stride]
        self.text = json.dumps(fields)
        self.low = tuple(min(axis) for axis in zip(*self.taps, strict=True))
        self.high = tuple(max(axis) for axis in zip(*self.taps, strict=True))
        self.span = max(high - low for low, high in zip(self.low, self.high, strict=True)) + 1
        self.keeps_size = max(*stride, frame_stride) == 1 and self.shrink == (0, 0, 0)
        numbers = [len(self.taps), *self.stride, replicate_time, *self.shrink]
        for tap, reader in zip(self.taps, self.readers, strict=True):
            numbers += [*tap, reader % (1 << MAX_BRANCHES)]
        self.packed = array("i", numbers).tobytes()

    @staticmethod
    @lru_cache(MAX_CACHED)
    def parse(text: str) -> "Stencil":
        return Stencil(*json.loads(text))

    def output_size(self, size: Sequence[int]) -> tuple[int, ...]:
        """The output's (H, W) or (T, H, W) for the input's."""
        rows = (size[-2] - self.shrink[1] - 1) // self.stride[0] + 1
        columns = (size[-1] - self.shrink[2] - 1) // self.stride[1] + 1
        if len(size) == 2:
            return rows, columns
        return (size[0] - self.shrink[0] - 1) // self.frame_stride + 1, rows, columns

    def of_branch(self, branch: int) -> tuple[list[int], "Stencil"]:
        """Which of the taps a branch uses, and the stencil of those alone."""
        own = [k for k, reader in enumerate(self.readers) if reader >> branch & 1]
        taps = [self.taps[k] for k in own]
        return own, Stencil(
            taps, self.stride, self.shrink, self.replicate_time, (), self.frame_stride
        )

    def __repr__(self) -> str:
        return f"Stencil({self.text[1:-1]})"


POINT = Stencil([(0, 0, 0)])
