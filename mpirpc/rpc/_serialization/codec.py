"""Turns a value into the parts of a message, and back.

A value is encoded in the first of three ways that fits. Each earlier way exists for speed.

1. `plain.py` writes numbers, RRefs, a few tensors and simple calls with `marshal`.
2. `encoder.py` pickles anything else, and sets its tensors aside. If these are contiguous and do
   not overlap, `table.py` describes them all at once.
3. Otherwise `dense.py` describes each of them.

Tensor memory never goes through the pickler. It is handled in *blocks*, which are stretches of
memory. A small block is copied into the body, behind the pickle. A large one becomes a `Loan`: MPI
sends it from where it lies, beside the message.

Any thread may encode, and there is no lock. Making a pickler costs more than a small message does,
so encoders are kept in a list of spares, from which each thread pops one for its own use.
"""

from __future__ import annotations

import pickle
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from mpirpc._memory.pool import StoragePool, array_on
from mpirpc._memory.views import NO_BYTES, Loan
from mpirpc._process.interrupts import uninterruptible
from mpirpc._protocol.wire import DeviceMap, Message
from mpirpc.rpc._grad.contexts import Linking
from mpirpc.rpc._serialization import dense, plain, table
from mpirpc.rpc._serialization.captured import ValueWithCode
from mpirpc.rpc._serialization.encoder import (
    CarriedRRef,
    CodePickler,
    Encoder,
    GpuTensor,
    Reducer,
    load,
)
from mpirpc.rpc._serialization.gpu_payload import unpack
from mpirpc.rpc._serialization.parts import Encoded, Parts
from mpirpc.rpc._serialization.returned import Returned

# If all blocks together are within this many times `inline_bytes`, all are copied into the body,
# since that costs less than starting a flow.
_COPIED_BLOCKS = 4
PICKLE = pickle.PROTO[0]  # a pickle's first byte, which tells it from what `plain.py` writes

_storage_of = torch.Tensor.untyped_storage


