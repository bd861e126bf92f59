"""Boxes, and the geometry on them.

A box is a rectangular part of a tensor: an offset and a size in each dimension, such as
`tensor[0:4, 8:16]`. Sharding, checkpoints and live weights all describe who has what by boxes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import xxhash

if TYPE_CHECKING:
    import torch

Shape = tuple[int, ...]


class Box(NamedTuple):
    offsets: Shape
    sizes: Shape

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Box:
        return cls((0,) * len(shape), tuple(shape))

    @property
    def volume(self) -> int:
        return math.prod(self.sizes)

    def __str__(self) -> str:
        return f"[{', '.join(f'{at}:{at + size}' for at, size in zip(*self, strict=True))}]"

    def along(self, dim: int, offset: int, size: int) -> Box:
        """Return this box with another offset and size in one dimension."""
        return Box(replaced(self.offsets, dim, offset), replaced(self.sizes, dim, size))

    def overlap(self, other: Box) -> Box | None:
        """Return the box that both cover, or None if they share no element."""
        if self == other:
            return None if 0 in self.sizes else self
        offsets, sizes = [], []
        for at, size, other_at, other_size in zip(*self, *other, strict=True):
            start, end = max(at, other_at), min(at + size, other_at + other_size)
            if end <= start:
                return None
            offsets.append(start)
            sizes.append(end - start)
        return Box(tuple(offsets), tuple(sizes))

    def within(self, outer: Box) -> Box:
        """Return this box with its offsets counted from the corner of `outer`."""
        pairs = zip(self.offsets, outer.offsets, strict=True)
        return Box(tuple(at - origin for at, origin in pairs), self.sizes)

    def fits(self, shape: Sequence[int]) -> bool:
        """Return whether this box lies inside a tensor of this shape."""
        return len(shape) == len(self.sizes) and all(
            at + size <= limit for at, size, limit in zip(*self, shape, strict=True)
        )

    def view(self, tensor: torch.Tensor, covering: Box) -> torch.Tensor:
        """Return this box's part of `tensor`, which holds the larger box `covering`."""
        if self == covering:
            return tensor
        return tensor[
            tuple(slice(at, at + n) for at, n in zip(*self.within(covering), strict=True))
        ]


def replaced(values: Shape, dim: int, value: int) -> Shape:
    return (*values[:dim], value, *values[dim + 1 :])


def tile_exactly(boxes: Sequence[Box], shape: Sequence[int]) -> bool:
    """Return whether the boxes cover the shape with no gap, overlap or excess, in linear time.

    Comparing all pairs would be quadratic. Adding up the volumes would not do either, since a gap
    can cancel an overlap. So we first move every coordinate to a random place, by hashing it, and
    then add up the boxes' signed volumes. For a true tiling the inner faces still cancel, and the
    sum is the volume of the whole. Anything else gives that sum with a chance of about 2**-58.
    """

    def moved(dim: int, coordinate: int) -> int:
        return xxhash.xxh3_64_intdigest(b"%d" % coordinate, dim)

    def volume(box: Box) -> int:
        edges = enumerate(zip(*box, strict=True))
        return math.prod(moved(dim, at + size) - moved(dim, at) for dim, (at, size) in edges)

    whole = Box.whole(shape)
    return list(boxes) == [whole] or sum(map(volume, boxes)) == volume(whole)


def find_overlap(boxes: Sequence[Box]) -> tuple[int, int] | None:
    """Return the indices of two boxes that overlap, or None if no two do.

    It sweeps along the dimension with the most distinct offsets, and compares each box only with
    the earlier ones that reach as far as its start.
    """
    if len(boxes) < 2 or not boxes[0].sizes:
        return (0, 1) if len(boxes) > 1 else None
    dim = max(range(len(boxes[0].sizes)), key=lambda d: len({box.offsets[d] for box in boxes}))
    reaching: list[int] = []
    for this in sorted(range(len(boxes)), key=lambda number: boxes[number].offsets[dim]):
        start = boxes[this].offsets[dim]
        reaching = [n for n in reaching if boxes[n].offsets[dim] + boxes[n].sizes[dim] > start]
        for other in reaching:
            if boxes[this].overlap(boxes[other]):
                return min(this, other), max(this, other)
        reaching.append(this)
    return None


def find_gap(boxes: Sequence[Box], shape: Sequence[int]) -> Box:
    """Return a box of the shape that none of these cover. They must leave such a gap."""
    gaps = [Box.whole(shape)]
    for box in sorted(boxes):
        gaps = [rest for gap in gaps for rest in _without(gap, box)]
    return min(gaps)


def _without(box: Box, hole: Box) -> Iterator[Box]:
    """Yield boxes that together cover what is left of `box` without `hole`."""
    common = box.overlap(hole)
    if common is None:
        yield box
        return
    for dim, (at, size) in enumerate(zip(*common, strict=True)):
        start, end = box.offsets[dim], box.offsets[dim] + box.sizes[dim]
        if start < at:
            yield box.along(dim, start, at - start)
        if at + size < end:
            yield box.along(dim, at + size, end - at - size)
        box = box.along(dim, at, size)


def boxes_between(shape: Shape, start: int, end: int) -> Iterator[Box]:
    """Yield, in order, boxes that hold the elements from `start` to `end` of a row-major tensor."""
    if not shape:
        yield Box((), ())
        return
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    while start < end:
        corner = tuple(start // stride % size for stride, size in zip(strides, shape, strict=True))
        # The outermost dimension of which a whole slice begins here and fits in what is left.
        dim = next(d for d, n in enumerate(strides) if start % n == 0 and start + n <= end)
        count = min(shape[dim] - corner[dim], (end - start) // strides[dim])
        yield Box(corner, (1,) * dim + (count,) + shape[dim + 1 :])
        start += count * strides[dim]


def span(box: Box, shape: Shape) -> tuple[int, int]:
    """Return the row-major indices of a box's first element, and of the one after its last."""
    first = last = 0
    for at, size, limit in zip(*box, shape, strict=True):
        first, last = first * limit + at, last * limit + at + size - 1
    return first, last + 1
