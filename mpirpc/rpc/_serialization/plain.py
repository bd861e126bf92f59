"""Writes the commonest values and calls with `marshal`, so that no pickler runs.

A pickler's fixed cost is a tenth of the time of an empty call, and a third of the time of a call
with one tensor.

A *plain value* is None, a number, a short string, an RRef, a dense tensor without gaps, or a short
tuple or list of those. A *plain call* has only plain values as arguments, and no keywords. Its
function is a module-level one, or is given as a string, as an actor's method is.

    what                             is written as
    None, a number, a string         itself
    a tensor                         (its layout, its bytes or the number of its loan)
    a tensor that requires grad      (_LINKED, the tensor)
    an RRef                          (_RREF, its number in the envelope)
    a tuple, a list                  (_TUPLE, items), (_LIST, items)
    a call                           [module, name, *arguments]

A *layout* is a tensor's dtype, shape and strides, as bytes. Both ends remember the latest layouts,
since a program sends the same few again and again.

A value with tensors that require grad is then wrapped as (_WITH_LINKS, its bytes, their links).
The links are made last, since making one changes the autograd graph, and releases the GIL. By then
the value is known to be plain, and its small tensors have been copied.
"""

from __future__ import annotations

import functools
import io
import marshal
import math
import pickle
import sys
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from mpirpc._memory.kinds import has_only_memory
from mpirpc._memory.views import DTYPES, MEMORY, NAMES, Loan, span_of
from mpirpc._protocol.wire import Message
from mpirpc.rpc._grad.constants import Contextless
from mpirpc.rpc._grad.contexts import Linking
from mpirpc.rpc._serialization.encoder import AS_ARRIVALS
from mpirpc.rpc._serialization.interactive_code import is_interactive
from mpirpc.rpc._serialization.parts import Encoded, Parts
from mpirpc.rpc._serialization.reducers import LINKERS, link_of
from mpirpc.rpc._serialization.returned import Returned
from mpirpc.rpc._torch_private import empty_on_cpu

_NUMBERS = frozenset((type(None), bool, int, float))
_BUILTIN = types.BuiltinFunctionType
_NAMED = frozenset((types.FunctionType, _BUILTIN, type))
_VERSION = 2  # of marshal's format; it interns nothing, and never begins as a pickle does
_LINKED, _RREF, _TUPLE, _LIST, _WITH_LINKS = range(5)

# A pickler is faster for more than this, and writes a string that occurs many times only once.
_MOST_TENSORS, _MOST_ITEMS, _LONGEST_STRING = 4, 32, 1024
_REMEMBERED_LAYOUTS = 256

_dumps, _loads, _modules = marshal.dumps, marshal.loads, sys.modules
_imported: dict[str, types.ModuleType] = {}  # the modules whose import is known to have finished

# A tensor is copied into the message if its size is within the first limit, or if the sizes of all
# tensors so far are within the second.
Limits = tuple[int, int]


class Plain:
    """Encodes what is plain, and leaves the rest to `otherwise`.

    No value of a type in `ruled` is plain, since the user has a rule for pickling it.
    """

    def __init__(
        self,
        limits: Limits,
        rref_type: type | None,
        ruled: Collection[type],
        otherwise: Callable[..., Encoded],
    ) -> None:
        self.limits, self._otherwise = limits, otherwise
        self._named = _NAMED.difference(ruled)
        self.tensor_type = None if torch.Tensor in ruled else torch.Tensor
        self.rref_type: Any = None if rref_type in ruled else rref_type

    def encode(
        self, value: Any, linking: Linking, devices: object, returned: Returned | None = None
    ) -> Encoded:
        if (kind := type(value)) in _NUMBERS:
            return _dumps(value, _VERSION), None
        written = None
        if kind is tuple and len(value) == 3 and value[2] is None and type(value[1]) is tuple:
            # This is a call. If it is a result of the same shape, it still decodes to that tuple.
            function, args, _ = value
            if (kind := type(function)) is str:
                written = [None, function]
            elif (
                kind in self._named
                and type(module := function.__module__) is str
                # A closure goes by value, even if a global has its name.
                and ((name := function.__name__) == function.__qualname__ or kind is _BUILTIN)
                and getattr(_modules.get(module), name, None) is function
                and not (module == "__main__" and is_interactive(function))
            ):
                written = [module, name]
            if written is not None:
                if not args or _NUMBERS.issuperset(map(type, args)):
                    return _dumps([*written, *args], _VERSION), None
                writer = _Writer(self, linking, devices, returned)
                written = writer.write_each(args, written)
        else:
            writer = _Writer(self, linking, devices, returned)
            if kind is writer.tensor_type:
                written = writer.write_tensor(value)
            elif (written := writer.write_each((value,), [])) is not None:
                (written,) = written
        if written is None:
            return self._otherwise(value, linking, devices, returned)
        data = _dumps(written, _VERSION)
        return writer.finish(data) if writer.has_more else (data, None)


