"""The matches of a checkpoint's load, in which objects with loading code of their own get a say.

Such an object is a *custom loader*: a replay buffer, a lazy module, a module with extra state. Two
things set it apart from a plain module.

It may accept other keys and shapes than it has. So if the first match, a `CarefulMatch`, finds
differences, a `LenientMatch` follows. That gives each custom loader that differs a `TrialLoad`,
which runs before any other value changes, and is undone if any object refuses its own.

And its state dict may hold anything: views of a data set, one tensor twice, a placeholder. Reading
into those would damage other data, so it gets new tensors, except where `WritableTensors` knows one
to be the very memory that its loading code would fill.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import gc
import inspect
from collections import deque
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from mpirpc._state import tensors
from mpirpc._state.match import Match
from mpirpc._state.source import Read, Saved, SavedPerRank, SavedSparse, SavedTensor, leaves
from mpirpc._state.stateful import (
    ModuleState,
    OptimizerState,
    PerRank,
    Stateful,
    as_stateful,
    is_custom_loader,
)
from mpirpc._state.values import Path
from mpirpc.errors import CheckpointError


@dataclass
class TrialLoad:
    """A `load_state_dict` of one custom loader, with the state to give it back if need be."""

    path: Path
    target: Stateful
    reads: list[Read]  # that fill `new`
    new: Any
    old: Any
    unchanged: dict[str, Any] = field(default_factory=dict)  # a module's other tensors

    def attempt(self) -> None:
        with contextlib.suppress(Exception):  # without a copy, `undo` relies on the object
            self.old = copy.deepcopy(self.old)
        self._load(self.new)

    def undo(self) -> None:
        with contextlib.suppress(Exception):  # a lazy module cannot become lazy again
            self._load(self.old)

    def _load(self, state: Any) -> None:
        self.target.load_state_dict({**self.unchanged, **state} if self.unchanged else state)


class CarefulMatch(Match):
    """Gives a custom loader new tensors, in their saved dtype, unless its own are writable."""

    _writable: WritableTensors | None = None  # of the innermost object

    def _stateful(self, stateful: Stateful, saved: Saved, path: Path) -> None:
        outer, self._writable = self._writable, WritableTensors(stateful, path)
        super()._stateful(stateful, saved, path)
        self._writable = outer

    def _optimizer(self, optimizer: OptimizerState, saved: Saved, path: Path) -> None:
        self._writable = None
        super()._optimizer(optimizer, saved, path)

    def _may_fill(self, value: Any, path: Path) -> bool:
        return self._writable is None or self._writable.may_fill(value, path)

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
        self.sources = first.sources
        self.states = first.states  # `state_dict` may be a collective, so it runs only once
        self.trials: list[TrialLoad] = []
        self._wanted = wanted | first.claimed
        self._refused = refused
        self._unmatched = _with_parents([*first.missing, *(path for path, _ in first.mismatched)])
        self._tied = _with_parents(first.tied_apart)

    def _object(self, stateful: Stateful, state: Any, saved: Saved, path: Path) -> None:
        if isinstance(stateful, ModuleState) and isinstance(saved, dict):
            self._module(stateful, state, saved, path)
        elif path in self._refused or not (
            is_custom_loader(stateful) and self._differs(saved, path)
        ):
            super()._object(stateful, state, saved, path)
        elif _loads_in_place(state):  # so it cannot be tried ahead of the rest
            self._load_later(stateful, self._as_saved(state, saved, path), path)
        else:
            with self._separate_reads() as reads:
                new = self._as_saved(state, saved, path)
            self.trials.append(TrialLoad(path, stateful, reads, new, state))

    def _module(
        self, module: ModuleState, state: Any, saved: dict[Hashable, Saved], path: Path
    ) -> None:
        """A trial has only the keys that differ. The load of the whole module follows as usual."""
        state, given = copy.copy(state), {}
        strangers = [str(key) for key, child in saved.items() if self._is_unwanted(child)]
        for prefix, part in module.custom_loaders().items():
            place = (*path, prefix[:-1]) if prefix else path
            if place in self._refused:
                continue
            own = {key: value for key, value in state.items() if str(key).startswith(prefix)}
            old, new = {}, {}
            with self._separate_reads() as reads:
                for key, value in own.items():
                    child = self._child(saved, key, may_nest=not tensors.is_tensor(value))
                    if self._differs(child, (*path, key)) and not _loads_in_place(value):
                        old[key] = state.pop(key)
                        if child is not None:
                            new[key] = self._as_saved(value, child, (*path, key))
                for key in strangers:
                    if key.startswith(prefix) and self._is_unwanted(saved.get(key)):
                        new[key] = self.take(saved[key])
            if old or new:
                unchanged = {key: value for key, value in own.items() if key not in old}
                self.trials.append(TrialLoad(place, part, reads, new, old, unchanged))
                given.update(new)
        state = self._match(state, saved, path, ours=True, fixed=True)
        if given:
            state.update(given)
        self._load_later(module, state, path)

    def _differs(self, saved: Saved | None, path: Path) -> bool:
        if path in self._tied:  # torch would let the last one win
            return False
        return path in self._unmatched or (
            saved is not None and any(self._is_unwanted(leaf) for _, leaf in leaves(saved))
        )

    def _is_unwanted(self, saved: Saved | None) -> bool:
        """Whether no participant has a place for any of it. Another pipeline stage may have one."""
        return (
            saved is not None
            and id(saved) not in self.source.others
            and not any(
                id(leaf) in self._wanted or id(leaf) in self.claimed for _, leaf in leaves(saved)
            )
        )

    def _as_saved(self, value: Any, saved: Saved, path: Path) -> Any:
        """Return what was saved, in new memory, except for what can only be loaded in place."""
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
        if _loads_in_place(value) or isinstance(saved, SavedPerRank):
            return self._match(value, saved, path, ours=True)
        return self._instead_of(value, saved)

    @contextlib.contextmanager
    def _separate_reads(self) -> Iterator[list[Read]]:
        outer = self.reads, self._taken
        self.reads, self._taken = [], {}
        try:
            yield self.reads
        finally:
            self.reads, self._taken = outer


def _with_parents(paths: Collection[Path]) -> set[Path]:
    return {path[:depth] for path in paths for depth in range(len(path) + 1)}


def _loads_in_place(value: object) -> bool:
    """Whether it holds what can only be loaded in place: a shard, a PerRank or another object."""
    if isinstance(value, PerRank) or tensors.is_sharded(value) or as_stateful(value) is not None:
        return True
    if isinstance(value, Mapping):
        return any(map(_loads_in_place, value.values()))
    return isinstance(value, list | tuple) and any(map(_loads_in_place, value))


# Bounds on the search for models, since an object may also lead to millions of samples.
_MOST_OBJECTS = 20_000
_MOST_CHILDREN = 1_000
_DEAD_ENDS = (type, ModuleType, FunctionType, FrameType, torch.Tensor)


class WritableTensors:
    """Tells which tensors in an object's state dict a load may write in place.

    For a custom loader, those are the tensors of the modules and optimizers that it refers to.
    """

    def __init__(self, stateful: Stateful, path: Path) -> None:
        self._depth = len(path)
        self._holder: Any = stateful
        self._is_custom = is_custom_loader(stateful)
        self._prefixes: tuple[str, ...] = ()  # of a module's keys that go to loading code
        if isinstance(stateful, ModuleState) and (custom_loaders := stateful.custom_loaders()):
            self._holder, self._prefixes = stateful.module, tuple(custom_loaders)

    def may_fill(self, value: Any, path: Path) -> bool:
        if not (self._is_custom or self._has_loading_code(path)):
            return True
        if tensors.is_sharded(value) or isinstance(value, tensors.Region | torch.nn.Parameter):
            return True
        if not isinstance(value, torch.Tensor):
            return False
        is_trained = value.requires_grad and value.is_leaf
        return is_trained or (bool(self._memory) and _memory_of(value) in self._memory)

    def _has_loading_code(self, path: Path) -> bool:
        return len(path) > self._depth and str(path[self._depth]).startswith(self._prefixes)

    @functools.cached_property
    def _memory(self) -> set[Hashable]:
        found = (tensor for each in _reachable(self._holder) for tensor in _tensors_of(each))
        return set(map(_memory_of, found)) - {None}


def _memory_of(tensor: torch.Tensor) -> Hashable:
    try:
        return (
            None if tensors.is_sharded(tensor) else tensors.identity(tensors.local_view(tensor, ()))
        )
    except CheckpointError:
        return None


def _reachable(holder: Any) -> Iterator[object]:
    """Yield what an object refers to, or the code of its `state_dict` names, the nearest first."""
    queue = deque([holder])
    with contextlib.suppress(TypeError, ValueError):  # it is no plain function
        names = inspect.getclosurevars(holder.state_dict)
        queue += [*names.nonlocals.values(), *names.globals.values()]
    seen = set(map(id, queue))
    while queue:
        yield (each := queue.popleft())
        if issubclass(type(each), torch.nn.Module):
            children: list[Any] = [child for _, child in torch.nn.Module.named_children(each)]
        elif len(seen) < _MOST_OBJECTS and not issubclass(type(each), _DEAD_ENDS):
            children = gc.get_referents(each)[:_MOST_CHILDREN]
        else:
            continue
        for child in children:
            if id(child) not in seen and not issubclass(type(child), _DEAD_ENDS):
                seen.add(id(child))
                queue.append(child)


def _tensors_of(each: Any) -> list[torch.Tensor]:
    found: list[Any] = []
    if issubclass(type(each), torch.nn.Module):  # a remote module refuses its own versions of these
        for members in (torch.nn.Module.named_parameters, torch.nn.Module.named_buffers):
            found += [tensor for _, tensor in members(each, recurse=False)]
    elif issubclass(type(each), torch.optim.Optimizer):
        for group in vars(each).get("param_groups", ()):
            found += group["params"]
        for entry in vars(each).get("state", {}).values():
            found += entry.values() if isinstance(entry, dict) else ()
    return [value for value in found if isinstance(value, torch.Tensor)]
