"""Shows the layers inside a RemoteModule here, with stand-ins for their parameters and buffers.

Training code picks parameters by their layer, as in `isinstance(layer, nn.LayerNorm)`. So each
layer has a *shadow*: an object of the layer's own class, made without its constructor, that has the
layer's simple attributes, its children's shadows, and stand-ins.

A `Mirror` asks the owner for changes whenever this rank has made a call since it last asked.
Nothing tells it when the program sets an attribute on a shadow. So it compares each shadow with a
copy, before each use of the module, and then sends the change or raises.
"""

from __future__ import annotations

import copy
import functools
import importlib
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from mpirpc import RRef
from mpirpc._stand_ins import batches
from mpirpc._stand_ins.tensor import Member, describe, stand_in_for
from mpirpc._state import remote
from mpirpc.errors import MpirpcError
from mpirpc.nn._torch_private import CHILDREN, HOOKS, TENSOR_TABLES
from mpirpc.rpc.internal import is_alive, is_copy

_SIMPLE = frozenset((type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size))
_STANDARD = vars(Module()).keys() - {"training"}
_TABLES = (*TENSOR_TABLES, CHILDREN)
_LONGEST = 64  # items in a list that counts as simple


class _Layer(NamedTuple):
    identity: int
    classes: list[Any]  # its class and their bases, each by name or, if it came by value, itself
    attributes: dict[str, Any]
    tensors: list[dict[str, Member | None]]  # its parameters, and its buffers
    children: dict[str, Any]  # each is a `_Layer`, a remote module, or None


def _is_simple(value: object) -> bool:
    if type(value) is tuple or type(value) is list:
        return len(value) <= _LONGEST and _SIMPLE.issuperset(map(type, value))
    return type(value) in _SIMPLE


def _attributes_of(module: Module) -> dict[str, Any]:
    own = vars(module)
    return {name: own[name] for name in own.keys() - _STANDARD if _is_simple(own[name])}


def _outline(module: Any, facts: list[Hashable]) -> list[Hashable]:
    """Add to `facts` all that a description would show."""
    facts.append(id(module))
    if isinstance(module, Module) and not remote.has_parts(module):
        facts.append(repr(_attributes_of(module)))
        for table in TENSOR_TABLES:
            for name, it in getattr(module, table).items():
                facts += name, it is None or (id(it), it.requires_grad, it.dtype, it.size())
        for name, child in getattr(module, CHILDREN).items():
            facts.append(name)
            _outline(child, facts)
    return facts


def _described(module: Any, seen: dict[int, _Layer]) -> Any:
    if module is None or remote.has_parts(module):
        return module
    if not isinstance(module, Module):  # init_from_module_rref takes any callable
        return _described(Module(), seen)
    if id(module) not in seen:
        classes = type(module).__mro__
        seen[id(module)] = _Layer(
            identity=id(module),
            classes=[it if is_copy(it) else (it.__module__, it.__qualname__) for it in classes],
            attributes=_attributes_of(module),
            tensors=[
                {name: _member(it) for name, it in getattr(module, table).items()}
                for table in TENSOR_TABLES
            ],
            children={k: _described(it, seen) for k, it in getattr(module, CHILDREN).items()},
        )
    return seen[id(module)]


def _member(tensor: torch.Tensor | None) -> Any:
    return tensor if tensor is None or remote.is_stand_in(tensor) else describe(tensor)


def look_at(rref: RRef[Module], known: int | None) -> tuple[int, Any] | None:
    """On the owner: return a digest and a description of a module, unless the digest is known."""
    digest = hash((*_outline(rref.local_value(), []),))
    return None if digest == known else (digest, _described(rref.local_value(), {}))


def set_attributes(rref: RRef[Module], changes: list[tuple[str, str, Any]]) -> None:
    for path, name, value in changes:
        setattr(rref.local_value().get_submodule(path), name, value)