class _Writer:
    """Walks one value. Each `write_` method returns None for what is not plain."""

    _room = _MOST_ITEMS  # how many more tuples, lists and items of those the value may have
    _seen: tuple[int, ...] = ()  # the ids of the lists and RRefs so far
    # The range and the storage of each tensor so far.
    _held: tuple[tuple[int, int, torch.UntypedStorage], ...] = ()
    _loans: tuple[Loan, ...] = ()
    _rrefs: tuple[Any, ...] = ()
    _links: tuple[torch.Tensor, ...] = ()  # the tensors that require grad
    has_more = False  # there are loans, RRefs or links, so `finish` is needed

    def __init__(
        self, plain: Plain, linking: Linking, devices: object, returned: Returned | None
    ) -> None:
        self._plain, self._linking, self._returned = plain, linking, returned
        self.tensor_type = None if devices else plain.tensor_type

    def write_each(self, values: Any, written: list[Any]) -> Any:
        """Add what is written for each value to `written`, and return that."""
        for value in values:
            if (kind := type(value)) not in _NUMBERS:
                if kind is self.tensor_type:
                    value = self.write_tensor(value)
                elif kind is str or kind is bytes:
                    value = value if len(value) <= _LONGEST_STRING else None
                elif kind is tuple:
                    value = self._write_items(_TUPLE, value)
                elif (kind is list or kind is self._plain.rref_type) and self._is_new(value):
                    value = self._write_items(_LIST, value) if kind is list else self._carry(value)
                else:
                    return None
                if value is None:
                    return None
            written.append(value)
        return written

    def _is_new(self, value: object) -> bool:
        """A list or an RRef that occurs twice must arrive as one object, which takes a pickle."""
        seen, self._seen = self._seen, (*self._seen, id(value))
        return id(value) not in seen

    def _write_items(self, tag: int, values: Any) -> Any:
        self._room -= 1 + len(values)
        items = None if self._room < 0 else self.write_each(values, [])
        return None if items is None else (tag, items)

    def _carry(self, value: Any) -> Any:
        """Write an RRef. The pickler deals with one that has died, or that is to be a constant."""
        if (
            value._host.lifetime.is_over
            or value._is_constant
            or self._linking is Contextless.CONSTANT
        ):
            return None
        self._rrefs, self.has_more = (*self._rrefs, value), True
        return _RREF, len(self._rrefs) - 1

    def write_tensor(self, tensor: torch.Tensor) -> Any:
        if self._returned is not None:
            self._returned.meet((tensor,))
        # Make no new tensor here, not even `tensor.data`. Freeing it would release the GIL, and
        # another thread could then write this one before it has been copied.
        if len(held := self._held) == _MOST_TENSORS or not has_only_memory(tensor):
            return None
        # Another thread may give the tensor a new storage. So hold it from before the address is
        # read, and check it again after. An address is one more than its index in `MEMORY`.
        storage = tensor.untyped_storage()
        start = tensor.data_ptr() - 1
        layout, size = _layout_of(tensor.dtype, tensor.shape, tensor.stride())
        # A storage is too small if it has been freed, as FSDP's are between uses.
        if not 0 < size <= storage.nbytes() or start < 0 or tensor.untyped_storage() is not storage:
            return None
        total, end = size, start + size
        for other_start, other_end, _ in held:
            if start < other_end and other_start < end:  # only `dense.py` keeps the two tied
                return None
            total += other_end - other_start
        self._held = (*held, (start, end, storage))
        data: Any = MEMORY[start:end]
        if size > (limits := self._plain.limits)[0] and total > limits[1]:
            self._loans, self.has_more = (*self._loans, Loan(data, (storage,))), True
            data = len(self._loans) - 1
        else:
            data = data.tobytes()
            if storage.nbytes() < size:  # another thread has just freed it
                return None
        record = layout, data
        if not tensor.requires_grad:
            return record
        self._links, self.has_more = (*self._links, tensor), True
        return _LINKED, record

    def finish(self, data: bytes) -> Encoded:
        """Return the encoded value whose body is `data`, with its links and its parts."""
        parts = Parts(self._rrefs, (), self._loans)
        if not self._links:
            return data, parts
        links: list[Any] = []
        if self._linking in AS_ARRIVALS:
            parts.linked = [*self._links]
            links += [tensor.is_leaf for tensor in self._links]
            if self._returned is not None:
                self._returned.linked = parts.linked
        else:
            for tensor in self._links:
                linker, arguments = link_of(tensor, self._linking)
                links.append((LINKERS.index(linker), arguments))
        has_parts = self._loans or self._rrefs or parts.linked
        return _dumps((_WITH_LINKS, data, links), _VERSION), parts if has_parts else None


