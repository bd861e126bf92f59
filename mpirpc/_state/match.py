"""Matches a participant's state against a saved tree, and changes nothing yet.

The result is the reads that fill tensors, the actions that follow them, and what did not match.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from mpirpc._memory import views
from mpirpc._memory.views import DTYPES, dtype_name
from mpirpc._state import gc_pause, optimizers, sparse, tensors
from mpirpc._state.plan import Stored
from mpirpc._state.source import (
    Read,
    Saved,
    SavedPerRank,
    SavedSparse,
    SavedTensor,
    SavedValue,
    Source,
    children,
    leaves,
)
from mpirpc._state.stateful import (
    LocalState,
    ModuleState,
    OptimizerState,
    PerRank,
    Stateful,
    as_stateful,
    is_plain,
    overrides,
)
from mpirpc._state.values import Path, check_depth, dotted, quoted
from mpirpc.errors import CheckpointError
from mpirpc.sharding.internal import Box, boxes_between, is_dtensor

_COMPARED_AT_ONCE = 16 << 20  # elements


class Match:
    def __init__(self, source: Source, local_state: LocalState) -> None:
        self.source = source
        self.local_state = local_state
        self.reads: list[Read] = []
        self.actions: list[Callable[[], object]] = []
        self.claimed: set[int] = set()  # the ids of the saved leaves that the state has a place for
        self.missing: list[Path] = []
        self.unexpected: list[str] = []  # inside a PerRank, which no other rank could claim
        self.mismatched: list[tuple[Path, str]] = []
        self.tied_apart: list[Path] = []  # those mismatches where tied keys were saved unequal
        self.warnings: list[str] = []
        self.states: dict[tuple[int, Path], tuple[Stateful, Any]] = {}  # objects and state dicts
        self._mounted = 0  # the number of the mount at hand, since several may have one path
        self._absent: dict[Path, object] = {}  # the missing tensors
        self._filled: dict[Hashable, tuple[Stored, Path]] = {}  # by the memory's identity
        self._taken: dict[int, torch.Tensor] = {}

    @gc_pause.paused()
    def run(self) -> None:
        for number, (path, value) in enumerate(self.local_state.mounts):
            self._mounted = number
            self._mount(value, path)
        tied = {path for path, value in self._absent.items() if self._is_filled(value, path)}
        self.missing = [path for path in self.missing if path not in tied]

    def _is_filled(self, tensor: object, path: Path) -> bool:
        """Whether it is tied to a tensor that loads. safetensors keeps only one name for those."""
        try:
            return tensors.identity(tensors.local_view(tensor, path)) in self._filled
        except CheckpointError:
            return False

    def _mount(self, value: object, path: Path) -> None:
        saved = self.source.tree
        for depth, key in enumerate(path):
            if (child := self._child(saved, key)) is None:
                self.missing.append(path[: depth + 1])
                return
            saved = child
        if self._match(value, saved, path, ours=False) is not value:
            raise CheckpointError(
                f"a {type(value).__qualname__} of plain values cannot be loaded in place; "
                "put it in a dict"
            )

    def take(
        self, saved: Saved | None, per_rank_as_lists: bool = False, device: Any = "cpu"
    ) -> Any:
        """A new value for a saved tree. Its tensors are filled by `reads`."""
        self.claimed.add(id(saved))
        if isinstance(saved, dict):
            return {key: self.take(child, per_rank_as_lists) for key, child in saved.items()}
        if isinstance(saved, list | tuple):
            return type(saved)(self.take(child, per_rank_as_lists) for child in saved)
        if isinstance(saved, SavedTensor):
            stored = saved.stored
            if id(stored) not in self._taken:
                device = "cpu" if saved.is_array else device
                tensor = torch.empty(stored.shape, dtype=DTYPES[stored.dtype], device=device)
                self.reads.append(Read(stored, Box.whole(stored.shape), tensor))
                self._taken[id(stored)] = tensor
            return self._taken[id(stored)].numpy() if saved.is_array else self._taken[id(stored)]
        if isinstance(saved, SavedPerRank):
            if per_rank_as_lists:
                return self._every_rank(saved)
            return self._per_rank(PerRank(None), saved, (saved.name,), ours=False)
        return None if saved is None else saved.get()

    def _every_rank(self, saved: SavedPerRank) -> list[Any]:
        positions = range(self.source.callers)
        return [self.take(self.source.per_rank(saved.name, position)) for position in positions]

    def _child(self, saved: Saved, key: Hashable, may_nest: bool = True) -> Saved | None:
        if isinstance(saved, list | tuple):
            return saved[key] if isinstance(key, int) and 0 <= key < len(saved) else None
        if not isinstance(saved, dict):
            return None
        if not self.source.foreign or key in saved:
            return saved.get(key)
        if str(key) in saved or not may_nest:
            return saved.get(str(key))
        prefix = f"{key}."
        below = (name for name in map(str, saved) if name.startswith(prefix))
        return {name.removeprefix(prefix): saved[name] for name in below} or None

    def _mismatch(self, value: Any, saved: Saved, path: Path, why: str) -> Any:
        self.mismatched.append((path, why))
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
        local = value if ours else self.local_state.stand_ins.get(path, value)
        if (stateful := as_stateful(local)) is not None:
            self._stateful(stateful, saved, path)
            return value
        if isinstance(value, Mapping) and isinstance(saved, dict) and (value or fixed or not path):
            return self._container(value, dict(value), saved, path, ours)
        if is_plain(value, path) and not fixed:
            new = self.take(saved)
            are_lists = isinstance(value, list) and isinstance(saved, list)
            if are_lists and self._may_be_dropped(rest := value[len(new) :]):
                new += rest
            return self._replace(value, new, ours)
        if isinstance(saved, SavedValue) and self.source.foreign and isinstance(value, tuple):
            return self.take(saved)  # torch pickles a tuple whole, with its tensors
        nests = isinstance(saved, list | tuple) or (isinstance(saved, dict) and self.source.foreign)
        if isinstance(value, list | tuple) and nests:
            return self._container(value, dict(enumerate(value)), saved, path, ours)
        return self._mismatch(
            value, saved, path, f"is a {type(value).__qualname__}, but {_kind(saved)} was saved"
        )

    def _stateful(self, stateful: Stateful, saved: Saved, path: Path) -> None:
        if isinstance(stateful, OptimizerState):
            has_own_form = overrides(stateful.optimizer, "state_dict") and stateful.kind
            if self._child(saved, "param_groups") is not None or not has_own_form:
                self._optimizer(stateful, saved, path)
                return
            stateful = stateful.optimizer
        if (key := (self._mounted, path)) not in self.states:
            self.states[key] = stateful, stateful.state_dict()
        stateful, state = self.states[key]
        if self.source.foreign and isinstance(stateful, ModuleState):
            extra = ((name, child) for name, child in children(saved) if name not in state)
            self.claimed.update(id(child) for name, child in extra if stateful.ignores(str(name)))
        if isinstance(state, Mapping) and not isinstance(saved, dict):
            self._mismatch(state, saved, path, f"has a state dict, but {_kind(saved)} was saved")
        else:
            self._object(stateful, state, saved, path)

    def _object(self, stateful: Stateful, state: Any, saved: Saved, path: Path) -> None:
        state = self._match(state, saved, path, ours=True, fixed=isinstance(stateful, ModuleState))
        self._load_later(stateful, state, path)

    def _load_later(self, stateful: Stateful, state: Any, path: Path) -> None:
        def load() -> None:
            try:
                stateful.load_state_dict(state)
            except Exception as error:
                raise CheckpointError(
                    f"load_state_dict of {quoted(path)} failed, after other keys were loaded: "
                    f"{type(error).__name__}: {error}"
                ) from error

        self.actions.append(load)

    def _may_be_dropped(self, value: object) -> bool:
        """Other formats do not store empty dicts, nor containers that hold only those."""
        if not self.source.foreign or not isinstance(value, Mapping | list):
            return False
        items = value.values() if isinstance(value, Mapping) else value
        return (isinstance(value, Mapping) or bool(value)) and all(map(self._may_be_dropped, items))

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
            elif not self._may_be_dropped(item):
                self.missing.append((*path, key))
                if tensors.is_tensor(item):
                    self._absent[(*path, key)] = item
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
        if isinstance(saved, SavedSparse) and sparse.is_sparse(value):
            return self._sparse(value, saved, path)
        if not isinstance(saved, SavedTensor) or sparse.is_sparse(value):
            kind = "a sparse tensor" if sparse.is_sparse(value) else "a tensor"
            return self._mismatch(value, saved, path, f"is {kind}, but {_kind(saved)} was saved")
        if torch.nn.parameter.is_lazy(value):
            return self._mismatch(value, saved, path, "belongs to a lazy module that has not run")
        stored, local = saved.stored, tensors.local_view(value, path)
        if local.shape != stored.shape:
            why = f"has the shape {list(local.shape)}, but {list(stored.shape)} was saved"
            return self._mismatch(value, saved, path, why)
        if dtype_name(local.dtype) != stored.dtype and not torch.can_cast(
            DTYPES[stored.dtype], local.dtype
        ):
            why = f"is of {dtype_name(local.dtype)}, which cannot hold the saved {stored.dtype}"
            return self._mismatch(value, saved, path, why)
        return self._fill(value, local, saved, path)

    def _fill(self, value: Any, local: tensors.LocalView, saved: SavedTensor, path: Path) -> Any:
        stored = saved.stored
        self.claimed.add(id(saved))
        if isinstance(value, np.ndarray):
            if not value.flags.writeable:
                return self._tensor(value.copy(), saved, path)
            if not tensors.shares_memory_with_torch(value):
                self.actions.append(functools.partial(np.copyto, value, local.parts[0][1].numpy()))
        first, place = self._filled.setdefault(tensors.identity(local), (stored, path))
        if place is path:
            self.reads += [Read(stored, box, part) for box, part in local.parts if box.volume]
        elif first.name != stored.name and not self._are_equal(first, stored, local):
            self.tied_apart.append(path)
            why = f"is tied to {quoted(place)}, but other values were saved for it"
            return self._mismatch(value, saved, path, why)
        return value

    def _are_equal(self, one: Stored, other: Stored, local: tensors.LocalView) -> bool:
        for box, _ in local.parts:
            for start in range(0, box.volume, _COMPARED_AT_ONCE):
                end = min(start + _COMPARED_AT_ONCE, box.volume)
                for corner, sizes in boxes_between(box.sizes, start, end):
                    piece = Box(tuple(map(operator.add, corner, box.offsets)), sizes)
                    both = [self.source.part(each, piece, local.dtype) for each in (one, other)]
                    if not np.array_equal(views.bytes_of(both[0]), views.bytes_of(both[1])):
                        return False
        return True

    def _sparse(self, value: torch.Tensor, saved: SavedSparse, path: Path) -> Any:
        if value.shape != saved.shape:
            why = f"has the shape {list(value.shape)}, but {list(saved.shape)} was saved"
            return self._mismatch(value, saved, path, why)
        self.actions.append(functools.partial(torch.no_grad()(value.copy_), self.take(saved)))
        return value

    def _per_rank(self, mark: PerRank, saved: SavedPerRank, path: Path, ours: bool) -> PerRank:
        self.claimed.add(id(saved))
        position, then, now = (
            self.local_state.position,
            self.source.callers,
            self.local_state.callers,
        )
        if then != now and callable(choose := mark.on_resize):
            values = self._every_rank(saved)
            self.actions.append(lambda: setattr(mark, "value", choose(values)))
        elif then != now and mark.on_resize == "error":
            why = f"is PerRank, and {then} ranks saved it for {now} to load; set its on_resize"
            self._mismatch(mark, saved, path, why)
        elif then == now or mark.on_resize == "wrap":
            tree = self.source.per_rank(saved.name, position % then)
            if tree is None:
                self.missing.append(path)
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
        states, loaded["state"] = saved.get("state", {}), {}
        try:
            kind = self.source.optimizers.get(dotted(path))
            entries = (entry for _, entry in children(states))
            warnings = optimizers.check_class(optimizer, kind, loaded["param_groups"], entries)
            loaded["param_groups"], more = optimizers.in_own_order(
                optimizer, loaded["param_groups"]
            )
        except optimizers.Misfit as misfit:
            self._mismatch(optimizer, saved, path, str(misfit))
            return
        self.warnings += [f"{quoted(path)} {warning}" for warning in (*warnings, *more)]
        keys = [key for group in loaded["param_groups"] for key in group["params"]]
        self.claimed.add(id(states))
        if optimizer.sharers > 1:  # the other shares are not unexpected, wherever they load
            self.claimed.update(id(leaf) for _, leaf in leaves(states))
        for number, parameter in optimizer.parameters.items():
            key, present = keys[number], optimizer.state_of(number)
            entry, place = self._child(states, key, may_nest=False), (*path, "state", key)
            if not (isinstance(entry, dict) and entry):
                if entry is not None:
                    loaded["state"][key] = self.take(entry)
            elif why := optimizers.wrong_shape(optimizer, parameter, entry):
                loaded["state"][key] = self._mismatch(present, entry, place, why)
            else:
                # torch would cast these itself, and not notice an overflow.
                is_half = parameter.dtype is torch.float16 and optimizers.is_torchs(optimizer)
                casts = optimizers.LIKE_PARAMETER if is_half else ()
                loaded["state"][key] = {
                    name: self._slot(
                        parameter, present.get(name), child, (*place, name), name in casts
                    )
                    for name, child in entry.items()
                }
        self._load_later(optimizer, loaded, path)

    def _slot(self, parameter: Any, present: Any, saved: Saved, path: Path, casts: bool) -> Any:
        """A state tensor: the one that the parameter has, or one laid out like the parameter."""
        if isinstance(saved, SavedSparse) and isinstance(parameter, tensors.Chunks):
            self.claimed.add(id(saved))
            return dataclasses.replace(parameter, tensors=list(map(saved.rows, parameter.rows)))
        if not isinstance(saved, SavedTensor) or torch.nn.parameter.is_lazy(parameter):
            return self.take(saved)
        shape, dtype = saved.shape, parameter.dtype if casts else DTYPES[saved.stored.dtype]
        is_usable = isinstance(present, torch.Tensor | tensors.Chunks)
        is_usable = is_usable and not sparse.is_sparse(present)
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


def _kind(saved: Saved) -> str:
    names = {SavedTensor: "a tensor", SavedValue: "a plain value", SavedPerRank: "a PerRank"}
    names[SavedSparse] = "a sparse tensor"
    return names.get(type(saved), f"a {type(saved).__name__}")
