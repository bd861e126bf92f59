"""Turns values into the parts of a message, and back.

The pickle refers to dense tensors and RRefs by number: they are listed in the envelope, and rebuilt
before it is read. Encoders are reused, since making a pickler costs more than a small message.
"""

from __future__ import annotations

import pickle
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cloudpickle
import torch

from mpirpc._memory.pool import StoragePool, array_on
from mpirpc._protocol.wire import Message
from mpirpc.rpc._serialization import dense, reducers
from mpirpc.rpc._serialization.reducers import is_dense
from mpirpc.rpc._threads.local import local

Reducer = Callable[[Any], Any]

_REUSED_BYTES = 4096  # a pickler's memo never shrinks, and clearing it takes time by its size
_REMEMBERED_TYPES = 256
_ATOMS = frozenset((type(None), bool, int, float))  # the pickler asks no reducer about these


class Parts:
    """A value that has more than a pickle. `buffers` lie in the memory that `keep` holds."""

    __slots__ = ("blocks", "buffers", "inline", "keep", "rrefs", "size", "tensors")

    rrefs: list[Any]
    tensors: list[dense.Record]
    blocks: list[int]
    inline: list[memoryview]
    buffers: list[memoryview]
    keep: Any
    size: int


class Codec:
    def __init__(
        self, table: Mapping[type, Reducer], inline_bytes: int, max_buffers: int, pool: StoragePool
    ) -> None:
        self.inline_bytes = inline_bytes
        self._max_buffers = max_buffers
        self._pool = pool
        self.use(table)

    def use(self, table: Mapping[type, Reducer], wrap: Callable[[Any], Any] | None = None) -> None:
        """Pickle with these reducers from now on, and pickle `wrap(value)` in place of a value."""
        self._table, self._wrap = dict(table), wrap
        self._is_plain = wrap is None and torch.Tensor not in table
        self._spare: list[_Encoder] = []

    def encode(self, value: Any, context: Any, devices: Any) -> tuple[bytes, Parts | None]:
        if type(value) in _ATOMS and self._wrap is None:
            return pickle.dumps(value, 5), None
        if type(value) is torch.Tensor and self._is_plain and not devices and is_dense(value):
            return b"", self._lay_out([value], [], [])  # no pickle: a fifth of a small echo's time
        spare = self._spare
        try:
            encoder = spare.pop()
        except IndexError:
            encoder = _Encoder(self._table, self.inline_bytes)
        if self._wrap is not None:
            value = self._wrap(value)
        try:
            data = encoder.encode(value, context, devices)
        except (pickle.PicklingError, AttributeError):  # a lambda, a closure or a local class
            encoder = _Encoder(self._table, self.inline_bytes, _CodePickler)
            data = encoder.encode(value, context, devices)
            spare = []
        parts = None
        if encoder.tensors or encoder.rrefs or encoder.arrays:
            parts = self._lay_out(encoder.tensors, encoder.rrefs, encoder.arrays)
            encoder.tensors, encoder.rrefs, encoder.arrays = [], [], []
        if len(data) < _REUSED_BYTES:
            spare.append(encoder)
        return data, parts

    def _lay_out(self, tensors: list[Any], rrefs: list[Any], blocks: list[memoryview]) -> Parts:
        """`blocks` starts with the pickle's own buffers, which is where `decode` looks for them."""
        parts = Parts()
        parts.rrefs, parts.keep = rrefs, tensors
        parts.tensors = dense.describe(tensors, blocks) if tensors else []
        parts.blocks = sizes = list(map(len, blocks))
        parts.size, parts.inline, parts.buffers = sum(sizes), blocks, []
        if parts.size > self.inline_bytes and max(sizes) > self.inline_bytes:
            parts.inline = []
            for at, block in enumerate(blocks):
                if sizes[at] <= self.inline_bytes or len(parts.buffers) == self._max_buffers:
                    parts.inline.append(block)
                else:
                    sizes[at] = -sizes[at]
                    parts.buffers.append(block)
        return parts

    def copy_buffers(self, parts: Parts) -> None:
        """Keep later changes to the value from reaching a message that has not left yet."""
        for at, buffer in enumerate(parts.buffers):
            copy = self._pool.take_array(len(buffer))
            copy[:] = buffer  # NumPy lets other threads run meanwhile
            parts.buffers[at] = copy.data


def decode(message: Message, rrefs: Sequence[Any]) -> Any:
    """The value in a message, given handles for the RRefs that its envelope lists."""
    envelope, body = message.envelope, message.body
    if not (rrefs or envelope.blocks):
        return pickle.loads(body)
    blocks: list[Any] = []
    end, storages = len(body), list(message.buffers)
    for size in reversed(envelope.blocks):
        if size < 0:
            blocks.append(storages.pop())
        else:
            blocks.append(body[end - size : end])
            end -= size
    blocks.reverse()
    tensors = dense.rebuild(envelope.tensors, blocks) if blocks else []
    if not end:
        return tensors[0]
    outer = local.attachments
    local.attachments = (tensors, rrefs)
    try:
        return pickle.loads(body, buffers=map(_as_array, blocks))
    finally:
        local.attachments = outer


