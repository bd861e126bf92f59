"""Keeps a DistributedOptimizer's `param_groups` the same on all its owners, and in all its copies.

The owners hold the settings, such as the learning rate. Until the optimizer has been sent to
another worker, only one object can change them, and its changes simply go with its next step.

From then on it is *shared*. A driver may run the scheduler while only its trainers step, so a
change goes to the owners as soon as it is made, and reading `param_groups` asks them. The first
owner numbers such changes, and an owner keeps the value with the highest number. So two that cross
leave all owners alike.

An optimizer may also change its own groups in a step, to keep a count or an estimate there. Each
owner reports that, and they must agree.

`_lock` guards an owner's `OwnersSettings`. Its holder waits for nothing.
"""

from __future__ import annotations

import copy
import itertools
import numbers
import operator
import pickle
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from mpirpc.errors import MpirpcError

ParamGroup = dict[str, Any]
Key = tuple[int, str]  # a group's number, and the name of one of its settings
Values = dict[Key, Any]
Stamp = tuple[bool, int]  # whether the first owner gave the number, and the number
Writes = dict[Key, tuple[Stamp, Any]]

_PARAMETER_KEYS = ("params", "param_names")
_ATOMS = frozenset((type(None), bool, int, float, str, bytes))
_ABSENT: Any = object()

_lock = threading.Lock()
_stamps = itertools.count()


def without_parameters(group: Mapping[str, Any]) -> ParamGroup:
    return {key: value for key, value in group.items() if key not in _PARAMETER_KEYS}


