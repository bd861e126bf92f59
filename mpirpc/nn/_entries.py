"""Makes a write to an entry of a state dict reach the remote tensor, as it would a local one.

The entries of a local module's state dict share its memory, and programs rely on that. A common
moving average is `for key, value in average.state_dict().items(): value.lerp_(new[key], rate)`. A
remote module's entries are copies, so that loop would change nothing. An `Entry` is such a copy
that notices writes to itself and to its views, and sends its new value to the owner.

Once the remote tensor has changed in another way, as by a step, the entry is only a snapshot.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

from mpirpc._state.in_use import count_of_writes
from mpirpc.errors import MpirpcError
from mpirpc.rpc.internal import content_of, is_alive, is_encoding, without_subclasses

_StandIns = Callable[[], dict[str, Any]]  # gives a module's stand-ins, by their names


class _Link:
    """Ties the value of one entry to the tensor on the owner."""

    def __init__(self, key: str, value: torch.Tensor, rref: Any, stand_ins: _StandIns) -> None:
        self._key, self._value, self._rref, self._stand_ins = key, value, rref, stand_ins
        self._content = content_of(value)  # None once the two have parted
        self.address = value.untyped_storage().data_ptr()

    def send(self) -> None:
        if self._content is None or not is_alive(self._rref):
            return
        if (target := self._stand_ins().get(self._key)) is None:
            raise MpirpcError(
                f"a write to the entry {self._key!r} of a RemoteModule's state dict cannot reach "
                "the owner, since no parameter or buffer has that name. Write to a clone, and use "
                "load_state_dict."
            )
        with torch.no_grad():
            is_current = content_of(copy.deepcopy(target)) == self._content
            self._content = None
            if is_current:
                target.copy_(self._value)
                self._content = content_of(self._value)


class Entry(torch.Tensor):
    _link: _Link

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = _items([*args, *(kwargs or {}).values()])
        entries = [each for each in given if type(each) is Entry and "_link" in vars(each)]
        with without_subclasses():
            before = [*map(count_of_writes, entries)]
            result = func(*args, **kwargs or {})
            pairs = zip(entries, before, strict=True)
            written = {it._link: None for it, old in pairs if count_of_writes(it) != old}
            links = {each._link.address: each._link for each in entries}
            if type(result) in (tuple, list) and result and isinstance(result[0], torch.Tensor):
                result = type(result)(_linked_if_view(each, links) for each in result)
            else:
                result = _linked_if_view(result, links)
        for link in written:
            link.send()
        return result

    def _plain(self) -> torch.Tensor:
        with without_subclasses():
            return self.detach().requires_grad_(self.requires_grad)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._plain())

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return copy.deepcopy(self._plain(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return (_same, (self._plain(),)) if is_encoding() else self._plain().__reduce_ex__(protocol)


def _same(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def _items(values: list[Any]) -> list[Any]:
    return [it for each in values for it in (each if type(each) in (list, tuple) else [each])]


def _is_dense(value: Any) -> bool:
    is_strided = type(value) is torch.Tensor and value.layout is torch.strided
    return is_strided and not (value.is_meta or value.is_nested) and value.numel() > 0


def _linked_if_view(value: Any, links: dict[int, _Link]) -> Any:
    if not (_is_dense(value) and (link := links.get(value.untyped_storage().data_ptr()))):
        return value
    entry = value.as_subclass(Entry)
    entry._link = link
    return entry


def linked(state: dict[str, Any], module: Any) -> dict[str, Any]:
    """Return a RemoteModule's state, with an `Entry` for each dense tensor."""

    @functools.cache
    def stand_ins() -> dict[str, Any]:
        kinds = module.named_parameters, module.named_buffers
        return {name: it for named in kinds for name, it in named(remove_duplicate=False)}

    entries: dict[int, Any] = {}  # by the value's id, so that tied weights stay tied
    with torch.inference_mode(False):  # torch counts no writes to an inference tensor
        for key, value in state.items():
            if _is_dense(value) and id(value) not in entries:
                own = value.clone() if value.is_inference() else value
                link = _Link(key, own, module.module_rref, stand_ins)
                entries[id(value)] = _linked_if_view(own, {link.address: link})
    return {key: entries.get(id(value), value) for key, value in state.items()}