@functools.cache
def _class_named(module: str, name: str) -> Any:
    try:
        return functools.reduce(getattr, name.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        return None


def _class_of(layer: _Layer) -> type[Module]:
    """Return the first of its classes that this rank has, and that keeps plain tables."""
    found = (_class_named(*it) if type(it) is tuple else it for it in layer.classes)
    usable = (it for it in found if isinstance(it, type) and issubclass(it, Module))
    return next(it for it in usable if not it.__module__.startswith(_SPECIAL))


_SPECIAL = ("torch.jit", "torch._dynamo", "torch.fx", "torch.distributed")


class _Shadow:
    """One layer's shadow, and a copy of what that held when it last agreed with the owner."""

    def __init__(self, cls: type[Module], path: str) -> None:
        self.module, self.path = object.__new__(cls), path
        vars(self.module).update(vars(Module()))
        self.shown: set[str] = set()  # the names of the simple attributes

    def remember(self) -> None:
        own = vars(self.module)
        self._attributes = {name: own[name] for name in own.keys() - _STANDARD}
        self._values = [copy.copy(own[name]) for name in self.shown if type(own[name]) is list]
        self._structure = self._ids()
        self._kept = [dict(own[table]) for table in _TABLES]  # so that no id is used again

    def _ids(self) -> list[object]:
        own = vars(self.module)
        hooks = [sum(len(own[name]) for name in HOOKS)] if self.path else []
        return [*(id(it) for table in _TABLES for it in own[table].values()), *hooks]

    def changes(self) -> list[tuple[str, str, Any]]:
        """Return the attributes that the program has set. Raise for any other change."""
        own, old = vars(self.module), self._attributes
        if self._ids() != self._structure or not old.keys() <= own.keys():
            raise MpirpcError(
                f"the layer {self.path or type(self.module).__name__!r} of a RemoteModule has been "
                "given another weight, child or hook here, which would have no effect. Make that "
                "change before the module is sent, or on its owner, through get_module_rref()."
            )
        lists = [name for name in self.shown if type(old[name]) is list]
        changed = {name for name, was in zip(lists, self._values, strict=True) if old[name] != was}
        changed.update(k for k in own.keys() - _STANDARD if own[k] is not old.get(k, _Shadow))
        return [(self.path, name, own[name]) for name in changed]


class Mirror:
    """The shadows of one remote module. `forward(path, *args, **kwargs)` calls a layer."""

    def __init__(self, rref: RRef[Module], forward: Callable[..., Any], hooks: dict[str, Any]):
        self._rref, self._forward, self._hooks = rref, forward, hooks
        self._lock = threading.RLock()
        self._shadows: dict[int, _Shadow] = {}
        self._digest: int | None = None
        self._epoch = -1
        self.root: Module | None = None  # None until the first `current`
        self.is_shown = False  # whether the program has had a shadow, which it may then change

    def current(self) -> Module:
        """Return the shadow of the whole module, as the owner now has it."""
        with self._lock:
            if is_alive(self._rref) and self._epoch != batches.epoch:
                batches.watch_calls()
                self.send_changes()
                batches.send_waiting(rank := self._rref.owner().id)
                epoch = batches.epoch
                [reply] = batches.own_calls(look_at, [(rank, (self._rref, self._digest))])
                if reply is not None:
                    old, self._shadows = self._shadows, {}
                    self.root = self._show(reply[1], "", old)
                    self._digest = reply[0]
                self._epoch = epoch
            return Module() if self.root is None else self.root

    def _show(self, layer: Any, path: str, old: dict[int, _Shadow]) -> Any:
        if type(layer) is not _Layer:
            return layer
        if layer.identity in self._shadows:
            return self._shadows[layer.identity].module
        cls, shadow = _class_of(layer), old.get(layer.identity)
        if shadow is None or type(shadow.module) is not cls:
            shadow = _Shadow(cls, path)
        self._shadows[layer.identity], shadow.path, own = shadow, path, vars(shadow.module)
        for name in shadow.shown:
            own.pop(name, None)
        own.update(layer.attributes if path else layer.attributes | self._hooks)
        own["forward"], shadow.shown = functools.partial(self._forward, path), {*layer.attributes}
        for table, members in zip(TENSOR_TABLES, layer.tensors, strict=True):
            own[table] = {
                k: stand_in_for(it) if type(it) is Member else it for k, it in members.items()
            }
        children = layer.children.items()
        own[CHILDREN] = {k: self._show(it, f"{path}.{k}".lstrip("."), old) for k, it in children}
        shadow.remember()
        return shadow.module

    def send_changes(self) -> None:
        if not self.is_shown:
            return
        with self._lock:
            changes = [change for each in self._shadows.values() for change in each.changes()]
            if changes:
                call = self._rref.owner().id, (self._rref, changes)
                batches.own_calls(set_attributes, [call])
                for shadow in self._shadows.values():
                    shadow.remember()