def _frozen(value: Any) -> Any:
    """Return what `value` is now, in a form that `==` compares and that later writes leave."""
    if type(value) in _ATOMS:
        return value
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.tolist()
    if isinstance(value, dict):
        return {key: _frozen(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [*map(_frozen, value)]
        is_constant = isinstance(value, tuple) and all(map(operator.is_, items, value))
        return value if is_constant else items
    if isinstance(value, numbers.Number):
        return value
    try:
        return pickle.dumps(value)
    except Exception:  # such as a lambda
        return value


def _copied(value: Any) -> Any:
    """Copy a value that an optimizer or a scheduler may change in place."""
    is_data = isinstance(value, torch.Tensor | np.ndarray | list | tuple | dict)
    return copy.deepcopy(value) if is_data else value


def _is_same(one: Any, other: Any) -> bool:
    one, other = _frozen(one), _frozen(other)
    return bool(one == other) or repr(one) == repr(other)  # the latter for a NaN


def _changes(groups: Sequence[ParamGroup], known: Values) -> Values:
    """Return the settings that differ from what is `known` of them, and bring that up to date."""
    found = {}
    for number, group in enumerate(groups):
        for name, value in [*group.items()]:
            if name not in _PARAMETER_KEYS and value is not known.get((number, name), _ABSENT):
                if (number, name) not in known or not _is_same(value, known[number, name]):
                    found[number, name] = value
                known[number, name] = _frozen(value)
    return found


class OwnersSettings:
    """The changes that an owner has been sent. They wait for its next step to begin."""

    def __init__(self) -> None:
        self.waiting: Values = {}
        self._stamps: dict[Key, Stamp] = {}
        self._known: Values = {}

    def take(self, writes: Writes) -> None:
        with _lock:
            for key, (stamp, value) in writes.items():
                if key not in self._stamps or self._stamps[key] < stamp:
                    self._stamps[key], self.waiting[key] = stamp, value

    def apply(self, groups: list[ParamGroup]) -> None:
        with _lock:
            for (number, name), value in self.waiting.items():
                groups[number][name], self._known[number, name] = value, _frozen(value)
            self.waiting = {}

    def read(self, groups: list[ParamGroup]) -> list[ParamGroup]:
        with _lock:
            found = [without_parameters(group.copy()) for group in groups]
            for (number, name), value in self.waiting.items():
                found[number][name] = value
        return copy.deepcopy(found)

    def changes_in(self, groups: list[ParamGroup]) -> Values:
        """Return what has changed in the groups since the last call, other than by `apply`."""
        return _changes(groups, self._known)


def stamped(values: Values, is_shared: bool) -> Writes:
    stamp = (is_shared, next(_stamps))
    return {key: (stamp, _copied(value)) for key, value in values.items()}


class _Group(dict[str, Any]):
    """One of `param_groups`. It tells its `Settings` of each assignment, and pickles as a dict."""

    __slots__ = ("_number", "_settings")

    def __init__(self, values: ParamGroup, settings: Settings, number: int) -> None:
        super().__init__(values)
        self._settings, self._number = weakref.ref(settings), number

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def __ior__(self, values: Any) -> Any:  # type: ignore[misc]
        self.update(values)
        return self

    def setdefault(self, name: str, value: Any = None) -> Any:
        if name not in self:
            self[name] = value
        return self[name]

    def update(self, *args: Any, **kwargs: Any) -> None:
        super().update(values := dict(*args, **kwargs))
        if (settings := self._settings()) is not None:
            settings.write({(self._number, k): v for k, v in without_parameters(values).items()})

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


class Owners(Protocol):
    """How a shared optimizer's `Settings` reach its owners. `unsent` is from before the sharing."""

    def write(self, values: Values, unsent: Writes) -> None: ...

    def read(self, unsent: Writes) -> Values: ...


class Settings:
    """The `param_groups` of one copy of a DistributedOptimizer."""

    def __init__(self, groups: Iterable[ParamGroup] = (), unsent: Writes | None = None) -> None:
        self.groups: list[ParamGroup] = []
        self.unsent: Writes = unsent or {}  # these go with each call, until all owners have them
        self.owners: Owners | None = None  # once it is shared
        self.may_differ = False  # a step has failed, perhaps after some owners changed their groups
        self._known: Values = {}
        self.extend(groups)

    def extend(self, groups: Iterable[ParamGroup]) -> None:
        for group in groups:
            number = len(self.groups)
            self.groups.append(_Group(group, self, number))
            self._note({(number, k): v for k, v in without_parameters(group).items()})

    def _note(self, values: Values) -> None:
        self._known.update(zip(values, map(_frozen, values.values()), strict=True))

    def write(self, values: Values) -> None:
        self._note(values)
        if self.owners is None:
            self.unsent = {**self.unsent, **stamped(values, is_shared=False)}
        elif values:
            self.owners.write(values, self.unsent)
            self.unsent = {}

    def gather(self) -> Writes:
        """Return what the next step must take along.

        This also finds what no assignment has announced, such as a tensor that was filled in place.
        """
        if self.may_differ:
            self.may_differ = False
            self.refresh()
            self.write(_changes(self.groups, {}))
        if changes := _changes(self.groups, self._known):
            self.write(changes)
        return self.unsent

    def note_sent(self, writes: Writes) -> None:
        if self.unsent is writes:
            self.unsent = {}

    def refresh(self) -> None:
        """Bring the groups up to date, if other copies may have changed them."""
        if self.owners is not None:
            self.adopt(self.owners.read(self.gather()))

    def adopt(self, values: Values) -> None:
        """Show these values, which the owners have."""
        for (number, name), value in values.items():
            if (number, name) not in self._known or not _is_same(value, self._known[number, name]):
                group, self._known[number, name] = self.groups[number], _frozen(value)
                own = group.get(name)
                if torch.is_tensor(own) and torch.is_tensor(value) and own.shape == value.shape:
                    own.detach().copy_(value)  # the program may hold that tensor
                else:
                    dict.__setitem__(group, name, value)


def are_alike(changes: Sequence[Values]) -> bool:
    """Whether a step has made the same changes on all owners."""
    first, *others = changes
    return all(
        other.keys() == first.keys() and all(_is_same(other[key], first[key]) for key in first)
        for other in others
    )


class Report(NamedTuple):
    """One owner's groups after a step."""

    changes: Values
    stepped_groups: set[int]  # those in which this owner had a gradient
    settings: list[ParamGroup]


def agreed(name: str, reports: Mapping[int, Report]) -> Values:
    """Return the settings that a step has changed, or raise if the owners' values differ.

    An owner has no say in a group that its step has left alone.
    """
    found = {}
    for key in {key for report in reports.values() for key in report.changes}:
        number, setting = key
        votes = {
            owner: report.settings[number].get(setting)
            for owner, report in reports.items()
            if key in report.changes or number in report.stepped_groups
        }
        found[key], *others = votes.values()
        if not all(_is_same(found[key], other) for other in others):
            listed = ", ".join(f"{value!r} on rank {owner}" for owner, value in votes.items())
            raise MpirpcError(
                f"after this step, {name} has different values of {setting!r} in its group "
                f"{number}: {listed}. It seems to compute that from all the parameters, but each "
                "owner's optimizer sees only its own, so the step was not that of one process. "
                "Build it as a plain optimizer on model.parameters(), and use loss.backward()."
            )
    return found
