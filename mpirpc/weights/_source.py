"""A version as a saved state, whose files are the publishing ranks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

import mpirpc
from mpirpc._memory.views import DTYPES, dtype_name
from mpirpc._state.plan import Stored
from mpirpc._state.source import File, Read, SavedValue, Source
from mpirpc._state.tree import tree_of
from mpirpc._state.values import Path, decode
from mpirpc.sharding.internal import Box, boxes_between, cells_in
from mpirpc.weights import _shelf
from mpirpc.weights._shelf import Edition, Outline, Wanted

BATCH_BYTES = 16 << 20
BATCH_PIECES = 1024

Wants = list[tuple[str, Box, str]]  # for each read: a name, a box, and the dtype to send it in


class PieceBatch(NamedTuple):
    """The pieces that one call brings."""

    worker: int
    wanted: list[Wanted]
    places: list[tuple[int, Box]]  # for each: the number of its read, and its box in the tensor


class Version(Source):
    format = "live weights"
    foreign = False

    def __init__(self, name: str, offer: Edition, outline: Outline, seconds: float) -> None:
        super().__init__(name)
        self.offer, self.outline, self.tensors = offer, outline, outline.tensors
        self.tree = tree_of(self, outline.tree, outline.tensors, self._value_at)
        self.is_fetched = False
        self._seconds = seconds

    def _value_at(self, _: object, path: Path) -> SavedValue:
        """Versions share an outline, and each has values of its own."""
        return SavedValue(lambda: decode(self.offer.values[path]))

    def _open_file(self, number: int) -> File:
        raise TypeError("the pieces of live weights are read in batches")

    def part(self, stored: Stored, box: Box, dtype: torch.dtype) -> torch.Tensor:
        """For a match that compares what was published for tied tensors. Once is enough."""
        tensor = torch.zeros(box.sizes, dtype=dtype, device="cpu")
        wants = [] if self.is_fetched else [(stored.name, box, stored.dtype)]
        for worker, wanted, places in batches(self.outline, wants):
            arguments = (self.path, self.offer.slot, wanted)
            pieces = mpirpc.rpc_sync(worker, _shelf.read, arguments, timeout=self._seconds)
            for (_, place), piece in zip(places, pieces, strict=True):
                place.view(tensor, box).copy_(piece)
        return tensor


def wants_of(reads: Iterable[Read]) -> Wants:
    """A holder casts what would be narrowed or could overflow, so that less travels and is kept."""
    return [
        (
            stored.name,
            box,
            dtype_name(into.dtype)
            if into.itemsize <= DTYPES[stored.dtype].itemsize
            else stored.dtype,
        )
        for stored, box, into in reads
    ]


def batches(outline: Outline, wants: Wants, start: float = 0) -> list[PieceBatch]:
    """Holders take turns, from the share `start` of them on, so that readers spread over all."""
    by_holder: dict[int, list[PieceBatch]] = {}
    sizes: dict[int, int] = {}  # of each holder's last batch
    for number, (name, box, dtype) in enumerate(wants):
        itemsize = DTYPES[dtype].itemsize
        for cell, holder in cells_in(outline.tensors[name].layout, box):
            worker = outline.workers[holder % outline.job_size]
            mine = by_holder.setdefault(worker, [])
            for piece in _cut(box.overlap(cell), BATCH_BYTES // itemsize):
                size = piece.volume * itemsize
                if (
                    not mine
                    or sizes[worker] + size > BATCH_BYTES
                    or len(mine[-1][1]) >= BATCH_PIECES
                ):
                    mine.append(PieceBatch(worker, [], []))
                    sizes[worker] = 0
                mine[-1].wanted.append((name, cell.offsets, *piece.within(cell), dtype))
                mine[-1].places.append((number, piece))
                sizes[worker] += size
    lines: Sequence[list[PieceBatch]] = [by_holder[worker] for worker in sorted(by_holder)]
    first = int(start * len(lines))
    lines = [*lines[first:], *lines[:first]]
    turns = range(max(map(len, lines), default=0))
    return [line[turn] for turn in turns for line in lines if turn < len(line)]


def _cut(box: Box | None, most: int) -> Iterator[Box]:
    if box is None:
        return
    if box.volume <= most:
        yield box
        return
    for at in range(0, box.volume, most):
        for corner, sizes in boxes_between(box.sizes, at, min(at + most, box.volume)):
            yield Box(tuple(map(sum, zip(corner, box.offsets, strict=True))), sizes)
