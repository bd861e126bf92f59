"""The matches in which objects with loading code of their own get what was saved, and decide.

The second runs only after the first has found differences. Each object that differs becomes an
`Offer`, which is made before any other value changes, and can be taken back if any object refuses.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from mpirpc._state import tensors
from mpirpc._state.match import Match
from mpirpc._state.ownership import Ownership
from mpirpc._state.source import Read, Saved, SavedPerRank, SavedSparse, SavedTensor, leaves
from mpirpc._state.stateful import (
    ModuleState,
    OptimizerState,
    PerRank,
    Stateful,
    as_stateful,
    decides,
)
from mpirpc._state.values import Path


@dataclass
class Offer:
    path: Path
    target: Stateful
    reads: list[Read]  # that fill `new`
    new: Any
    old: Any
    unchanged: dict[str, Any] = field(default_factory=dict)  # a module's other tensors

    def make(self) -> None:
        with contextlib.suppress(Exception):  # then it is only as safe as the object leaves it
            self.old = copy.deepcopy(self.old)
        self._load(self.new)

    def withdraw(self) -> None:
        with contextlib.suppress(Exception):  # a lazy module cannot become lazy again
            self._load(self.old)

    def _load(self, state: Any) -> None:
        self.target.load_state_dict({**self.unchanged, **state} if self.unchanged else state)


class CarefulMatch(Match):
    """Gives an object new tensors, as they were saved, where its present ones may be another's."""

    _ownership: Ownership | None = None  # of the innermost object

    def _stateful(self, stateful: Stateful, saved: Saved, path: Path) -> None:
        outer, self._ownership = self._ownership, Ownership(stateful, path)
        super()._stateful(stateful, saved, path)
        self._ownership = outer

    def _optimizer(self, optimizer: OptimizerState, saved: Saved, path: Path) -> None:
        self._ownership = None
        super()._optimizer(optimizer, saved, path)

    def _may_fill(self, value: Any, path: Path) -> bool:
        return self._ownership is None or self._ownership.may_fill(value, path)

    def _fill(self, value: Any, local: tensors.LocalView, saved: SavedTensor, path: Path) -> Any:
        if self._may_fill(value, path):
            return super()._fill(value, local, saved, path)
        return self._instead_of(value, saved)

    def _sparse(self, value: torch.Tensor, saved: SavedSparse, path: Path) -> Any:
        if value.shape != saved.shape or self._may_fill(value, path):
            return super()._sparse(value, saved, path)
        return self.take(saved).to(value.device)

    def _instead_of(self, value: Any, saved: Saved) -> Any:
        has_device = isinstance(value, torch.Tensor) and not value.is_meta
        new = self.take(saved, device=value.device if has_device else "cpu")
        if self.source.foreign and isinstance(value, np.ndarray) and isinstance(new, torch.Tensor):
            with contextlib.suppress(TypeError):  # other formats do not tell arrays from tensors
                return new.numpy()
        return new


