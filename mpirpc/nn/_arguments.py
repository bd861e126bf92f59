"""Carries the changes that a remote forward makes to its arguments back to the caller.

A layer may change an argument in place: `ReLU(inplace=True)` its input, or a transformer's block
its KV cache. On the owner it has only a copy. So both ranks list the *parts* of the arguments, in
the same order: tensors, arrays, lists, dicts and the attributes of plain objects. The owner
compares each before and after the forward, and sends back those that differ, by their numbers.
"""

from __future__ import annotations

import enum
import types
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from mpirpc._memory.reach import ATOMS
from mpirpc._state import remote
from mpirpc._state.in_use import count_of_writes
from mpirpc.errors import MpirpcError
from mpirpc.rpc.internal import ReadTolerantFingerprinter, content_of

_FIXED = (
    *(type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.MethodType),
    *(enum.Enum, frozenset, range, slice, np.generic, torch.dtype, torch.device),
)
_PICKLING = ("__reduce_ex__", "__reduce__", "__getstate__")


# A part's value; the position or the name of the argument that it is in; and its *table*. That is
# an object's attributes, a list or a dict itself, and otherwise None.
_Part = tuple[Any, int | str, Any]


class _Same(NamedTuple):
    """Stands for the caller's own part of this number."""

    number: int


class Changed(NamedTuple):
    """A forward's result, together with the new content of the parts that it has changed."""

    result: Any
    parts: int  # how many there are in all
    contents: dict[int, Any]


def _table_of(value: Any) -> Any:
    """Return the list or dict that holds all of a value's state, or None."""
    if isinstance(value, list | dict):
        return value
    kind = type(value)
    is_plain = all(getattr(kind, it, None) is getattr(object, it, None) for it in _PICKLING)
    is_plain &= not getattr(kind, "__slots__", ())
    is_known = is_plain or isinstance(value, torch.nn.Module | types.SimpleNamespace)
    return getattr(value, "__dict__", None) if is_known else None


def parts_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[_Part]:
    parts: list[_Part] = []
    seen = set()
    queue: list[tuple[Any, Any]] = [*enumerate(args), *kwargs.items()]
    for argument, value in queue:
        if isinstance(value, torch.Tensor):
            if type(value) is torch.Tensor or not remote.is_stand_in(value):
                parts.append((value, argument, None))
        elif type(value) in ATOMS:
            continue
        elif isinstance(value, tuple):
            queue += [(argument, item) for item in value]
        elif not (isinstance(value, _FIXED) or id(value) in seen or _is_handle(value)):
            seen.add(id(value))
            parts.append((value, argument, table := _table_of(value)))
            items = table.values() if isinstance(table, dict) else table or ()
            if not ATOMS.issuperset(map(type, items)):
                queue += [(argument, item) for item in items]
    return parts


def _is_handle(value: object) -> bool:
    return type(value).__module__.partition(".")[0] == "mpirpc"


def stamp_of(tensor: torch.Tensor) -> Hashable:
    """Return a value that changes when the tensor is written.

    torch counts no write through `.data`, nor a batch norm's to its statistics, so the values are
    digested too. On a GPU that would wait for the device, so there only vectors are.
    """
    is_digested = tensor.is_cpu or (tensor.dim() == 1 and tensor.is_floating_point())
    writes = count_of_writes(tensor)
    if tensor.requires_grad and type(tensor) is torch.Tensor and not tensor.is_nested:
        tensor = tensor.data  # which `content_of` digests with fewer calls into torch
    return writes, is_digested and content_of(tensor)


def _state_of(part: _Part) -> object:
    value, _, table = part
    if isinstance(value, torch.Tensor):
        return stamp_of(value)
    if table is None:
        return ReadTolerantFingerprinter(is_exact=False).digest(value)
    return _Items((*table, *table.values()) if isinstance(table, dict) else table)


class _Items:
    """What a table holds. Two are equal if they hold the very same objects."""

    def __init__(self, items: Iterable[object]) -> None:
        self._items = [*items]

    def __eq__(self, other: Any) -> bool:
        return [*map(id, self._items)] == [*map(id, other._items)]


def mapped(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Apply a function to the tensors in tuples, lists and dicts, and rebuild those that change."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (dict, OrderedDict):
        items = mapped(function, old := list(value.values()))
        return value if items is old else type(value)(zip(value, items, strict=True))
    if isinstance(value, PackedSequence):  # its batch sizes stay on the CPU
        data, sizes, *indices = value
        return PackedSequence(function(data), sizes, *mapped(function, indices))
    if type(value) in (tuple, list) or (isinstance(value, tuple) and hasattr(value, "_make")):
        items = [mapped(function, item) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return getattr(value, "_make", type(value))(items)
    return value


def substituted(value: Any, replace: Any) -> Any:
    """Apply `replace` to the items of plain containers, at any depth, where it gives a new one."""
    new, is_named = replace(value), isinstance(value, tuple) and hasattr(value, "_make")
    if new is not value or not (is_named or type(value) in (tuple, list, dict)):
        return new
    if type(value) is dict:
        return {key: substituted(item, replace) for key, item in value.items()}
    return getattr(value, "_make", type(value))(substituted(item, replace) for item in value)


class Watch:
    """On the owner: a forward's arguments, as they were before it."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._parts = parts_of(args, kwargs)
        self._before = [*map(_state_of, self._parts)]

    def reply(self, result: Any, layer: str, can_send_back: bool) -> Any:
        """Return the result, or a `Changed` if the forward has changed an argument."""
        if (now := [*map(_state_of, self._parts)]) == self._before:
            return result
        changed = {at: it for at, it in enumerate(self._parts) if now[at] != self._before[at]}
        for value, argument, table in changed.values():
            is_known = table is not None or isinstance(value, torch.Tensor | np.ndarray)
            if not (is_known and can_send_back):
                way = f"a {type(value).__name__}" if can_send_back else "forward_async"
                raise MpirpcError(
                    f"{layer} has changed its argument {argument!r}, and with {way} that "
                    "change cannot reach the caller. Have the module return the new value, or "
                    "change a copy."
                )
        numbers = {id(part[0]): at for at, part in enumerate(self._parts)}

        def refer(value: Any) -> Any:
            return _Same(numbers[id(value)]) if id(value) in numbers else value

        contents = {}
        for at, (value, _, table) in changed.items():
            copy = dict(table) if isinstance(table, dict) else table and list(table)
            contents[at] = value if table is None else substituted(copy or [], refer)
        return Changed(substituted(result, refer), len(self._parts), contents)


def apply(changed: Changed, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """On the caller: make the changes to its own arguments, and return the forward's result."""
    parts = parts_of(args, kwargs)
    if len(parts) != changed.parts:
        raise MpirpcError(
            "a RemoteModule's forward has changed its arguments, and the change cannot reach the "
            "caller, since pickling gave the arguments another structure on the owner. Have the "
            "module return the new values, or change a copy."
        )

    def resolve(value: Any) -> Any:
        return parts[value.number][0] if type(value) is _Same else value

    for at, content in changed.contents.items():
        value, _, table = parts[at]
        if isinstance(value, torch.Tensor):
            is_leaf = value.is_leaf and value.requires_grad  # which only `no_grad` code may write
            with torch.set_grad_enabled(torch.is_grad_enabled() and not is_leaf):
                value.copy_(content)
        elif table is None:
            np.copyto(value, content)
        else:
            table.clear()
            (table.update if isinstance(table, dict) else table.extend)(
                substituted(content, resolve)
            )
    return substituted(changed.result, resolve)
