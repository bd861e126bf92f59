"""One participant's share of a state, flattened into what a save or a publish needs of it."""

from __future__ import annotations

import functools
import zlib
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from mpirpc._memory.views import dtype_name
from mpirpc._state import gc_pause, modules, tensors, tree
from mpirpc._state.pausing import Pausing
from mpirpc._state.plan import Item, OptimizerNote, Plan, Stored
from mpirpc._state.stateful import (
    LocalState,
    ModuleState,
    OptimizerState,
    PerRank,
    Stateful,
    ZeroState,
    as_stateful,
    is_plain,
)
from mpirpc._state.values import Path, check_depth, encode, encode_key, quoted, to_json
from mpirpc.errors import CheckpointError
from mpirpc.sharding.internal import Box, Layout, Part, cells_in

_PIECE_BYTES = 1 << 20


class Snapshot:
    """The paths in a state, and this participant's memory behind them.

    Plain values are copied, and tensors are not. What lies inside a PerRank goes into a second
    snapshot, `per_rank`, since the planner must not see it.
    """

    def __init__(self, local_state: LocalState, inside_per_rank: bool = False) -> None:
        self.items: dict[Path, Item] = {}
        self.parts: dict[Path, list[Part]] = {}  # tied tensors are only under their first path
        self.per_rank = None if inside_per_rank else Snapshot(local_state, inside_per_rank=True)
        self._local_state = local_state
        self._layouts = tensors.Layouts(local_state.job_size)
        self._first_paths: dict[Hashable, Path] = {}  # by the identity of a tensor's memory
        self._same_layouts: dict[Layout | None, Layout | None] = {}
        self._seen: list[object] = []  # keeps tensors alive, so that no address is used twice

    def parts_at(self, path: Path) -> list[Part]:
        item = self.items.get(path)
        return [] if item is None else self.parts.get(item.tied_to or path, [])

    def add(self, value: object, path: Path) -> None:
        check_depth(path)
        value = self._local_state.stand_ins.get(path, value)
        if tensors.is_tensor(value):
            self._add_tensor(value, path)
        elif isinstance(value, PerRank):
            if self.per_rank is None:
                raise CheckpointError(f"cannot store {quoted(path)}: a PerRank inside another")
            self.items[path] = Item("per_rank")
            self.per_rank.add(value.value, path)
        elif (stateful := as_stateful(value)) is not None:
            self._add_object(stateful, path)
        else:
            self._add_data(value, path)

    def _add_object(self, stateful: Stateful, path: Path) -> None:
        if isinstance(stateful, ZeroState) and stateful.sharers > self._local_state.callers:
            self._add_data(stateful.whole.state_dict(), path)  # torch raises unless consolidated
            return
        self._add_data(state := stateful.state_dict(), path)
        if self.items[path].kind != "dict":
            return
        if isinstance(stateful, OptimizerState):
            self.items[path] = Item("dict", OptimizerNote(stateful.kind, stateful.sharers))
        elif isinstance(stateful, ModuleState):
            note, buffers = stateful.survey()
            self.items[path] = Item("dict", note)
            for key in state if buffers else ():
                if modules.bare(str(key)) in buffers:
                    self.items[(*path, key)] = self.items[(*path, key)]._replace(is_buffer=True)

    def _add_data(self, value: object, path: Path) -> None:
        if isinstance(value, Mapping) and type(value) is not Counter:
            self.items[path] = Item("dict", modules.note_of(value))
            for key, child in value.items():
                encode_key(key, path)
                self.add(child, (*path, key))
        elif isinstance(value, list | tuple) and not is_plain(value, path):
            self.items[path] = Item("list" if isinstance(value, list) else "tuple")
            for position, child in enumerate(value):
                self.add(child, (*path, position))
        elif tensors.is_tensor(value):
            self._add_tensor(value, path)
        else:
            self.items[path] = Item("value", encode(value, path))

    def _add_tensor(self, value: object, path: Path) -> None:
        if type(value) is tensors.Region:
            raise CheckpointError(
                f"cannot store {quoted(path)}: a Region can only be filled, not saved or published"
            )
        if tree.is_sparse(value):
            self._add_data(tree.sparse_as_dict(value), path)
            return
        local, sharded = tensors.local_view(value, path), tensors.is_sharded(value)
        is_collective = sharded and not isinstance(value, tensors.Chunks)
        if is_collective and (self.per_rank is None or not self._local_state.collective):
            where = "inside a PerRank" if self.per_rank is None else "with collective=False"
            raise CheckpointError(
                f"cannot store {quoted(path)} {where}: it is sharded, so all ranks save it together"
            )
        self._seen.append(value)
        identity = (sharded, tensors.identity(local)) if local.parts else id(value)
        first = self._first_paths.setdefault(identity, path)
        kind = "array" if isinstance(value, np.ndarray) else "tensor"
        if first != path:
            self.items[path] = self.items[first]._replace(kind=kind, tied_to=first)
            return
        layout = self._layouts.of(value) if sharded else None
        layout = self._same_layouts.setdefault(layout, layout)  # so that it is pickled once
        self.items[path] = Item(
            kind,
            dtype=dtype_name(local.dtype),
            shape=local.shape,
            layout=layout,
            is_buffer=bool(path) and modules.is_statistic(path[-1]),
        )
        self.parts[path] = [(box, tensor) for box, tensor in local.parts if box.volume]

    def release(self) -> None:
        """Keep no reference to the state, other than `parts`."""
        self._seen.clear()
        self._first_paths.clear()


