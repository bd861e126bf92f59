"""Leaves each block's part of a KV cache on the block's owner.

The caller keeps the real cache object, so `generate` and the program treat it as usual. But its
tensors are stand-ins. They answer for their shapes here, beam search reorders them on their owners,
and each keeps its real tensor alive for as long as it lives itself.

A call carries only the cache's layers that the block is expected to use, with references in place
of tensors. If the block asks for another, its owner fetches that one, and later calls carry it too.
A tensor that requires grad comes back by value, since a stand-in would cut it from its graph.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from transformers import Cache

import mpirpc
from mpirpc import RRef
from mpirpc._stand_ins.batches import Handle
from mpirpc._stand_ins.owner import Kept, keep
from mpirpc._stand_ins.tensor import RemoteTensor
from mpirpc._state.in_use import count_of_writes
from mpirpc.nn.internal import substituted

_Attributes = dict[str, Any]
_Packed = tuple[type, _Attributes]  # a cache or one of its layers
_CPU = torch.device("cpu")


class Sent(NamedTuple):
    own: _Packed  # without its layers, and without the caches in it
    inner: dict[str, Sent]  # as an encoder-decoder's cache has two
    count: int | None  # type: ignore[assignment]  # of layers; None if it has no list of them
    layers: dict[int, _Packed]
    source: RRef[list[Any]] | None  # the caller's list, unless all layers are here


class Changes(NamedTuple):
    own: _Attributes | None
    inner: dict[str, Changes]
    layers: dict[int, _Packed | None]  # all that the block has used; None if it only read one


def _reference(value: Any) -> Any:
    return Kept(value.__remote_parameter__(), value.form) if type(value) is RemoteTensor else value


def _stand_in(value: Any) -> Any:
    if type(value) is not Kept:
        return value
    return RemoteTensor._of(Handle(value.rref.owner().id, value.rref), value.form)


def _packed(layer: object) -> _Packed:
    return type(layer), substituted(vars(layer), _reference)


def _packed_at(layers: RRef[list[Any]], index: int) -> _Packed:
    return _packed(layers.local_value()[index])


def pack(cache: Cache, wanted: Collection[int]) -> Sent:
    """On the caller."""
    own = dict(vars(cache))
    inner = {name: pack(own.pop(name), wanted) for name in [*own] if isinstance(own[name], Cache)}
    if (layers := own.pop("layers") if type(own.get("layers")) is list else None) is None:
        return Sent((type(cache), substituted(own, _reference)), inner, None, {}, None)
    sent = {at: _packed(layers[at]) for at in wanted if at < len(layers)}
    source = RRef(layers) if len(sent) < len(layers) else None
    return Sent((type(cache), substituted(own, _reference)), inner, len(layers), sent, source)


def apply(cache: Any, changes: Changes, wanted: set[int]) -> None:
    """On the caller: make the block's changes, and add the layers that it used to `wanted`."""
    vars(cache).update(substituted(changes.own or {}, _stand_in))
    for name, inner in changes.inner.items():
        apply(getattr(cache, name), inner, wanted)
    wanted.update(changes.layers)
    for at, packed in sorted(changes.layers.items()):
        if packed is not None:
            if at == len(cache.layers) or type(cache.layers[at]) is not packed[0]:
                cache.layers[at : at + 1] = [object.__new__(packed[0])]
            cache.layers[at].__dict__ = substituted(packed[1], _stand_in)


def _contents(value: Any, found: list[Any]) -> list[Any]:
    """List what is in plain containers, at any depth, with each tensor's count of writes."""
    if type(value) in (dict, list, tuple):
        found.append(len(value))
        for item in value.values() if type(value) is dict else value:
            _contents(item, found)
    elif isinstance(value, torch.Tensor):
        found += id(value), count_of_writes(value)
    else:
        found.append(value if type(value) in (int, float) else id(value))
    return found


class _Copy:
    """On the owner: a cache or one of its layers, made from what the caller has sent."""

    def __init__(self, packed: _Packed, device: torch.device) -> None:
        def opened(value: Any) -> Any:
            if type(value) is Kept:
                return value.rref.local_value() if value.rref.is_owner() else _stand_in(value)
            if isinstance(value, torch.Tensor):
                return value.to(device)
            return device if type(value) is torch.device else value

        self.value: Any = object.__new__(packed[0])
        attributes: _Attributes = substituted(packed[1], opened)
        self.value.__dict__.update(attributes)
        self._before = _contents(attributes, [])
        self._held = substituted(attributes, lambda it: it)  # so that no id is used again

    def changed(self, without: Collection[str] = ()) -> _Attributes | None:
        now = {name: it for name, it in vars(self.value).items() if name not in without}
        return None if _contents(now, []) == self._before else substituted(now, _kept)


def _kept(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return _CPU if type(value) is torch.device else value  # as every stand-in claims
    if type(value) is RemoteTensor:
        return _reference(value)
    return value.cpu() if value.requires_grad or not value.dim() else keep(value)


class _Layers(Sequence[Any]):
    """On the owner: a cache's list of layers, which fetches those that the call has not brought."""

    def __init__(self, sent: Sent, device: torch.device) -> None:
        self._sent, self._device, self._count = sent, device, sent.count or 0
        self._copies: dict[int, _Copy] = {}
        self._new: dict[int, Any] = {}

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        at = range(self._count)[index]
        if isinstance(at, range):
            return [*map(self.__getitem__, at)]
        if at in self._new:
            return self._new[at]
        if at not in self._copies:
            if (packed := self._sent.layers.get(at)) is None:
                source: Any = self._sent.source
                packed = mpirpc.rpc_sync(source.owner(), _packed_at, (source, at))
            self._copies[at] = _Copy(packed, self._device)
        return self._copies[at].value

    def __setitem__(self, index: int, layer: object) -> None:
        self._new[range(self._count)[index]] = layer

    def append(self, layer: object) -> None:
        self._count += 1
        self[-1] = layer

    def changes(self) -> dict[int, _Packed | None]:
        found: dict[int, _Packed | None] = {}
        for at, copy in self._copies.items():
            found[at] = None if (new := copy.changed()) is None else (type(copy.value), new)
        return found | {
            at: (type(it), substituted(vars(it), _kept)) for at, it in self._new.items()
        }


class Opened:
    """On the owner: the `cache` that a block is given."""

    def __init__(self, sent: Sent, device: torch.device) -> None:
        self._own, self._layers = _Copy(sent.own, device), _Layers(sent, device)
        self._inner = {name: Opened(each, device) for name, each in sent.inner.items()}
        self.cache = self._own.value
        vars(self.cache).update({name: each.cache for name, each in self._inner.items()})
        self._added = [*self._inner]
        if sent.count is not None:
            self.cache.layers = self._layers
            self._added.append("layers")

    def changes(self) -> Changes:
        inner = {name: each.changes() for name, each in self._inner.items()}
        return Changes(self._own.changed(without=self._added), inner, self._layers.changes())
