"""Shows the layers inside a RemoteModule here, with stand-ins for their parameters and buffers.

Training code picks parameters by their layer, as in `isinstance(layer, nn.LayerNorm)`. So each
layer has a *shadow*: an object of the layer's own class, made without its constructor, that has the
layer's simple attributes, its children's shadows, and stand-ins.

A `Mirror` asks the owner for changes whenever the program begins to read its layers, and after a
forward that has set an attribute.
Nothing tells it when the program gives a shadow another attribute, child or hook. So before each
use of the module, it compares each shadow with what that held, and sends the change or raises.
"""

from __future__ import annotations

import copy
import functools
import importlib
import itertools
import operator
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from mpirpc import RRef
from mpirpc._stand_ins import batches
from mpirpc._stand_ins.tensor import Member, describe, stand_in_for
from mpirpc._state import remote
from mpirpc.errors import MpirpcError
from mpirpc.nn._attributes import STANDARD, OnOwner, attributes_of, views_of
from mpirpc.nn._new_layers import Parcel, install
from mpirpc.nn._torch_private import CHILDREN, FORWARD_HOOKS, HOOKS, TENSOR_TABLES
from mpirpc.rpc.internal import is_alive, is_copy

_TABLES = (*TENSOR_TABLES, CHILDREN)
_REFUSED_HOOKS = [name for name in HOOKS if name != FORWARD_HOOKS]
_LOOP_SECONDS = 0.001  # reads that follow each other this closely are one loop, and ask once


class _Layer(NamedTuple):
    identity: int
    rref: RRef[Module]
    classes: list[Any]  # its class and their bases, each by name or, if it came by value, itself
    attributes: dict[str, Any]
    tensors: list[dict[str, Member | None]]  # its parameters, and its buffers
    children: dict[str, Any]  # each is a `_Layer`, a remote module, or None


def _outline(module: Any, facts: list[Hashable]) -> list[Hashable]:
    """Add to `facts` all that a description would show."""
    facts.append(id(module))
    if isinstance(module, Module) and not remote.has_parts(module):
        facts.append(repr(attributes_of(module)))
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
            rref=RRef(module),
            classes=[it if is_copy(it) else (it.__module__, it.__qualname__) for it in classes],
            attributes=attributes_of(module),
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


def set_attributes(changes: list[tuple[RRef[Module], str, Any]]) -> None:
    for rref, name, value in changes:
        setattr(rref.local_value(), name, value)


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


class _Forward(NamedTuple):
    """A shadow's `forward`. It holds the mirror weakly, so that no cycle keeps the module alive."""

    call: Callable[..., Any]
    mirror: weakref.ref[Mirror]
    rref: RRef[Module]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (mirror := self.mirror()) is None:
            raise MpirpcError(
                "this layer belongs to a RemoteModule that no longer exists, so changes to the "
                "layer could not reach its owner. Keep the RemoteModule while you use its layers."
            )
        return self.call(mirror, self.rref, args, kwargs)


def _rref_behind(layer: Module) -> RRef[Module] | None:
    forward = vars(layer).get("forward")
    return forward.rref if type(forward) is _Forward else None


class _Shadow:
    """One layer's shadow, and what that held when it last agreed with the owner."""

    rref: RRef[Module]
    path: str

    def __init__(self, module: Module) -> None:
        self.module = module
        vars(module).update(vars(Module()))
        self.shown: set[str] = set()  # the names of the simple attributes

    def remember(self) -> None:
        own = vars(self.module)
        self._attributes = {name: own[name] for name in own.keys() - STANDARD}
        kinds = (list, set, dict)
        self._copies = {k: copy.copy(own[k]) for k in self.shown if type(own[k]) in kinds}
        self._fixed, self.children = self._fixed_parts(), dict(own[CHILDREN])
        names = (*_TABLES, *(HOOKS if self.path else ()), *self._copies)
        self._views = [view for it in (own, *map(own.get, names)) for view in views_of(it)]
        self._held = [*itertools.chain(*self._views)]

    def has_changed(self) -> bool:
        now = [*itertools.chain(*self._views)]
        return len(now) != len(self._held) or not all(map(operator.is_, now, self._held))

    def _fixed_parts(self) -> list[object]:
        """Return what must not change here. The root has the RemoteModule's own hooks."""
        own = vars(self.module)
        hooks = _REFUSED_HOOKS if self.path else []
        return [
            own["forward"],
            *(it for name in (*TENSOR_TABLES, *hooks) for it in own[name].values()),
        ]

    def new_attributes(self) -> list[tuple[RRef[Module], str, Any]]:
        """Return the attributes that the program has set. Raise for changes that cannot go."""
        own, old = vars(self.module), self._attributes
        is_whole = old.keys() <= own.keys()
        if not is_whole or [*map(id, self._fixed_parts())] != [*map(id, self._fixed)]:
            raise MpirpcError(
                f"the layer {self.path or type(self.module).__name__!r} of a RemoteModule has been "
                "given another weight, forward, pre-hook or backward hook here, or has lost an "
                "attribute. That cannot reach the owner. Make the change before the module is "
                "sent, or on its owner, through get_module_rref()."
            )
        changed = {name for name, was in self._copies.items() if old[name] != was}
        changed.update(k for k in own.keys() - STANDARD if own[k] is not old.get(k, _Shadow))
        return [(self.rref, name, own[name]) for name in changed]