class Codec:
    """`rref_type` is the class `RRef`, of a higher layer. Without it, all RRefs are pickled."""

    def __init__(
        self,
        rules: Mapping[type, Reducer],
        inline_bytes: int,
        pool: StoragePool,
        rref_type: type | None = None,
    ) -> None:
        self._inline_bytes = inline_bytes
        self._whole_bytes = _COPIED_BLOCKS * inline_bytes
        self._limits = inline_bytes, self._whole_bytes
        self._pool, self._rref_type = pool, rref_type
        self.use(rules)

    def use(
        self, rules: Mapping[type, Reducer], wrap: Callable[[object], object] | None = None
    ) -> None:
        """From now on, pickle with these reducers, and pickle `wrap(value)` for each value."""
        self._rules, self._wrap = dict(rules), wrap
        self._spare: list[Encoder] = []
        first_way = plain.Plain(self._limits, self._rref_type, rules, otherwise=self._pickle)
        # Takes a value, its `Linking`, its device map, and its `Returned` if it has one.
        self.encode: Callable[..., Encoded] = self._pickle if wrap else first_way.encode

    def _pickle(
        self,
        value: object,
        context: Linking,
        devices: DeviceMap | None,
        returned: Returned | None = None,
    ) -> Encoded:
        """`returned` is told of each tensor before it is read, and keeps it alive."""
        spare = self._spare
        try:
            encoder = spare.pop()
        except IndexError:
            encoder = Encoder(self._rules, self._inline_bytes)
        if self._wrap is not None:
            value = self._wrap(value)
        try:
            try:
                data = encoder.encode(value, context, devices, returned)
            except (pickle.PicklingError, AttributeError):  # a lambda, a closure or a local class
                encoder = Encoder(self._rules, self._inline_bytes, CodePickler)
                data = encoder.encode(value, context, devices, returned)
                spare = []  # so that this slower encoder is not kept
            encoded: Encoded = data, None
            if encoder.tensors or encoder.rrefs or encoder.arrays or encoder.gpu_tensors:
                encoded = self._lay_out(
                    data, encoder.tensors, encoder.rrefs, encoder.arrays, encoder.gpu_tensors
                )
                if returned is not None:  # with any compact copies that `dense.py` has made
                    returned.tensors += encoder.tensors
                encoder.tensors, encoder.rrefs, encoder.arrays, encoder.gpu_tensors = [], [], [], []
            if encoder.linked:
                encoded = encoded[0], (parts := encoded[1] or Parts([], ()))
                parts.linked, encoder.linked = encoder.linked, []
                if returned is not None:
                    returned.linked = parts.linked
        except BaseException:
            encoder.discard()
            raise
        spare.append(encoder)
        return encoded

    def _lay_out(
        self,
        data: bytes,
        tensors: list[torch.Tensor],
        rrefs: list[CarriedRRef],
        blocks: list[memoryview],
        gpu_tensors: Sequence[GpuTensor],
    ) -> Encoded:
        """Describe what the pickler has set aside, and put each block in the body or in a loan.

        `blocks` comes in with the pickle's out-of-band buffers, such as large NumPy arrays. The
        tensors' blocks are added after those, which is the order that `decode` expects.
        """
        if not (tensors or blocks):
            return data, Parts(rrefs, gpu_tensors)
        # A block is a bare address, and another thread may give a tensor a new storage at any time.
        # So hold each storage from before its address is read, and check afterwards that it is
        # still the tensor's. If it is not, describe the tensors again.
        storages = [*map(_storage_of, tensors)]
        found = None if blocks else table.describe(tensors, self._limits)
        if found and storages == (storages := [*map(_storage_of, tensors)]):
            layout, blocks = found
            loans = []
            for at in layout.large:
                loans.append(Loan(blocks[at], (storages[at],)))
                blocks[at] = NO_BYTES
            parts = Parts(rrefs, gpu_tensors, loans)
            parts.tensors = layout.packed
            return b"".join((data, *blocks)), parts
        arrays, records = len(blocks), []
        while tensors:
            records = dense.describe(tensors, blocks)
            if storages == (storages := [*map(_storage_of, tensors)]):
                break
            del blocks[arrays:]
        sizes, loans = [*map(len, blocks)], []
        if sum(sizes) > self._whole_bytes:
            holders = defaultdict(list)
            for record, storage in zip(records, storages, strict=True):
                holders[record[0]].append(storage)
            for at, size in enumerate(sizes):
                if size > self._inline_bytes:
                    loans.append(Loan(blocks[at], holders[at]))
                    blocks[at], sizes[at] = NO_BYTES, -size
        parts = Parts(rrefs, gpu_tensors, loans)
        parts.tensors, parts.blocks = records, sizes
        return b"".join((data, *blocks)), parts

    @uninterruptible
    def copy_loans(self, parts: Parts) -> None:
        """Replace the loans by copies, so that later changes to the value cannot reach the
        message."""
        copies = []
        for loan in parts.loans:
            array = self._pool.take_array(len(loan.view))
            array[:] = loan.view  # NumPy releases the GIL while it copies
            if not loan.is_intact():
                raise ValueError("a tensor was resized while it was being copied")
            copies.append(Loan(array.data))
        parts.loans, parts.is_borrowed = copies, False


def decode(message: Message) -> object:
    """Return the value in a message. This leaves the message as it is, so it can be repeated."""
    return unpickle(message) if message.body[0] == PICKLE else plain.decode(message)


def unpickle(message: Message) -> object:
    envelope, body = message.envelope, message.body
    arrivals: list[Any] = []
    message.arrivals = arrivals
    if not (envelope.tensors or envelope.blocks or envelope.gpu_layout):
        value = load(body, [], (), message.rrefs, (), arrivals)
        return _without_code(value, message) if type(value) is ValueWithCode else value
    # Blocks were appended to the body, so they are cut off its end, in reverse order.
    view, end, storages = memoryview(body), len(body), [*message.buffers]
    blocks: list[dense.Block] = []
    gpu_tensors: Sequence[torch.Tensor] = ()
    if envelope.gpu_layout:
        gpu_tensors, message.on_gpu, end = unpack(envelope.gpu_layout, view, storages)
        message.aliases = dense.sharing_blocks(envelope.gpu_layout[2], gpu_tensors)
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
        message.aliases = [*message.aliases, *dense.sharing_blocks(envelope.tensors, tensors)]
    value = load(body, tensors, gpu_tensors, message.rrefs, map(_as_array, blocks), arrivals)
    return _without_code(value, message) if type(value) is ValueWithCode else value


def _without_code(both: ValueWithCode, message: Message) -> object:
    message.code = both.code
    return both.value


def _as_array(block: dense.Block) -> object:
    return bytearray(block) if isinstance(block, memoryview) else array_on(block)