@functools.lru_cache(_REMEMBERED_LAYOUTS)
def _layout_of(
    dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...]
) -> tuple[bytes, int]:
    """Return a layout and the bytes that it spans, or 0 for those if it is empty or has gaps."""
    span = span_of(shape, strides)
    size = span * dtype.itemsize if 0 not in shape and span <= math.prod(shape) else 0
    return _dumps(((*shape,), strides, NAMES[dtype]), _VERSION), size


@functools.lru_cache(_REMEMBERED_LAYOUTS)
def _read_layout(layout: bytes) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype]:
    shape, strides, name = _loads(layout)
    return shape, strides, DTYPES[name]


def decode(message: Message) -> Any:
    """Return the value in a message whose body `Plain.encode` has written."""
    if (kind := type(value := _loads(message.body))) is tuple:
        return _read(value, message, None)
    return _read_call(value, message, None) if kind is list else value


def _read_call(written: list[Any], message: Message, links: Iterator[Any] | None) -> Any:
    module, name, *args = written
    if module is None:
        function = name
    elif (found := _imported.get(module)) is not _modules.get(module) or (
        function := getattr(found, name, None)
    ) is None:
        function = _import(module, name)
    return function, (*_read_each(args, message, links),) if args else (), None


def _read(value: tuple[Any, ...], message: Message, links: Iterator[Any] | None) -> Any:
    if type(tag := value[0]) is bytes:
        shape, strides, dtype = _read_layout(tag)
        if type(data := value[1]) is int:
            tensor: Any = empty_on_cpu((0,), (1,), dtype)
            return tensor.set_(message.buffers[data], 0, shape, strides)
        tensor = empty_on_cpu(shape, strides, dtype)
        start = tensor.data_ptr() - 1
        MEMORY[start : start + len(data)] = data
        return tensor
    if tag == _RREF:
        return message.rrefs[value[1]]
    if tag == _WITH_LINKS:
        message.arrivals, inner = [], _loads(value[1])
        return (_read_call if type(inner) is list else _read)(inner, message, iter(value[2]))
    if tag == _LINKED:
        assert links is not None
        tensor, link = _read(value[1], message, None), next(links)
        if type(link) is tuple:
            return LINKERS[link[0]](tensor, *link[1])
        message.arrivals = [*message.arrivals, (tensor, link)]
        return tensor
    items = _read_each(value[1], message, links)
    return items if tag == _LIST else (*items,)


def _read_each(items: list[Any], message: Message, links: Iterator[Any] | None) -> list[Any]:
    for at, item in enumerate(items):
        if type(item) is tuple:
            items[at] = _read(item, message, links)
    return items


def _import(module: str, name: str) -> Any:
    """Look a function up as pickle does, which waits while another thread imports its module.

    `sys.modules` alone would give the module half made.
    """
    function = pickle.Unpickler(io.BytesIO(), fix_imports=False).find_class(module, name)
    _imported[module] = _modules[module]
    return function
