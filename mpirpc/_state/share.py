"""What one participant holds of a state, as the planner asks about it."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Sequence

import torch
import xxhash

from mpirpc._state import gc_pause
from mpirpc._state.plan import Item
from mpirpc._state.snapshot import Snapshot
from mpirpc._state.stateful import LocalState
from mpirpc._state.tensors import pieces_of
from mpirpc._state.values import Path, to_json
from mpirpc.sharding.internal import Box, Layout, cells_in

_PIECE_BYTES = 1 << 20


class Share:
    def __init__(self, local_state: LocalState) -> None:
        self.local_state = local_state
        self.snapshot = Snapshot(local_state)

    @gc_pause.paused()
    def add_mounts(self) -> None:
        for path, value in self.local_state.mounts:
            self.snapshot.add(value, path)

    @gc_pause.paused()
    def outline(self) -> bytes:
        """A digest of the keys, shapes and layouts, but not the values."""
        layouts: dict[Layout | None, int] = {}  # most are the same, and slow to print
        places = [
            (path, i.kind, i.dtype, i.shape, layouts.setdefault(i.layout, len(layouts)), i.tied_to)
            for path, i in self.snapshot.items.items()
        ]
        text = repr((places, list(layouts)))
        return xxhash.xxh3_128_digest(text.encode(errors="backslashreplace"))

    def describe(self, speakers: Collection[int]) -> dict[Path, Item] | None:
        return self.snapshot.items if self.local_state.rank in speakers else None

    def fingerprints(self, shared: Sequence[Path]) -> bytes:
        items, known = self.snapshot.items, functools.cache(self._fingerprint)
        return b"".join(known(items[path].tied_to or path) for path in shared if path in items)

    def _fingerprint(self, path: Path) -> bytes:
        item, total = self.snapshot.items[path], 0
        parts = self.snapshot.parts_at(path)
        if item.layout is None:
            total = xxhash.xxh3_64_intdigest(to_json([item.value, item.dtype, item.shape]).encode())
        else:
            parts = [(cell, tensor) for cell, _, tensor in self._pieces(path, item.layout)]
        for box, tensor in parts:
            digest = xxhash.xxh3_64(repr(box).encode())
            for piece in pieces_of(tensor, _PIECE_BYTES):
                digest.update(piece)
            total += digest.intdigest()
        return (total % 2**64).to_bytes(8, "little")

    def cells(self, path: Path, layout: Layout) -> Iterator[tuple[Box, Box, int]]:
        """The cells that a layout gives to this rank, each with its part's box and its file."""
        rank, job_size = self.local_state.rank, self.local_state.job_size
        for box, _ in self.snapshot.parts_at(path):
            for cell, file in cells_in(layout, box):
                if file % job_size == rank and cell.overlap(box) == cell:
                    yield box, cell, file

    def _pieces(self, path: Path, layout: Layout) -> Iterator[tuple[Box, int, torch.Tensor]]:
        """Those cells, with their files and their data."""
        parts = dict(self.snapshot.parts_at(path))
        for box, cell, file in self.cells(path, layout):
            yield cell, file, cell.view(parts[box], box)
