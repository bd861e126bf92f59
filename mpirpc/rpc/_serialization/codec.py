"""Turns values into the parts of a message, and back.

Small blocks of memory are copied in behind the pickle, and large ones are lent to MPI where they
lie. Encoders are reused, since making a pickler costs more than a small message.
"""

from __future__ import annotations

import copy
import marshal
import pickle
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from mpirpc._memory.pool import StoragePool, array_on
from mpirpc._memory.views import Loan
from mpirpc._process.interrupts import uninterruptible
from mpirpc._protocol.wire import DeviceMap, Message, TensorRecord
from mpirpc.rpc._grad.contexts import Linking
from mpirpc.rpc._serialization import dense, plain, table
from mpirpc.rpc._serialization.encoder import (
    Carried,
    CodePickler,
    Encoder,
    Placement,
    Reducer,
    load,
)
from mpirpc.rpc._serialization.reducers import is_dense
from mpirpc.rpc._serialization.shipment import Shipment, unpack

_COPIED_BLOCKS = 4  # up to this many times `inline_bytes`, copies cost less than a flow
_PICKLE = pickle.PROTO[0]

_storage_of = torch.Tensor.untyped_storage


class Parts:
    """What a value has beside its body."""

    __slots__ = ("blocks", "is_borrowed", "loans", "placed", "rrefs", "shipment", "size", "tensors")

    rrefs: list[Carried]
    tensors: Sequence[TensorRecord] | bytes
    blocks: list[int]  # these two are as in the envelope
    loans: list[Loan]
    size: int  # of the loans
    is_borrowed: bool  # the loans are the program's own memory, not copies
    placed: Sequence[Placement]  # until they are packed as the shipment
    shipment: Shipment | None


Encoded = tuple[bytes, Parts | None]  # the body comes first: a pickle, then the small blocks