def _as_array(block: Any) -> Any:
    return bytearray(block) if type(block) is memoryview else array_on(block)


def _tensor(number: int) -> torch.Tensor:
    return local.attachments[0][number]


def _rref(number: int) -> Any:
    return local.attachments[1][number]


class _PlainPickler(pickle.Pickler):
    """Like its base, but takes attributes."""


class _CodePickler(cloudpickle.Pickler):
    """Sends code by value, but only what has no name to be found by on the other rank."""

    reduce_first: Reducer

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.FunctionType | type):
            return NotImplemented if _has_name(value) else super().reducer_override(value)
        return self.reduce_first(value)


def _has_name(value: Any) -> bool:
    found: Any = sys.modules.get(value.__module__)
    for part in value.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is value


class _Encoder:
    """One pickler, and what it has set aside from the value in hand."""

    def __init__(
        self, table: Mapping[type, Reducer], inline_bytes: int, kind: Any = _PlainPickler
    ) -> None:
        self.tensors: list[torch.Tensor] = []
        self.rrefs: list[Any] = []
        self.arrays: list[memoryview] = []
        self._context: Any = None
        self._devices: Any = None
        self._moved: dict[Any, torch.Tensor] = {}
        self._on_host: set[int] = set()
        self._table = table
        self._plain_tensor = None if torch.Tensor in table else torch.Tensor
        self._inline_bytes = inline_bytes
        self._reducers: dict[type, Reducer | None] = {}
        self._chunks: list[bytes] = []
        file = types.SimpleNamespace(write=self._chunks.append)
        self._pickler = kind(file, 5, buffer_callback=self._is_in_band)
        hook = "reducer_override" if kind is _PlainPickler else "reduce_first"
        setattr(self._pickler, hook, self._reduce)

    def encode(self, value: Any, context: Any, devices: Any) -> bytes:
        self._context, self._devices = context, devices
        outer = local.encoder
        local.encoder = self
        try:
            self._pickler.dump(value)
            return b"".join(self._chunks)
        except BaseException:
            # An encoder is part of a cycle, and would keep these until the next collection.
            self.tensors, self.rrefs, self.arrays = [], [], []
            raise
        finally:
            local.encoder = outer
            self._context = None
            self._pickler.clear_memo()
            self._chunks.clear()
            if self._moved:
                self._moved, self._on_host = {}, set()

    def carry(self, rref: Any) -> Any:
        """Reduce an RRef."""
        self.rrefs.append(rref)
        return _rref, (len(self.rrefs) - 1,)

    def _is_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if len(view) <= self._inline_bytes:
            return True
        self.arrays.append(view)
        return False

    def _reduce(self, value: Any) -> Any:
        if type(value) is self._plain_tensor and not self._devices and is_dense(value):
            self.tensors.append(value)
            return _tensor, (len(self.tensors) - 1,)
        try:
            reducer = self._reducers[type(value)]
        except KeyError:
            if len(self._reducers) > _REMEMBERED_TYPES:
                self._reducers.clear()
            reducer = self._reducers[type(value)] = self._reducer_for(type(value))
        return NotImplemented if reducer is None else reducer(value)

    def _reducer_for(self, cls: type) -> Reducer | None:
        ours: Reducer | None = None
        if cls is torch.Tensor:
            ours = self._reduce_tensor
        elif issubclass(cls, torch.Tensor):
            ours = reducers.reduce_subclass
        elif issubclass(cls, torch.jit.ScriptModule):
            ours = reducers.reduce_script_module
        theirs = self._table.get(cls)
        if theirs is None or ours is None:
            return theirs or ours
        return lambda value: ours(value) if (it := theirs(value)) is NotImplemented else it

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        if tensor.requires_grad:
            return reducers.reduce_gradient(tensor, self._context)
        if tensor.__dict__:
            return reducers.reduce_attributes(tensor)
        target = (self._devices or {}).get(str(tensor.device))
        is_staged = id(tensor) in self._on_host or (tensor.is_cpu and not is_dense(tensor))
        if not (is_staged or tensor.is_meta) and (target or not tensor.is_cpu):
            return self._reduce_device(tensor, target or "cpu")
        if is_dense(tensor):
            self.tensors.append(tensor)
            return _tensor, (len(self.tensors) - 1,)
        return reducers.reduce_layout(tensor)

    def _reduce_device(self, tensor: torch.Tensor, target: str) -> Any:
        """Go through host memory. Tensors that are the same view are moved once, and stay tied."""
        view: Any = id(tensor)
        if tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_conj()):
            view = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        first = self._moved.setdefault(view, tensor)
        if first is not tensor:
            return torch.Tensor.detach, (first,)
        on_host = tensor.detach().cpu()
        self._on_host.add(id(on_host))
        return reducers.on_device, (on_host, target)