class Mirror:
    """The shadows of one remote module. `call(mirror, rref, args, kwargs)` calls a layer."""

    def __init__(
        self, rref: RRef[Module], device: str, call: Callable[..., Any], hooks: dict[str, Any]
    ) -> None:
        self._rref, self._device, self._call, self._hooks = rref, device, call, hooks
        self._lock = threading.RLock()
        self._shadows: dict[int, _Shadow] = {}  # by the `id` of the layer on the owner
        self._digest: int | None = None
        self._epoch, self._read_at = -1, 0.0
        self._nested: list[Any] = []  # the RemoteModules inside this one
        self._known: dict[RRef[Module], Any] = {}  # the same by RRef, so that each stays one object
        self.root: Module | None = None  # None until the first `current`
        self.is_shown = False  # whether the program has had a shadow, which it may then change
        self.hooked: list[tuple[RRef[Module], Module]] = []  # the layers with forward hooks

    def current(self) -> Module:
        """Return the shadow of the whole module, as the owner now has it."""
        with self._lock:
            if is_alive(self._rref):
                self.send_changes()
                is_idle = time.monotonic() > self._read_at + _LOOP_SECONDS
                if self._epoch != batches.epoch or (is_idle and not batches.is_batched()):
                    self._look()
                self._read_at = time.monotonic()
            return Module() if self.root is None else self.root

    def take_over(self, layers: Iterable[Module], identities: Iterable[int]) -> None:
        """Make these objects the shadows of their copies on the owner. They keep all attributes."""
        with self._lock:
            self._shadows.update(zip(identities, map(_Shadow, layers), strict=True))
            self._digest, self.is_shown = None, True
            self._look()

    def _look(self) -> None:
        batches.watch_calls()
        batches.send_waiting(rank := self._rref.owner().id)
        epoch = batches.epoch
        [reply] = batches.own_calls(look_at, [(rank, (self._rref, self._digest))])
        if reply is not None:
            old, self._shadows = self._shadows, {}
            self._known, self._nested = {it.module_rref: it for it in self._nested}, []
            self.root = self._show(reply[1], "", old)
            self._digest = reply[0]
            self._find_hooks()
        self._epoch = epoch

    def _show(self, layer: Any, path: str, old: dict[int, _Shadow]) -> Any:
        if type(layer) is not _Layer:
            if isinstance(getattr(layer, "__dict__", {}).get("_mirror"), Mirror):
                layer = self._known.setdefault(layer.module_rref, layer)
                self._nested.append(layer)
            return layer
        if layer.identity in self._shadows:
            return self._shadows[layer.identity].module
        cls, shadow = _class_of(layer), old.get(layer.identity)
        if shadow is None or type(shadow.module).__qualname__ != cls.__qualname__:
            shadow = _Shadow(object.__new__(cls))
        self._shadows[layer.identity], own = shadow, vars(shadow.module)
        shadow.rref, shadow.path = layer.rref if path else self._rref, path
        for name in shadow.shown:
            own.pop(name, None)
        # A layer that has been taken over has its own values where others get an `OnOwner`.
        items = layer.attributes.items()
        attributes = {k: it for k, it in items if not (type(it) is OnOwner and k in own)}
        own.update(attributes)
        own.update({name: OrderedDict() for name in _REFUSED_HOOKS} if path else self._hooks)
        own["forward"] = _Forward(self._call, weakref.ref(self), shadow.rref)
        shadow.shown = {*attributes}
        for table, members in zip(TENSOR_TABLES, layer.tensors, strict=True):
            own[table] = {
                k: stand_in_for(it) if type(it) is Member else it for k, it in members.items()
            }
        children = layer.children.items()
        own[CHILDREN] = {k: self._show(it, f"{path}.{k}".lstrip("."), old) for k, it in children}
        shadow.remember()
        return shadow.module

    def _find_hooks(self) -> None:
        inner = (it for it in self._shadows.values() if it.path)
        self.hooked = [(it.rref, it.module) for it in inner if vars(it.module)[FORWARD_HOOKS]]

    def send_changes(self) -> None:
        """If the changes cannot be sent, undo them and raise."""
        if not self.is_shown:
            return
        with self._lock:
            if changed := [*filter(_Shadow.has_changed, self._shadows.values())]:
                try:
                    self._send(changed)
                except Exception:
                    self.take_over((), ())
                    raise
            for module in self._nested:
                module._mirror.send_changes()
                if module._mirror.hooked or any(vars(module)[name] for name in HOOKS):
                    raise MpirpcError(
                        "a RemoteModule that lies inside another cannot run hooks that were "
                        "registered here. Remove the hook, or register it on the outer one's owner."
                    )

    def _send(self, changed: list[_Shadow]) -> None:
        rank = self._rref.owner().id
        attributes = [change for each in changed for change in each.new_attributes()]
        parcel = Parcel(rank, _rref_behind)
        children = [
            (each.rref, parcel.pack(now))
            for each in changed
            if [*(now := vars(each.module)[CHILDREN]).items()] != [*each.children.items()]
        ]
        batches.own_calls(set_attributes, [(rank, (attributes,))] if attributes else [])
        if children:
            call = rank, (children, *parcel.contents(), self._device)
            [(identities, members)] = batches.own_calls(install, [call])
            parcel.delivered(members)
            self.take_over(parcel.layers, identities)
        else:
            self._digest = None  # a forward may bring the owner back to the state that it names
            for shadow in changed:
                shadow.remember()
            self._find_hooks()
