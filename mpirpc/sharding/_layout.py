"""Layouts: who holds which box of a tensor, in a form whose size does not grow with the job.

A list of every rank's box for every tensor would make a checkpoint's manifest grow as ranks times
tensors. But most tensors are cut regularly, so a layout stores the pattern instead:

    holder   a rank, or in a checkpoint a file
    cell     one box, and its holder
    tiling   a cell that is repeated along a dimension; the result may be repeated again
    layout   the tilings that together cover a tensor; empty cells are left out

For example, 1,024 rows cut over ranks 0 to 255 are one tiling: the cell of rows 0:4 on rank 0,
repeated 256 times along dimension 0, with the holder going up by 1. An uneven cut takes one more
tiling, for its last cell.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mpirpc.sharding._boxes import Box, replaced

Cell = tuple[Box, int]


class Repeat(NamedTuple):
    """Lays `times` copies side by side along `dim`."""

    dim: int
    times: int
    step: int  # added to the holder from one copy to the next


class Tiling(NamedTuple):
    """A first cell, and its repeats."""

    box: Box
    holder: int
    repeats: tuple[Repeat, ...] = ()  # innermost first

    @property
    def extent(self) -> Box:
        """The box that all of its cells together cover."""
        sizes = list(self.box.sizes)
        for dim, times, _ in self.repeats:
            sizes[dim] *= times
        return Box(self.box.offsets, tuple(sizes))

    def repeated(self, repeat: Repeat) -> Tiling:
        return self._replace(repeats=(*self.repeats, repeat)) if repeat.times > 1 else self


Layout = tuple[Tiling, ...]


def cells_in(layout: Layout, wanted: Box) -> Iterator[Cell]:
    """Yield the cells that overlap a box, without visiting the other cells of their tilings."""
    for tiling in layout:
        if tiling.extent.overlap(wanted):
            yield from _cells(tiling, wanted)


def _cells(tiling: Tiling, wanted: Box) -> Iterator[Cell]:
    box, holder, repeats = tiling
    if not repeats:
        yield box, holder
        return
    dim, times, step = repeats[-1]
    width = Tiling(box, holder, repeats[:-1]).extent.sizes[dim]
    start = wanted.offsets[dim] - box.offsets[dim]
    end = start + wanted.sizes[dim]
    for copy in range(max(0, start // width), min(times, -(-end // width))):
        moved = box.along(dim, box.offsets[dim] + copy * width, box.sizes[dim])
        yield from _cells(Tiling(moved, holder + copy * step, repeats[:-1]), wanted)


def chunk(box: Box, dim: int, chunks: int, number: int) -> Box:
    """Return one of the parts that `torch.chunk` cuts a box into. The last ones may be empty."""
    size = box.sizes[dim]
    width = -(-size // chunks)
    start = min(number * width, size)
    return box.along(dim, box.offsets[dim] + start, min(width, size - start))


def chunked(box: Box, ranks: np.ndarray, dims: Sequence[int]) -> Layout:
    """Return the layout of a box that is cut over a mesh of distinct ranks.

    Axis `i` of the mesh cuts dimension `dims[i]`, as `torch.chunk` does.
    """
    if not box.volume:
        return ()
    if not dims:
        return (Tiling(box, int(ranks)),)

    def part(number: int) -> Layout:
        return chunked(chunk(box, dims[0], len(ranks), number), ranks[number], dims[1:])

    first = part(0)
    # The number of chunks of full width. If their ranks are evenly spaced, they are one tiling.
    even = box.sizes[dims[0]] // chunk(box, dims[0], len(ranks), 0).sizes[dims[0]]
    steps = np.diff(ranks[:even], axis=0).ravel()
    if len(first) == 1 and even > 1 and (steps == steps[0]).all():
        rest = part(even) if even < len(ranks) else ()
        return (first[0].repeated(Repeat(dims[0], even, int(steps[0]))), *rest)
    return _joined([tiling for number in range(len(ranks)) for tiling in part(number)])


def layout_of(cells: Iterable[Cell], ranks: int) -> Layout:
    """Return the layout of any cells, in a job of so many ranks.

    A holder has only one cell of a tensor. So if a rank has several, its second gets the holder
    `rank + ranks`, its third `rank + 2 * ranks`, and so on.
    """
    earlier: Counter[int] = Counter()
    tilings = []
    for box, rank in sorted(cells):
        if box.volume:
            tilings.append(Tiling(box, rank + ranks * earlier[rank]))
            earlier[rank] += 1
    return _joined(tilings)


def _joined(tilings: list[Tiling]) -> Layout:
    """Join tilings into fewer, along each dimension in turn, until no more can be joined."""
    while len(tilings) > 1:
        before = len(tilings)
        for dim in reversed(range(len(tilings[0].box.sizes))):
            rows = defaultdict(list)
            for tiling in sorted(tilings):
                offsets, sizes = tiling.box
                rows[replaced(offsets, dim, 0), sizes, tiling.repeats].append(tiling)
            tilings = [run for row in rows.values() for run in _runs(row, dim)]
        if len(tilings) == before:
            break
    return tuple(sorted(tilings))


def _runs(row: list[Tiling], dim: int) -> Iterator[Tiling]:
    """Join tilings of one shape that follow each other along `dim`, with evenly spaced holders."""
    width = row[0].extent.sizes[dim]
    first, times, step = row[0], 1, 0
    for tiling in row[1:]:
        if times == 1:
            step = tiling.holder - first.holder
        expected = (first.box.offsets[dim] + times * width, first.holder + times * step)
        if (tiling.box.offsets[dim], tiling.holder) == expected:
            times += 1
        else:
            yield first.repeated(Repeat(dim, times, step))
            first, times = tiling, 1
    yield first.repeated(Repeat(dim, times, step))
