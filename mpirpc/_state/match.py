"""Matches a participant's state against a saved tree, and changes nothing yet.

A match walks both side by side. Its results are the reads that will fill tensors in place, the
actions to run after those reads, such as `load_state_dict`, and a list of what did not match.
"""

from __future__ import annotations

import copy
import dataclasses
import enum
import functools
import operator
from collections.abc import Callable, Hashable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from mpirpc._memory import state_dicts, uninitialized, views
from mpirpc._memory.views import DTYPES, dtype_name
from mpirpc._state import gc_pause, in_use, modules, optimizers, tensors, tree
from mpirpc._state.plan import Stored
from mpirpc._state.source import (
    Read,
    Saved,
    SavedPerRank,
    SavedSparse,
    SavedTensor,
    SavedValue,
    Source,
    Translation,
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
from mpirpc._text import FEW
from mpirpc.errors import CheckpointError, StateMismatchError
from mpirpc.sharding.internal import Box, boxes_between, is_dtensor

_COMPARED_AT_ONCE = 16 << 20  # elements


class Content(enum.IntEnum):
    """What a state holds or a load fills. A load that skips the highest kind has done no good."""

    NOTHING = 0
    VALUES = 1
    TENSORS = 2
    WEIGHTS = 3  # the tensors of a module


class Match:
    """`prepare` gets each module before it is matched, and may give values to its buffers."""

    def __init__(
        self,
        source: Source,
        local_state: LocalState,
        prepare: Callable[[torch.nn.Module], object] | None = None,
    ) -> None:
        self._prepare = prepare
        self.source = source
        self.local_state = local_state
        self.reads: list[Read] = []
        self.targets: list[in_use.Target] = []  # the state's own memory that the reads write
        self.actions: list[Callable[[], object]] = []
        # Tensors that an action will cast to another dtype, each with its path and that dtype.
        self.casts: list[tuple[Path, torch.Tensor, torch.dtype]] = []
        self.claimed: set[int] = set()  # the ids of the saved leaves that the state has a place for
        self.spare: set[int] = set()  # the ids of those that a translation lets it pass over
        self.loaded = Content.NOTHING
        self.missing: list[Path] = []
        self.unexpected: list[str] = []  # inside a PerRank, which no other rank could claim
        self.mismatched: list[tuple[Path, str]] = []
        self.tied_apart: list[Path] = []  # those mismatches where tied keys were saved unequal
        self.warnings: list[str] = []
        # Each object's state dict, by mount and path. A second match uses the first one's.
        self.states: dict[tuple[int, Path], tuple[Stateful, Any, Translation | None]] = {}
        self.sources: dict[int, Any] = {}  # by a dict's id, the object that it is the state of
        self._mounted = 0  # the number of the mount at hand, since several may have one path
        self._content = Content.TENSORS  # what a tensor at the present path counts as
        self._optional: set[Path] = set()  # keys that may be missing
        self._absent: dict[Path, object] = {}  # the missing tensors
        self._filled: dict[Hashable, tuple[Stored, Path]] = {}  # by the memory's identity
        self._taken: dict[int, torch.Tensor] = {}  # the new tensors, by the id of their Stored

    @gc_pause.paused()
    def run(self) -> None:
        for number, (path, value) in enumerate(self.local_state.mounts):
            self._mounted = number
            self._mount(value, path)
        tied = {path for path, value in self._absent.items() if self._is_filled(value, path)}
        self.missing = [p for p in self.missing if p not in tied and p not in self._optional]
        in_use.check_targets(self.targets)
        self._check_left_out()

    def _check_left_out(self) -> None:
        """Even `strict=False` must not leave a tensor with whatever `to_empty` found in memory."""
        absent = (path for path in self.missing if path in self._absent)
        if empty := [quoted(it) for it in absent if uninitialized.has_no_values(self._absent[it])]:
            raise StateMismatchError(
                f"{', '.join(empty[:FEW])} is not in {self.source.path}, and to_empty() has left "
                "no values there, so nothing was loaded. Initialize such layers first, as with "
                "their reset_parameters(), and then pass strict=False."
            )

    def wanted(self) -> Content:
        """Return the highest kind of content in the state."""
        if not (self.missing or self.mismatched):
            return self.loaded
        return max(_content_of(value, path) for path, value in self.local_state.mounts)

    def _is_filled(self, tensor: object, path: Path) -> bool:
        """Whether a tensor is tied to one that loads. safetensors keeps only one of their names."""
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
        """Return a new value for a saved tree. Its tensors are filled later, by `reads`."""
        self.claimed.add(id(saved))
        self.loaded = self.loaded or Content.VALUES
        if isinstance(saved, dict | list | tuple):
            own = {
                key: self.take(child, per_rank_as_lists)
                for key, child in children(saved)
                if id(child) not in self.source.others
            }
            return own if isinstance(saved, dict) else type(saved)(own.values())
        if isinstance(saved, SavedTensor):
            stored, self.loaded = saved.stored, max(self.loaded, self._content)
            if id(stored) not in self._taken:
                device = "cpu" if saved.is_array else device
                tensor = torch.empty(stored.shape, dtype=DTYPES[stored.dtype], device=device)
                self.reads.append(Read(stored, Box.whole(stored.shape), tensor))
                self._taken[id(stored)] = tensor
            return self._taken[id(stored)].numpy() if saved.is_array else self._taken[id(stored)]
        if isinstance(saved, SavedPerRank):
            if per_rank_as_lists:
                return self._every_rank(saved)
            if not saved.is_marked:
                raise self._differs_by_rank(saved)
            return self._per_rank(PerRank(None), saved, (saved.name,), ours=False)
        return None if saved is None else saved.get()

    def _every_rank(self, saved: Saved) -> list[Any]:
        positions = range(self.source.callers)
        return [self.take(self.source.as_saved_by(position, saved)) for position in positions]

    def _differs_by_rank(self, saved: SavedPerRank) -> StateMismatchError:
        """Return the error for a value of which no saved copy is known to be this rank's."""
        key = quoted(next(path for path, leaf in leaves(self.source.tree) if leaf is saved))
        then, now = self.source.callers, self.local_state.callers
        problem = (
            (f"{now} ranks cannot tell whose copy to load")
            if then != now
            else "this rank saved none"
        )
        return StateMismatchError(
            f"{key} was not the same on the {then} ranks that saved it, and {problem}. Nothing was "
            "loaded. Load it on the ranks that saved it, or put it in a PerRank whose on_resize "
            "says which value each rank takes."
        )

    def _child(self, saved: Saved, key: Hashable, may_nest: bool = True) -> Saved | None:
        """Return what was saved under a key, or None.

        Other programs flatten a state into dotted names. If the value at hand `may_nest`, the names
        that start with its key are gathered into a dict.
        """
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
        """Match one value, and return what should stand in its place after the load.

        `ours` marks a container that came from a `state_dict()`. That may be the object's own, so
        it is replaced by a copy, whereas the user's containers are changed in place. An empty dict
        takes whatever was saved, unless it is `fixed`, as a module's is.
        """
        check_depth(path)
        if isinstance(value, PerRank):
            return self._per_rank(value, saved, path, ours)
        if isinstance(saved, SavedPerRank) and not saved.is_marked:
            raise self._differs_by_rank(saved)
        if isinstance(saved, SavedPerRank) and value is not None:
            return self._mismatch(value, saved, path, "is not marked PerRank, unlike the saved one")
        if tensors.is_tensor(value):
            return self._tensor(value, saved, path)
        local = value if ours else self.local_state.stand_ins.get(path, value)
        if (stateful := as_stateful(local)) is not None:
            self._stateful(stateful, saved, path)
            return value
        if not ours and isinstance(value, dict) and (source := self._source_of(value)) is not None:
            self._match(source, saved, path, ours)
            self.actions += [value.clear, lambda: value.update(source.state_dict())]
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
        why = f"is a {type(value).__qualname__}, but {self._was(_kind(saved))}"
        return self._mismatch(value, saved, path, why)

    def _source_of(self, value: dict[Any, Any]) -> Any:
        """Remember the answer, since taking the source's state dict again would change it."""
        if id(value) not in self.sources:
            self.sources[id(value)] = state_dicts.source_of(value)
        return self.sources[id(value)]

    def _was(self, what: object) -> str:
        return f"{what} was {self.source.verb}"

    def _stateful(self, stateful: Stateful, saved: Saved, path: Path) -> None:
        if isinstance(stateful, OptimizerState):
            has_own_form = overrides(stateful.optimizer, "state_dict") and stateful.kind
            if self._child(saved, "param_groups") is not None or not has_own_form:
                self._optimizer(stateful, saved, path)
                return
            stateful = stateful.optimizer
        if (key := (self._mounted, path)) not in self.states:
            self.states[key] = self._open(stateful, saved, path)
        stateful, state, translation = self.states[key]
        if isinstance(state, Mapping) and not isinstance(saved, dict):
            self._mismatch(state, saved, path, f"has a state dict, but {self._was(_kind(saved))}")
            return
        outer = self._content
        if translation is not None:  # so it is a module
            self.claimed.update(map(id, (saved, *translation.used)))
            self._optional.update((*path, key) for key in translation.optional)
            self.spare.update(map(id, translation.spare))
            saved, self._content = translation.saved, Content.WEIGHTS
        self._object(stateful, state, saved, path)
        self._content = outer

    def _open(
        self, stateful: Stateful, saved: Saved, path: Path
    ) -> tuple[Stateful, Any, Translation | None]:
        """Take an object's state dict and, for a module, bring the saved keys to the same names."""
        state = stateful.state_dict()
        if not (isinstance(stateful, ModuleState) and isinstance(saved, dict)):
            return stateful, state, None
        if self._prepare is not None:
            self._prepare(stateful.module)
        self._check_has_values(stateful, state, path)
        if (note := self.source.modules.get(dotted(path))) is not None:
            stateful.compare_versions(note.versions, saved)
        translation = self.source.translate(stateful, state, saved)
        return stateful, state, translation or Translation(modules.with_keys_of(state, saved))

    def _check_has_values(self, module: ModuleState, state: Mapping[str, Any], path: Path) -> None:
        """Raise for a module from the meta device that the load would leave partly unfilled."""
        names = [f"{module.prefix}{name}" for name in modules.unfilled_buffers(module.module)]
        is_meta = any(isinstance(each, torch.Tensor) and each.is_meta for each in state.values())
        if not (names or is_meta):
            return
        problem = "is on the meta device, which has no memory" if is_meta else "is not ready"
        advice = " Call to_empty(device=...) first." if is_meta else ""
        if names:
            advice += (
                f" Its non-persistent buffers {', '.join(map(repr, names[:FEW]))} have no values, "
                "and no state dict holds them. Unless the model is from transformers, compute "
                "them as its constructor does, after to_empty() and before this call."
            )
        name = f"the module {quoted(path)}" if path else "the module"
        raise CheckpointError(f"{name} {problem}, so nothing was loaded.{advice}")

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
        """Whether another program would have saved nothing for it, as for an empty dict."""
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
        if isinstance(saved, dict):
            saved = modules.with_keys_of(items, saved)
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
            value = copy.copy(value)  # with its attributes, among which is a module's metadata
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
        if isinstance(saved, SavedSparse) and tree.is_sparse(value):
            return self._sparse(value, saved, path)
        if not isinstance(saved, SavedTensor) or tree.is_sparse(value):
            kind = "a sparse tensor" if tree.is_sparse(value) else "a tensor"
            return self._mismatch(value, saved, path, f"is {kind}, but {self._was(_kind(saved))}")
        if torch.nn.parameter.is_lazy(value):
            return self._mismatch(value, saved, path, "belongs to a lazy module that has not run")
        stored, local = saved.stored, tensors.local_view(value, path)
        if local.shape != stored.shape:
            why = f"has the shape {list(local.shape)}, but {self._was(list(stored.shape))}"
            return self._mismatch(value, saved, path, why)
        if dtype_name(local.dtype) != stored.dtype and not torch.can_cast(
            DTYPES[stored.dtype], local.dtype
        ):
            saved_as = f"the {self.source.verb} {stored.dtype}"
            why = f"is of {dtype_name(local.dtype)}, which cannot hold {saved_as}"
            return self._mismatch(value, saved, path, why)
        return self._fill(value, local, saved, path)

    def _fill(self, value: Any, local: tensors.LocalView, saved: SavedTensor, path: Path) -> Any:
        stored, self.loaded = saved.stored, max(self.loaded, self._content)
        self.claimed.add(id(saved))
        if isinstance(value, np.ndarray):
            if not value.flags.writeable:
                return self._tensor(value.copy(), saved, path)
            if not tensors.shares_memory_with_torch(value):
                self.actions.append(functools.partial(np.copyto, value, local.parts[0][1].numpy()))
        first, place = self._filled.setdefault(tensors.identity(local), (stored, path))
        if place is path:
            for box, part in local.parts:
                self.targets.append(target := in_use.Target(path, value, part, part.data))
                if box.volume:
                    self.reads.append(Read(stored, box, target.into))
        elif first.name != stored.name and not self._are_equal(first, stored, local):
            self.tied_apart.append(path)
            why = f"is tied to {quoted(place)}, but other values were {self.source.verb} for it"
            return self._mismatch(value, saved, path, why)
        return value

    def _are_equal(self, one: Stored, other: Stored, local: tensors.LocalView) -> bool:
        """Whether two saved tensors are equal in the boxes that this rank holds."""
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
            why = f"has the shape {list(value.shape)}, but {self._was(list(saved.shape))}"
            return self._mismatch(value, saved, path, why)
        new, self.loaded = self.take(saved), max(self.loaded, self._content)
        if new.dtype != value.dtype:
            self.casts.append((path, new.coalesce().values(), value.dtype))
        self.actions.append(functools.partial(torch.no_grad()(value.copy_), new))
        return value

    def _per_rank(self, mark: PerRank, saved: Saved, path: Path, ours: bool) -> PerRank:
        """What was saved need not have been marked: the save kept each rank's value anyway."""
        position = self.local_state.position
        then, now = self.source.callers, self.local_state.callers
        if then != now and callable(choose := mark.on_resize):
            values = self._every_rank(saved)
            self.actions.append(lambda: setattr(mark, "value", choose(values)))
        elif then != now and mark.on_resize == "error":
            why = (
                f"is PerRank, and was saved by {then} ranks but is being loaded by {now}; set its "
                "on_resize"
            )
            self._mismatch(mark, saved, path, why)
        elif then != now and mark.on_resize == "keep":
            self.loaded = max(self.loaded, Content.VALUES)
        elif (own := self.source.as_saved_by(position % then, saved)) is None:
            self.missing.append(path)
        else:
            new = self._match(mark.value, own, path, ours)
            self.actions.append(functools.partial(setattr, mark, "value", new))
            left = [place for place, leaf in leaves(own, path) if id(leaf) not in self.claimed]
            self.unexpected += map(dotted, left)
        self.claimed.update(id(leaf) for _, leaf in leaves(saved))
        return mark

    def _optimizer(self, optimizer: OptimizerState, saved: Saved, path: Path) -> None:
        if not isinstance(saved, dict) or self._child(saved, "param_groups") is None:
            why = f"is an optimizer, but {self._was('none')}"
            self._mismatch(optimizer, saved, path, why)
            return
        try:
            if "param_groups" not in saved:
                self.claimed.update(id(leaf) for _, leaf in leaves(saved))
                read = functools.partial(read_tree, self.source)
                saved = optimizers.unflattened(optimizer, saved, read)
            loaded: dict[Any, Any] = {
                key: self.take(child) for key, child in saved.items() if key != "state"
            }
            states, loaded["state"] = saved.get("state", {}), {}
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
            if entry is None or id(entry) in self.source.others:
                continue
            if not (isinstance(entry, dict) and entry):
                loaded["state"][key] = self.take(entry)
            elif why := optimizers.wrong_shape(optimizer, parameter, entry):
                loaded["state"][key] = self._mismatch(present, entry, place, why)
            else:
                loaded["state"][key] = {
                    name: self._piece_of_state(parameter, present.get(name), child, (*place, name))
                    for name, child in entry.items()
                    if id(child) not in self.source.others
                }
                self.casts += [
                    ((*place, name), tensor, parameter.dtype)
                    for name, tensor in optimizers.cast_on_load(
                        optimizer, parameter, loaded["state"][key]
                    )
                ]
        self._load_later(optimizer, loaded, path)

    def _piece_of_state(self, parameter: Any, present: Any, saved: Saved, path: Path) -> Any:
        """Return one piece of a parameter's state: `present` if that fits, or else a new tensor.

        A new tensor of the parameter's shape is sharded like the parameter.
        """
        if isinstance(saved, SavedSparse) and isinstance(parameter, tensors.Chunks):
            self.claimed.add(id(saved))
            return dataclasses.replace(parameter, tensors=list(map(saved.rows, parameter.rows)))
        if not isinstance(saved, SavedTensor) or torch.nn.parameter.is_lazy(parameter):
            return self.take(saved)
        shape, dtype = saved.shape, DTYPES[saved.stored.dtype]
        is_usable = isinstance(present, torch.Tensor | tensors.Chunks)
        is_usable = is_usable and not tree.is_sparse(present)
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


def _content_of(value: object, path: Path) -> Content:
    module = value.module if isinstance(value, ModuleState) else value
    if isinstance(module, torch.nn.Module):
        return Content.WEIGHTS if modules.tensors_in(module) else Content.VALUES
    if tensors.is_tensor(value):
        return Content.TENSORS
    if isinstance(value, Mapping | list | tuple) and not is_plain(value, path):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return max(_content_of(item, (*path, key)) for key, item in items)
    return Content.VALUES


def _kind(saved: Saved) -> str:
    names = {SavedTensor: "a tensor", SavedValue: "a plain value", SavedPerRank: "a PerRank"}
    names[SavedSparse] = "a sparse tensor"
    return names.get(type(saved), f"a {type(saved).__name__}")
