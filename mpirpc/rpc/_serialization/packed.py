"""`Packed`, an encoded value that is all in host memory, and can be decoded without MPI.

Values go to and from a child process in this form. It also serves as a frozen copy of a value.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from mpirpc._memory.gpu import streams
from mpirpc._memory.pool import array_on
from mpirpc._memory.views import Loan
from mpirpc._protocol import wire
from mpirpc._protocol.wire import Message
from mpirpc.rpc._serialization.encoder import ThroughHost
from mpirpc.rpc._serialization.parts import Encoded, Parts

Allocator = Callable[[int], torch.UntypedStorage]

_HEADER = wire.HEADER.pack(wire.RESULT, 0, 0, 0, 0)


def same_devices() -> ThroughHost:
    """Return the device map under which each tensor comes back on the device that it is on."""
    count = torch.accelerator.device_count() if streams.is_started() else 0
    return ThroughHost((name := f"{streams.KIND}:{index}", name) for index in range(count))


class Packed(NamedTuple):
    body: Any
    tensors: Any = ()  # this and `blocks` are as in `wire.Envelope`
    blocks: Sequence[int] = ()
    buffers: Sequence[torch.UntypedStorage] = ()
    rrefs: Sequence[Any] = ()

    @classmethod
    def copy_of(cls, encoded: Encoded, allocate: Allocator) -> Packed:
        """The value must have been encoded with a `ThroughHost` as its device map."""
        body, parts = encoded
        if parts is None:
            return cls(body)
        buffers = [allocate(len(loan.view)) for loan in parts.loans]
        for buffer, loan in zip(buffers, parts.loans, strict=True):
            array_on(buffer)[:] = loan.view
        return cls(body, parts.tensors, parts.blocks, buffers, parts.rrefs)

    @classmethod
    def of(cls, message: Message) -> Packed:
        """The message must have no tensors for a GPU."""
        envelope = message.envelope
        return cls(message.body, envelope.tensors, envelope.blocks, message.buffers, message.rrefs)

    def message(self, source: int) -> Message:
        """Return a message to decode. The value's large tensors then share these buffers."""
        message = Message(source, _HEADER)
        message.body, message.buffers, message.rrefs = self.body, self.buffers, self.rrefs
        if self.tensors or self.blocks:
            message.envelope = wire.Envelope(tensors=self.tensors, blocks=self.blocks)
        return message

    def encoded(self) -> Encoded:
        """Return the value as `Endpoint.send` takes it."""
        if not (self.tensors or self.blocks or self.rrefs):
            return self.body, None
        parts = Parts([*self.rrefs], (), [Loan(array_on(it).data) for it in self.buffers])
        parts.tensors, parts.blocks, parts.is_borrowed = self.tensors, [*self.blocks], False
        return self.body, parts