class Codec:
    def __init__(self, rules: Mapping[type, Reducer], inline_bytes: int, pool: StoragePool) -> None:
        self._inline_bytes = inline_bytes
        self.whole_bytes = _COPIED_BLOCKS * inline_bytes
        self._pool = pool
        self.use(rules)

    def use(
        self, rules: Mapping[type, Reducer], wrap: Callable[[object], object] | None = None
    ) -> None:
        """Pickle with these reducers from now on, and pickle `wrap(value)` in place of a value."""
        self._rules, self._wrap = dict(rules), wrap
        self._numbers = () if wrap else plain.NUMBERS
        self._named = () if wrap else plain.NAMED - rules.keys()
        self._plain_tensor = None if wrap or torch.Tensor in rules else torch.Tensor
        self._plain_bytes = self._inline_bytes if self._plain_tensor else 0
        self._spare: list[Encoder] = []

    def encode(self, value: Any, context: Linking, devices: DeviceMap | None) -> Encoded:
        if (kind := type(value)) in self._numbers:
            return marshal.dumps(value, plain.VERSION), None
        if kind is self._plain_tensor and not devices:
            if data := plain.encode_tensor(value, self._inline_bytes):
                return data, None
            if is_dense(value):
                return self._lay_out(b"", [value], [], [])  # it needs no pickle
        elif (
            kind is tuple
            and len(value) == 3
            and type(value[0]) in self._named
            and type(value[1]) is tuple
            and value[2] is None
            and (data := plain.encode_call(value[0], value[1], 0 if devices else self._plain_bytes))
        ):
            return data, None
        spare = self._spare
        try:
            encoder = spare.pop()
        except IndexError:
            encoder = Encoder(self._rules, self._inline_bytes)
        if self._wrap is not None:
            value = self._wrap(value)
        try:
            data = encoder.encode(value, context, devices)
        except (pickle.PicklingError, AttributeError):  # a lambda, a closure or a local class
            encoder = Encoder(self._rules, self._inline_bytes, CodePickler)
            data = encoder.encode(value, context, devices)
            spare = []
        encoded: Encoded = data, None
        if encoder.tensors or encoder.rrefs or encoder.arrays or encoder.placed:
            aside = encoder.tensors, encoder.rrefs, encoder.arrays, encoder.placed
            encoder.tensors, encoder.rrefs, encoder.arrays, encoder.placed = [], [], [], []
            encoded = self._lay_out(data, *aside)
        spare.append(encoder)
        return encoded

    def _lay_out(
        self,
        data: bytes,
        tensors: list[torch.Tensor],
        rrefs: list[Carried],
        blocks: list[memoryview],
        placed: Sequence[Placement] = (),
    ) -> Encoded:
        """`blocks` starts with the pickle's own buffers, which is where `decode` looks for them."""
        parts = Parts()
        parts.rrefs, parts.tensors, parts.placed, parts.shipment = rrefs, (), placed, None
        parts.blocks, parts.loans, parts.size, parts.is_borrowed = [], [], 0, False
        if not (tensors or blocks):
            return data, parts
        # The blocks are bare addresses, and another thread may give a tensor other memory. So its
        # storage is held from before, and must be the same after.
        storages = [*map(_storage_of, tensors)]
        found = None if blocks else table.describe(tensors, self._inline_bytes, self.whole_bytes)
        if found and storages == (storages := [*map(_storage_of, tensors)]):
            return self._lay_out_table(data, parts, *found, storages), parts
        arrays, records = len(blocks), []
        while tensors:
            parts.tensors = records = dense.describe(tensors, blocks)
            if storages == (storages := [*map(_storage_of, tensors)]):
                break
            del blocks[arrays:]
        parts.blocks = sizes = [*map(len, blocks)]
        if sum(sizes) <= self.whole_bytes:
            return b"".join((data, *blocks)), parts
        holders = defaultdict(list)
        for record, storage in zip(records, storages, strict=True):
            holders[record[0]].append(storage)
        inline = []
        for at, block in enumerate(blocks):
            if sizes[at] <= self._inline_bytes:
                inline.append(block)
                continue
            parts.loans.append(Loan(block, holders[at]))
            parts.size += sizes[at]
            parts.is_borrowed, sizes[at] = True, -sizes[at]
        return b"".join((data, *inline)), parts

    def _lay_out_table(
        self,
        data: bytes,
        parts: Parts,
        layout: table.Table,
        blocks: list[Any],
        storages: list[torch.UntypedStorage],
    ) -> bytes:
        parts.tensors = layout.text
        for at in layout.large:
            parts.loans.append(Loan(blocks[at], (storages[at],)))
            parts.blocks.append(-layout.sizes[at])
            parts.size += layout.sizes[at]
            parts.is_borrowed, blocks[at] = True, b""
        return b"".join((data, *blocks))

    def carrying(self, encoded: Encoded, rref: Carried) -> Encoded:
        """The same message with one more RRef, of which its pickle knows nothing."""
        data, parts = encoded
        if parts is None:
            return self._lay_out(data, [], [rref], [])
        parts = copy.copy(parts)
        parts.rrefs = [*parts.rrefs, rref]
        return data, parts

    @uninterruptible
    def copy_loans(self, parts: Parts) -> None:
        """Keep later changes to the value from reaching a message that has not left yet."""
        copies = []
        for loan in parts.loans:
            array = self._pool.take_array(len(loan.view))
            array[:] = loan.view  # NumPy lets other threads run meanwhile
            if not loan.is_intact():
                raise ValueError("a tensor was resized while it was being copied")
            copies.append(Loan(array.data))
        parts.loans, parts.is_borrowed = copies, False


def decode(message: Message) -> object:
    """The value in a message. It may be asked for again."""
    envelope, body = message.envelope, message.body
    if not (envelope.tensors or envelope.blocks or envelope.placed):
        if body[0] == _PICKLE:
            return load(body, [], (), message.rrefs, ())
        if type(value := marshal.loads(body)) is list:
            return plain.rebuild_call(*value)
        return plain.rebuild_tensor(*value) if type(value) is tuple else value
    view, end, storages = memoryview(body), len(body), [*message.buffers]
    blocks: list[dense.Block] = []
    placed: Sequence[torch.Tensor] = ()
    if envelope.placed:
        placed, message.on_gpu, end = unpack(envelope.placed, view, storages)
    if isinstance(envelope.tensors, bytes):
        layout = table.read(envelope.tensors)
        end -= layout.small_bytes
        tensors = layout.rebuild(view[end:], storages)
    else:
        for size in reversed(envelope.blocks):
            if size < 0:
                blocks.append(storages.pop())
            else:
                blocks.append(view[end - size : end])
                end -= size
        blocks.reverse()
        tensors = dense.rebuild(envelope.tensors, blocks)
    if not end:
        return tensors[0]
    return load(body, tensors, placed, message.rrefs, map(_as_array, blocks))


def _as_array(block: dense.Block) -> object:
    return bytearray(block) if isinstance(block, memoryview) else array_on(block)
