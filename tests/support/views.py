"""Puts a tensor's values into memory in the awkward ways that views allow."""

import torch


def arranged(random, values):
    """A view of the same shape in a storage that ends at its last element, with NaN in any gaps.

    Where elements share memory, they end up with one of their values.
    """
    strides = _strides(random, values.shape)
    offset = random.choice([0, 0, 1, 2, 3, 5])
    last = sum((size - 1) * stride for size, stride in zip(values.shape, strides, strict=True))
    length = offset + (last + 1 if values.numel() else 0)
    storage = values.new_full((length,), torch.nan)
    storage[torch.arange(length).as_strided(values.shape, strides, offset)] = values
    return storage.as_strided(values.shape, strides, offset)


def _strides(random, shape):
    kind = random.choice(["dense"] * 5 + ["cropped", "stepped", "expanded", "overlapping"])
    if kind == "overlapping":
        return [random.randint(0, 7) for _ in shape]
    axes = list(range(len(shape)))
    planar, channels_last = axes[::-1], axes[1:2] + axes[:1:-1] + axes[:1]
    order = random.choice([planar, channels_last] * 2 + [random.sample(axes, len(axes))])
    strides, extent = [0] * len(shape), 1
    for axis in order:
        chosen = random.random() < 0.5
        if kind == "expanded" and chosen:
            continue
        extent *= 2 if kind == "stepped" and chosen else 1
        # No address depends on the stride of an axis of one element, so no kernel may.
        strides[axis] = random.randint(0, 99) if shape[axis] == 1 and chosen else extent
        extent *= max(shape[axis], 1) + (kind == "cropped") * random.randint(0, 3)
    return strides


def memory_of(view):
    """A copy of the bytes of the whole storage."""
    return torch.empty(0, dtype=torch.uint8).set_(view.untyped_storage()).clone()
