"""Matches a participant's state against a saved tree, and changes nothing yet.

The result is the reads that fill tensors, the actions that follow them, and what did not match.
"""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Hashable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from mpirpc._memory.dtypes import DTYPES, dtype_name
from mpirpc._state import gc_pause, tensors
from mpirpc._state.source import Read, Saved, SavedPerRank, SavedTensor, SavedValue, Source, leaves
from mpirpc._state.stateful import (
    LocalState,
    ModuleState,
    OptimizerState,
    PerRank,
    Stateful,
    as_stateful,
    is_plain,
)
from mpirpc._state.values import Path, check_depth, dotted
from mpirpc.errors import CheckpointError
from mpirpc.sharding.internal import Box, is_dtensor

# State that has its parameter's shape in every optimizer of torch's that keeps it.
_LIKE_PARAMETER = {"exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum", "step_size"}


class Match:
    def __init__(self, source: Source, local_state: LocalState) -> None:
        self.reads: list[Read] = []
        self.actions: list[Callable[[], object]] = []
        self.claimed: set[int] = set()  # the ids of the saved leaves that the state has a place for
        self.missing: list[str] = []
        self.unexpected: list[str] = []  # inside a PerRank, which no other rank could claim
        self.mismatched: list[tuple[str, str]] = []
        self._source = source
        self._local_state = local_state
        self._filled: set[Hashable] = set()
        self._taken: dict[int, torch.Tensor] = {}

    @gc_pause.paused()
    def mount(self, value: object, path: Path) -> None:
        """Match a value that belongs at `path`."""
        saved = self._source.tree
        for depth, key in enumerate(path):
            if (child := self._child(saved, key)) is None:
                self.missing.append(dotted(path[: depth + 1]))
                return
            saved = child
        if self._match(value, saved, path, ours=False) is not value:
            raise CheckpointError(
                f"a {type(value).__qualname__} of plain values cannot be loaded in place; "
                "put it in a dict"
            )

    def take(self, saved: Saved | None, per_rank_as_lists: bool = False) -> Any:
        """A new value for a saved tree. Its tensors are filled by `reads`."""
        self.claimed.add(id(saved))
        if isinstance(saved, dict):
            return {key: self.take(child, per_rank_as_lists) for key, child in saved.items()}
        if isinstance(saved, list | tuple):
            return type(saved)(self.take(child, per_rank_as_lists) for child in saved)
        if isinstance(saved, SavedTensor):
            stored = saved.stored
            if id(stored) not in self._taken:
                tensor = torch.empty(stored.shape, dtype=DTYPES[stored.dtype], device="cpu")
                self.reads.append(Read(stored, Box.whole(stored.shape), tensor))
                self._taken[id(stored)] = tensor
            return self._taken[id(stored)].numpy() if saved.is_array else self._taken[id(stored)]
        if isinstance(saved, SavedPerRank):
            if per_rank_as_lists:
                return self._every_rank(saved)
            return self._per_rank(PerRank(None), saved, (saved.name,), ours=False)
        return None if saved is None else saved.get()

    def _every_rank(self, saved: SavedPerRank) -> list[Any]:
        positions = range(self._source.callers)
        return [self.take(self._source.per_rank(saved.name, position)) for position in positions]

    def _child(self, saved: Saved, key: Hashable, may_nest: bool = True) -> Saved | None:
        if isinstance(saved, list | tuple):
            return saved[key] if isinstance(key, int) and 0 <= key < len(saved) else None
        if not isinstance(saved, dict):
            return None
        if not self._source.foreign:
            return saved.get(key)
        if str(key) in saved or not may_nest:
            return saved.get(str(key))
        prefix = f"{key}."
        below = (name for name in map(str, saved) if name.startswith(prefix))
        return {name.removeprefix(prefix): saved[name] for name in below} or None

    def _mismatch(self, value: Any, saved: Saved, path: Path, why: str) -> Any:
        self.mismatched.append((dotted(path), why))
        self.claimed.update(id(leaf) for _, leaf in leaves(saved))
        return value

    def _match(self, value: Any, saved: Saved, path: Path, ours: bool, fixed: bool = False) -> Any:
        """What should stand in the place of `value` afterwards.

        `ours` marks a container from a `state_dict()`, which may be the object's own and so is
        replaced, where the user's are changed in place. A `fixed` dict does not grow when empty.
        """
        check_depth(path)
        if isinstance(value, PerRank) and isinstance(saved, SavedPerRank):
            return self._per_rank(value, saved, path, ours)
        if isinstance(value, PerRank) or (isinstance(saved, SavedPerRank) and value is not None):
            why = "is not marked" if isinstance(saved, SavedPerRank) else "is marked"
            return self._mismatch(value, saved, path, f"{why} PerRank, unlike the saved one")
        if tensors.is_tensor(value):
            return self._tensor(value, saved, path)
        local = value if ours else self._local_state.stand_ins.get(path, value)
        if (stateful := as_stateful(local)) is not None:
            self._stateful(stateful, saved, path)
            return value
        if isinstance(value, Mapping) and isinstance(saved, dict) and (value or fixed or not path):
            return self._container(value, dict(value), saved, path, ours)
        if is_plain(value, path) and not fixed:
            return self._replace(value, self.take(saved), ours)
        if isinstance(saved, SavedValue) and self._source.foreign and isinstance(value, tuple):
            return self.take(saved)  # torch pickles a tuple whole, with its tensors
        nests = isinstance(saved, list | tuple) or (
            isinstance(saved, dict) and self._source.foreign
        )
        if isinstance(value, list | tuple) and nests:
            return self._container(value, dict(enumerate(value)), saved, path, ours)
        return self._mismatch(
            value, saved, path, f"is a {type(value).__qualname__}, but {_kind(saved)} was saved"
        )

    def _stateful(self, stateful: Stateful, saved: Saved, path: Path) -> None:
        if isinstance(stateful, OptimizerState):
            self._optimizer(stateful, saved, path)
            return
        state = stateful.state_dict()
        if isinstance(state, Mapping) and not isinstance(saved, dict):
            self._mismatch(state, saved, path, f"has a state dict, but {_kind(saved)} was saved")
            return
        state = self._match(state, saved, path, ours=True, fixed=isinstance(stateful, ModuleState))
        self.actions.append(functools.partial(stateful.load_state_dict, state))

    def _replace(self, value: Any, new: Any, ours: bool) -> Any:
        if isinstance(value, tuple) and type(new) is tuple and hasattr(value, "_fields"):
            return type(value)(*new) if len(new) == len(value) else new
        if not ours and isinstance(value, list) and isinstance(new, list):
            self.actions.append(functools.partial(operator.setitem, value, slice(None), new))
            return value
        if not ours and isinstance(value, MutableMapping) and isinstance(new, dict):
            self.actions += [value.clear, functools.partial(value.update, new)]
            return value
        return new

    def _container(
        self, value: Any, items: dict[Any, Any], saved: Saved, path: Path, ours: bool
    ) -> Any:
        self.claimed.add(id(saved))
        changed = {}
        for key, item in items.items():
            child = self._child(saved, key, may_nest=not tensors.is_tensor(item))
            if child is not None:
                if (new := self._match(item, child, (*path, key), ours)) is not item:
                    changed[key] = new
            elif not (self._source.foreign and isinstance(item, Mapping) and not item):
                self.missing.append(dotted((*path, key)))  # other formats drop empty dicts
        if isinstance(value, list | MutableMapping) and not ours:
            self.actions += [
                functools.partial(operator.setitem, value, *c) for c in changed.items()
            ]
            return value
        if isinstance(value, dict):
            value = copy.copy(value)  # with its attributes: a module's has versions there
            value.update(changed)
            return value
        if not changed and not ours:
            return value
        items.update(changed)
        if isinstance(value, Mapping):
            return items
        return self._replace(
            value, (list if isinstance(value, list) else tuple)(items.values()), True
        )

    def _tensor(self, value: Any, saved: Saved, path: Path) -> Any:
        if not isinstance(saved, SavedTensor):
            return self._mismatch(value, saved, path, f"is a tensor, but {_kind(saved)} was saved")
        stored, local = saved.stored, tensors.local_view(value, path)
        if local.shape != stored.shape:
            why = f"has the shape {list(local.shape)}, but {list(stored.shape)} was saved"
            return self._mismatch(value, saved, path, why)
        if dtype_name(local.dtype) != stored.dtype and not torch.can_cast(
            DTYPES[stored.dtype], local.dtype
        ):
            why = f"is of {dtype_name(local.dtype)}, which cannot hold the saved {stored.dtype}"
            return self._mismatch(value, saved, path, why)
        self.claimed.add(id(saved))
        if isinstance(value, np.ndarray):
            if not value.flags.writeable:
                return self._tensor(value.copy(), saved, path)
            if not tensors.shares_memory_with_torch(value):
                self.actions.append(functools.partial(np.copyto, value, local.parts[0][1].numpy()))
        if (key := (stored.name, tensors.identity(local))) not in self._filled:
            self._filled.add(key)
            self.reads += [Read(stored, box, part) for box, part in local.parts if box.volume]
        return value

    def _per_rank(self, mark: PerRank, saved: SavedPerRank, path: Path, ours: bool) -> PerRank:
        self.claimed.add(id(saved))
        position, then, now = (
            self._local_state.position,
            self._source.callers,
            self._local_state.callers,
        )
        if then != now and callable(choose := mark.on_resize):
            values = self._every_rank(saved)
            self.actions.append(lambda: setattr(mark, "value", choose(values)))
        elif then != now and mark.on_resize == "error":
            why = f"is PerRank, and {then} ranks saved it for {now} to load; set its on_resize"
            self._mismatch(mark, saved, path, why)
        elif then == now or mark.on_resize == "wrap":
            tree = self._source.per_rank(saved.name, position % then)
            if tree is None:
                self.missing.append(dotted(path))
                return mark
            new = self._match(mark.value, tree, path, ours)
            self.actions.append(functools.partial(setattr, mark, "value", new))
            left = [place for place, leaf in leaves(tree, path) if id(leaf) not in self.claimed]
            self.unexpected += map(dotted, left)
        return mark

    def _optimizer(self, optimizer: OptimizerState, saved: Saved, path: Path) -> None:
        groups = self._child(saved, "param_groups")
        if not isinstance(saved, dict) or groups is None:
            self._mismatch(optimizer, saved, path, "is an optimizer, but none was saved")
            return
        loaded: dict[Any, Any] = {
            key: self.take(child) for key, child in saved.items() if key != "state"
        }
        found = [len(group["params"]) for group in loaded["param_groups"]]
        if found != list(optimizer.group_sizes):
            why = f"has groups of {list(optimizer.group_sizes)} parameters, but {found} were saved"
            self._mismatch(optimizer, saved, path, why)
            return
        # torch.distributed.checkpoint names parameters where an optimizer numbers them.
        keys = [key for group in loaded["param_groups"] for key in group["params"]]
        states, loaded["state"] = saved.get("state", {}), {}
        self.claimed.add(id(states))
        for number, parameter in optimizer.parameters.items():
            key, present = keys[number], optimizer.state_of(number)
            entry, place = self._child(states, key, may_nest=False), (*path, "state", key)
            if entry is None:
                continue
            if why := _misfit(optimizer.optimizer, parameter, entry):
                loaded["state"][key] = self._mismatch(present, entry, place, why)
            elif isinstance(entry, dict) and entry:
                loaded["state"][key] = {
                    name: self._slot(parameter, present.get(name), child, (*place, name))
                    for name, child in entry.items()
                }
            else:
                loaded["state"][key] = self.take(entry)
        self.actions.append(functools.partial(optimizer.load_state_dict, loaded))

    def _slot(self, parameter: Any, present: Any, saved: Saved, path: Path) -> Any:
        """A state tensor: the one that the parameter has, or one laid out like the parameter."""
        if not isinstance(saved, SavedTensor):
            return self.take(saved)
        shape, dtype = saved.stored.shape, DTYPES[saved.stored.dtype]
        is_usable = isinstance(present, torch.Tensor | tensors.Chunks)
        if is_usable and (present.shape, present.dtype) == (shape, dtype):
            return self._tensor(present, saved, path)
        if isinstance(parameter, tensors.Chunks) and shape[:1] == parameter.shape[:1]:
            return self._tensor(parameter.new_empty(shape, dtype), saved, path)
        like = is_dtensor(parameter) or not tensors.is_sharded(parameter)
        if like and parameter.shape == shape and path[-1] != "step":
            return self._tensor(torch.empty_like(parameter, dtype=dtype), saved, path)
        return self.take(saved)


def read_tree(
    source: Source, tree: Saved, progress: Callable[[int], object] = lambda n: None
) -> Any:
    match = Match(source, LocalState([]))
    state = match.take(tree, per_rank_as_lists=True)
    source.fill(source.locate(match.reads), progress)
    return state


def _misfit(optimizer: torch.optim.Optimizer, parameter: torch.Tensor, entry: Saved) -> str:
    """Why saved state cannot be this parameter's. torch would load it, and fail at a later step."""
    if isinstance(entry, dict) and type(optimizer).__module__.startswith("torch.optim"):
        for name, child in entry.items():
            if (
                name in _LIKE_PARAMETER
                and isinstance(child, SavedTensor)
                and child.stored.shape != parameter.shape
            ):
                return (
                    f"is for a parameter of the shape {list(parameter.shape)}, but "
                    f"{list(child.stored.shape)} was saved"
                )
    return ""


def _kind(saved: Saved) -> str:
    names = {SavedTensor: "a tensor", SavedValue: "a plain value", SavedPerRank: "a PerRank"}
    return names.get(type(saved), f"a {type(saved).__name__}")
