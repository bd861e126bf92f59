"""Turns values into the parts of a message, and back.

Small blocks of memory are copied in behind the pickle, and large ones are lent to MPI where they
lie. Encoders are reused, since making a pickler costs more than a small message.
"""

from __future__ import annotations

import copy
import pickle
import types
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import torch

from mpirpc._memory.pool import StoragePool, array_on
from mpirpc._memory.views import Loan
from mpirpc._process.interrupts import uninterruptible
from mpirpc._protocol.wire import DeviceMap, Message, TensorRecord
from mpirpc.rpc._grad.contexts import Linking
from mpirpc.rpc._serialization import dense, typed_code
from mpirpc.rpc._serialization.encoder import (
    Carried,
    CodePickler,
    Encoder,
    Placement,
    Reducer,
    pickling,
)
from mpirpc.rpc._serialization.reducers import is_dense
from mpirpc.rpc._serialization.shipment import Shipment, unpack

_REUSED_BYTES = 4096  # a pickler's memo never shrinks, and clearing it takes time by its size
_COPIED_BLOCKS = 4  # up to this many times `inline_bytes`, a message is always copied
_ATOMS = frozenset((type(None), bool, int, float))  # the pickler asks no reducer about these
_PLAIN = _ATOMS | {str}

_storage_of = torch.Tensor.untyped_storage


class Parts:
    """What a value has beside its body."""

    __slots__ = ("blocks", "is_borrowed", "loans", "placed", "rrefs", "shipment", "size", "tensors")

    rrefs: list[Carried]
    tensors: list[TensorRecord]
    blocks: list[int]  # as in the envelope
    loans: Sequence[Loan]
    size: int  # of the loans
    is_borrowed: bool  # the loans are the program's own memory, not copies
    placed: Sequence[Placement]  # until they are packed as the shipment
    shipment: Shipment | None


Encoded = tuple[bytes, Parts | None]  # the body comes first: a pickle, then the small blocks


class Codec:
    def __init__(self, table: Mapping[type, Reducer], inline_bytes: int, pool: StoragePool) -> None:
        self._inline_bytes = inline_bytes
        self._pool = pool
        self.use(table)

    def use(
        self, table: Mapping[type, Reducer], wrap: Callable[[object], object] | None = None
    ) -> None:
        """Pickle with these reducers from now on, and pickle `wrap(value)` in place of a value."""
        self._table, self._wrap = dict(table), wrap
        self._is_plain = wrap is None and torch.Tensor not in table
        self._named_kinds = set() if wrap else {types.FunctionType} - table.keys()
        self._spare: list[Encoder] = []

    def encode(self, value: object, context: Linking, devices: DeviceMap | None) -> Encoded:
        if type(value) in _ATOMS and self._wrap is None:
            return pickle.dumps(value, 5), None
        if type(value) is torch.Tensor and self._is_plain and not devices and is_dense(value):
            return self._lay_out(b"", [value], [], [])  # no pickle: a fifth of a small echo's time
        # A named function with plain arguments needs no reducer: a tenth of an empty call's time.
        if (
            type(value) is tuple
            and len(value) == 3
            and type(function := value[0]) in self._named_kinds
            and value[2] is None
            and type(value[1]) is tuple
            and _PLAIN.issuperset(map(type, value[1]))
            and "<" not in function.__qualname__
            and not (function.__module__ == "__main__" and typed_code.is_typed(function))
        ):
            try:
                return pickle.dumps(value, 5), None
            except (pickle.PicklingError, AttributeError):  # its name leads elsewhere
                pass
        spare = self._spare
        try:
            encoder = spare.pop()
        except IndexError:
            encoder = Encoder(self._table, self._inline_bytes)
        if self._wrap is not None:
            value = self._wrap(value)
        try:
            data = encoder.encode(value, context, devices)
        except (pickle.PicklingError, AttributeError):  # a lambda, a closure or a local class
            encoder = Encoder(self._table, self._inline_bytes, CodePickler)
            data = encoder.encode(value, context, devices)
            spare = []
        encoded: Encoded = data, None
        if encoder.tensors or encoder.rrefs or encoder.arrays or encoder.placed:
            aside = encoder.tensors, encoder.rrefs, encoder.arrays, encoder.placed
            encoder.tensors, encoder.rrefs, encoder.arrays, encoder.placed = [], [], [], []
            encoded = self._lay_out(data, *aside)
        if len(data) < _REUSED_BYTES:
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
        parts, arrays = Parts(), len(blocks)
        parts.rrefs, parts.tensors, parts.placed, parts.shipment = rrefs, [], placed, None
        # The blocks are bare addresses, and another thread may give a tensor other memory. So its
        # storage is held from before, and must be the same after.
        storages = [*map(_storage_of, tensors)]
        while tensors:
            parts.tensors = dense.describe(tensors, blocks)
            if storages == (storages := [*map(_storage_of, tensors)]):
                break
            del blocks[arrays:]
        parts.blocks = sizes = [*map(len, blocks)]
        if max(sizes, default=0) <= self._inline_bytes:
            parts.loans, parts.size, parts.is_borrowed = (), 0, False
            return b"".join((data, *blocks)), parts
        # A short copy is quicker than telling the receiver that lent memory stayed as it was.
        parts.is_borrowed = sum(sizes) > _COPIED_BLOCKS * self._inline_bytes
        holders = defaultdict(list)
        if parts.is_borrowed:
            for record, storage in zip(parts.tensors, storages, strict=True):
                holders[record[0]].append(storage)
        inline, loans, parts.size = [], [], 0
        for at, block in enumerate(blocks):
            if sizes[at] <= self._inline_bytes:
                inline.append(block)
                continue
            loans.append(
                Loan(block if parts.is_borrowed else memoryview(bytes(block)), holders[at])
            )
            parts.size += sizes[at]
            sizes[at] = -sizes[at]
        parts.loans = loans
        return b"".join((data, *inline)), parts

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
    if not (envelope.rrefs or envelope.blocks or envelope.placed):
        return pickle.loads(body)
    blocks: list[dense.Block] = []
    view, end, storages = memoryview(body), len(body), list(message.buffers)
    placed = None
    if envelope.placed:
        placed, message.on_gpu, end = unpack(envelope.placed, view, storages)
    for size in reversed(envelope.blocks):
        if size < 0:
            blocks.append(storages.pop())
        else:
            blocks.append(view[end - size : end])
            end -= size
    blocks.reverse()
    tensors = dense.rebuild(envelope.tensors, blocks) if blocks else []
    if placed:
        tensors += reversed(placed)  # the pickle counts these from the end
    if not end:
        return tensors[0]
    outer = pickling.attachments
    try:  # with no `finally`, which an interrupt could skip
        pickling.attachments = (tensors, message.rrefs)
        value = pickle.loads(body, buffers=map(_as_array, blocks))
        pickling.attachments = outer
    except BaseException:
        pickling.attachments = outer
        raise
    return value


def _as_array(block: dense.Block) -> object:
    return bytearray(block) if isinstance(block, memoryview) else array_on(block)