class LenientMatch(CarefulMatch):
    def __init__(self, first: Match, wanted: set[int], refused: Collection[Path]) -> None:
        """`wanted` has the ids of the saved leaves that some participant has a place for."""
        super().__init__(first.source, first.local_state)
        self.states = first.states  # since `state_dict` may be a collective
        self.offers: list[Offer] = []
        self._wanted = wanted | first.claimed
        self._refused = refused
        self._troubled = _with_parents([*first.missing, *(path for path, _ in first.mismatched)])
        self._tied = _with_parents(first.tied_apart)

    def _object(self, stateful: Stateful, state: Any, saved: Saved, path: Path) -> None:
        if isinstance(stateful, ModuleState) and isinstance(saved, dict):
            self._module(stateful, state, saved, path)
        elif path in self._refused or not (decides(stateful) and self._differs(saved, path)):
            super()._object(stateful, state, saved, path)
        elif _is_matched(state):  # so it cannot be tried ahead of the rest
            self._load_later(stateful, self._as_saved(state, saved, path), path)
        else:
            with self._reads_apart() as reads:
                new = self._as_saved(state, saved, path)
            self.offers.append(Offer(path, stateful, reads, new, state))

    def _module(
        self, module: ModuleState, state: Any, saved: dict[Hashable, Saved], path: Path
    ) -> None:
        """Only the keys that differ are offered. The load of the whole module follows as usual."""
        state, given = copy.copy(state), {}
        strangers = [str(key) for key, child in saved.items() if self._is_unwanted(child)]
        for prefix, part in module.deciders().items():
            place = (*path, prefix[:-1]) if prefix else path
            if place in self._refused:
                continue
            own = {key: value for key, value in state.items() if str(key).startswith(prefix)}
            old, new = {}, {}
            with self._reads_apart() as reads:
                for key, value in own.items():
                    child = self._child(saved, key, may_nest=not tensors.is_tensor(value))
                    if self._differs(child, (*path, key)) and not _is_matched(value):
                        old[key] = state.pop(key)
                        if child is not None:
                            new[key] = self._as_saved(value, child, (*path, key))
                for key in strangers:
                    if key.startswith(prefix) and self._is_unwanted(saved.get(key)):
                        new[key] = self.take(saved[key])
            if old or new:
                unchanged = {key: value for key, value in own.items() if key not in old}
                self.offers.append(Offer(place, part, reads, new, old, unchanged))
                given.update(new)
        state = self._match(state, saved, path, ours=True, fixed=True)
        if given:
            state.update(given)
        self._load_later(module, state, path)

    def _differs(self, saved: Saved | None, path: Path) -> bool:
        if path in self._tied:  # torch would let the last one win
            return False
        return path in self._troubled or (
            saved is not None and any(self._is_unwanted(leaf) for _, leaf in leaves(saved))
        )

    def _is_unwanted(self, saved: Saved | None) -> bool:
        """Whether no part of it belongs to anyone, as another pipeline stage's keys do."""
        return saved is not None and not any(
            id(leaf) in self._wanted or id(leaf) in self.claimed for _, leaf in leaves(saved)
        )

    def _as_saved(self, value: Any, saved: Saved, path: Path) -> Any:
        """What was saved, in new memory, but for what only the present value can take in."""
        if isinstance(value, Mapping) and isinstance(saved, dict):
            if any(map(tensors.is_sharded, value.values())):  # a model's parameters
                return self._match(value, saved, path, ours=True)
            self.claimed.add(id(saved))
            new = copy.copy(value) if isinstance(value, dict) else dict(value)
            for key, item in value.items():
                child = self._child(saved, key, may_nest=not tensors.is_tensor(item))
                if child is not None:
                    new[key] = self._as_saved(item, child, (*path, key))
                elif not self._may_be_dropped(item):
                    del new[key]
            new.update({key: self.take(c) for key, c in saved.items() if self._is_unwanted(c)})
            return new
        if _is_matched(value) or isinstance(saved, SavedPerRank):
            return self._match(value, saved, path, ours=True)
        return self._instead_of(value, saved)

    @contextlib.contextmanager
    def _reads_apart(self) -> Iterator[list[Read]]:
        outer = self.reads, self._taken
        self.reads, self._taken = [], {}
        try:
            yield self.reads
        finally:
            self.reads, self._taken = outer


def _with_parents(paths: Collection[Path]) -> set[Path]:
    return {path[:depth] for path in paths for depth in range(len(path) + 1)}


def _is_matched(value: object) -> bool:
    """Whether it holds what can only be loaded in place: a shard, a PerRank or another object."""
    if isinstance(value, PerRank) or tensors.is_sharded(value) or as_stateful(value) is not None:
        return True
    if isinstance(value, Mapping):
        return any(map(_is_matched, value.values()))
    return isinstance(value, list | tuple) and any(map(_is_matched, value))
