"""Flattens a participant's state into what a save needs of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping

import numpy as np

from mpirpc._memory.views import dtype_name
from mpirpc._state import sparse, tensors
from mpirpc._state.plan import Item, OptimizerNote
from mpirpc._state.stateful import (
    LocalState,
    OptimizerState,
    PerRank,
    Stateful,
    ZeroState,
    as_stateful,
    is_plain,
)
from mpirpc._state.values import Path, check_depth, encode, encode_key, quoted
from mpirpc.errors import CheckpointError
from mpirpc.sharding.internal import Layout, Part


class Snapshot:
    """The places in a state, and this participant's memory behind them. Plain values are copied."""

    def __init__(self, local_state: LocalState, inside_per_rank: bool = False) -> None:
        self.items: dict[Path, Item] = {}
        self.parts: dict[Path, list[Part]] = {}  # tied places appear once
        self.per_rank = None if inside_per_rank else Snapshot(local_state, inside_per_rank=True)
        self._local_state = local_state
        self._layouts = tensors.Layouts(local_state.job_size)
        self._first_places: dict[Hashable, Path] = {}
        self._same_layouts: dict[Layout | None, Layout | None] = {}
        self._seen: list[object] = []  # so that no id or address is used twice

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
            self._add_data(stateful.whole.state_dict(), path)  # which needs it consolidated
            return
        self._add_data(stateful.state_dict(), path)
        if isinstance(stateful, OptimizerState) and self.items[path].kind == "dict":
            self.items[path] = Item("dict", OptimizerNote(stateful.kind, stateful.sharers))

    def _add_data(self, value: object, path: Path) -> None:
        if isinstance(value, Mapping) and type(value) is not Counter:
            self.items[path] = Item("dict")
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
            raise CheckpointError(f"cannot store {quoted(path)}: a Region can only be filled")
        if sparse.is_sparse(value):
            self._add_data(sparse.as_dict(value), path)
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
        first = self._first_places.setdefault(identity, path)
        kind = "array" if isinstance(value, np.ndarray) else "tensor"
        if first != path:
            self.items[path] = self.items[first]._replace(kind=kind, tied_to=first)
            return
        layout = self._layouts.of(value) if sharded else None
        layout = self._same_layouts.setdefault(layout, layout)  # so that it is pickled once
        self.items[path] = Item(kind, None, dtype_name(local.dtype), local.shape, layout)
        self.parts[path] = [(box, tensor) for box, tensor in local.parts if box.volume]

    def release(self) -> None:
        """Keep no hold on the state, other than `parts`."""
        self._seen.clear()
        self._first_places.clear()