class Examined(NamedTuple):
    """A participant's reply to `examine`. Only a representative fills in the last two."""

    digest: bytes  # of its fingerprints
    fingerprints: bytes
    values: dict[Path, Item]


class Share(Pausing):
    """A participant of a save or a publish, with the phases that `planning` runs."""

    nobody_has: str  # starts the error about shards that no participant supplied
    snapshot: Snapshot

    def __init__(self, local_state: LocalState) -> None:
        super().__init__(local_state)
        self.own_differences: set[Path] = set()  # where its whole copy is not the first holder's
        self._supplied: Counter[str] = Counter()
        # A state has many tensors, but few distinct layouts.
        self._own_cells: dict[tuple[Layout, Box], list[tuple[Box, int]]] = {}

    def capture(self) -> Any:
        """Flatten the share, and return its `summary`."""
        self.snapshot = Snapshot(self.local_state)
        with gc_pause.paused():
            for path, value in self.local_state.mounts:
                self.snapshot.add(value, path)
        return self.summary()

    def summary(self) -> Any:
        """Return what the leader needs to know of this participant after a capture."""
        raise NotImplementedError

    @gc_pause.paused()
    def outline(self) -> bytes:
        """Return a digest of the keys, shapes and layouts, but not of the values."""
        numbers: dict[Layout | None, int] = {}  # most layouts are the same, and slow to print
        places = [
            (path, i.kind, i.dtype, i.shape, i.tied_to, i.is_buffer, number)
            for path, i in self.snapshot.items.items()
            for number in [numbers.setdefault(i.layout, len(numbers))]
        ]
        text = repr((places, list(numbers)))
        return xxhash.xxh3_128_digest(text.encode(errors="backslashreplace"))

    def describe(self, representatives: Collection[int]) -> dict[Path, Item] | None:
        return self.snapshot.items if self.local_state.rank in representatives else None

    def examine(
        self, shared: Sequence[Path], representatives: Collection[int], wants_values: bool
    ) -> Examined:
        """Take a fingerprint of each of the `shared` paths that this participant holds."""
        items, fingerprint = self.snapshot.items, functools.cache(self._fingerprint)
        self._shared = shared
        self._fingerprints = {p: fingerprint(items[p].tied_to or p) for p in shared if p in items}
        row = np.array(list(self._fingerprints.values()), np.uint64).tobytes()
        digest = xxhash.xxh3_128_digest(row)
        if self.local_state.rank not in representatives:
            return Examined(digest, b"", {})
        values = {path: item for path, item in items.items() if wants_values and not item.dtype}
        return Examined(digest, row, values)

    def _fingerprint(self, path: Path) -> int:
        item, total = self.snapshot.items[path], 0
        parts = self.snapshot.parts_at(path)
        if item.layout is None:
            total = xxhash.xxh3_64_intdigest(to_json([item.value, item.dtype, item.shape]).encode())
        else:
            parts = [(cell, tensor) for cell, _, tensor in self._cells(path, item.layout)]
        for box, tensor in parts:
            digest = xxhash.xxh3_64(repr(box).encode())
            for piece in tensors.pieces_of(tensor, _PIECE_BYTES):
                digest.update(piece)
            total += digest.intdigest()
        return total % 2**64

    def differences(self, reference: bytes) -> bytes:
        """Compare with the first holders' fingerprints, and return a compressed row of numbers.

        A whole value gets 1 if it differs and 0 if not, so most rows are all zeros and are sent as
        no bytes. A shard gets its fingerprint, for the leader to add to those of the other shards.
        """
        firsts = dict(zip(self._shared, np.frombuffer(reference, np.uint64).tolist(), strict=True))
        row = []
        for path, fingerprint in self._fingerprints.items():
            if self.snapshot.items[path].layout is not None:
                row.append(fingerprint)
                continue
            row.append(int(fingerprint != firsts[path]))
            if row[-1]:
                self.own_differences.add(path)
        return zlib.compress(np.array(row, np.uint64).tobytes()) if any(row) else b""

    def cells_to_supply(self, plan: Plan) -> Iterator[tuple[Path, Stored, Box, int, torch.Tensor]]:
        """Yield each cell that the plan gives to this rank, with its file's number and its data."""
        for path, stored in plan.all_tensors():
            item = self.snapshot.items.get(path)
            if item is not None and item.shape == stored.shape:  # or it is another rank's copy
                for cell, file, tensor in self._cells(path, stored.layout):
                    self._supplied[stored.name] += cell.volume
                    yield path, stored, cell, file, tensor

    def supplied(self) -> Counter[str]:
        """Return how many elements of each tensor `cells_to_supply` has yielded."""
        return self._supplied

    def _cells(self, path: Path, layout: Layout) -> Iterator[tuple[Box, int, torch.Tensor]]:
        rank, job_size = self.local_state.rank, self.local_state.job_size
        for box, tensor in self.snapshot.parts_at(path):
            if (cells := self._own_cells.get((layout, box))) is None:
                cells = self._own_cells[layout, box] = [
                    (cell, file)
                    for cell, file in cells_in(layout, box)
                    if file % job_size == rank and cell.overlap(box) == cell
                ]
            for cell, file in cells:
                yield cell, file, cell.view(tensor, box)

    def close(self) -> None:
        self.resume_steps()
