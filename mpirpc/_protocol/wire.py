"""The layout of an RPC message: a fixed header, an envelope, a pickle, then small tensors.

The envelope holds what a rank must know even if the pickle cannot be read, and is left out of a
message that has nothing for it. Large buffers travel beside the message, not in it.
"""

from __future__ import annotations

import marshal
import struct
from typing import Any, NamedTuple

# Requests, which are answered.
CALL = 0  # run a function
SERVICE = 1  # run a function of ours, outside the limit on handlers
FETCH = 2  # send the value of the RRef carried
# Answers.
RESULT = 3
FAILURE = 4
# Notices, which are not answered.
NOTICE = 5  # run a function of ours
CREDIT = 6
RELEASE = 7
CONTEXT_END = 8
PARCEL = 9  # a value for the thread that waits under its label
# Notices that the count of messages in flight leaves out.
WAVE = 10
LEAVE = 11

RETURN_CREDIT = 1  # a flag: say when this call starts

# kind, flags, nesting depth, envelope size, call id
HEADER = struct.Struct("<BBIIQ")
MAX_DEPTH = 2**32 - 1


class Envelope(NamedTuple):
    context: int | None = None  # the autograd context
    creates: int | None = None  # the RRef that gets this call's result
    rrefs: Any = ()  # (id, owner) of each RRef carried
    tensors: Any = ()  # (block, dtype, shape, strides, offset) of each tensor
    blocks: Any = ()  # the size of each block of memory; negative if it travels beside the message
    devices: Any = None  # the device map for the reply
    label: Any = None  # a parcel's address, or a failure as text


NO_ENVELOPE = Envelope()


def pack(kind: int, flags: int, depth: int, call_id: int, envelope: tuple[Any, ...]) -> bytes:
    """The bytes that go before the pickle. `envelope` is a plain tuple of an Envelope's fields."""
    packed = marshal.dumps(envelope)
    return HEADER.pack(kind, flags, depth, len(packed), call_id) + packed


class Message:
    """A message as it arrived. `body` is the pickle and what follows; `buffers` came beside it."""

    __slots__ = ("body", "buffers", "call_id", "depth", "envelope", "flags", "kind", "source")

    def __init__(self, source: int, data: Any, buffers: Any) -> None:
        self.source = source
        self.buffers = buffers
        self.kind, self.flags, self.depth, size, self.call_id = HEADER.unpack_from(data)
        if size:
            view = memoryview(data)[HEADER.size :]
            self.envelope = tuple.__new__(Envelope, marshal.loads(view))
            self.body = view[size:]
        else:
            self.envelope = NO_ENVELOPE
            self.body = data[HEADER.size :]

    def size(self) -> int:
        return len(self.body) - sum(size for size in self.envelope.blocks if size < 0)
