"""The layout of an RPC message: a fixed header, an envelope, a pickle, then small tensors.

The envelope holds what a rank must know even if the pickle cannot be read, and is left out of a
message that has nothing for it. Large buffers travel beside the message, not in it.
"""

from __future__ import annotations

import marshal
import struct
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

CALL = 0  # run a function
SERVICE = 1  # run a function of ours, outside the limit on handlers
FETCH = 2  # send the value of the RRef carried
RESULT = 3
FAILURE = 4
NOTICE = 5  # run a function of ours, and do not answer
CREDIT = 6  # this call has started
RELEASE = 7  # of RRefs
CONTEXT_END = 8
DELIVERY = 9  # a value for the thread that waits under its label
WAVE = 10  # a step of a graceful shutdown
LEAVE = 11  # the sender will answer nothing more
ASK_CREDIT = 12  # waits in line as a call does, and then only returns credit
CANCEL = 13  # drop this call unless it has started, and say which
OVERDUE = 14  # nobody waits for this call any more; say whether it has started
STATE = 15  # the answer to those two
ITEM = 16  # of a stream, which ends with a RESULT or a FAILURE
TAKEN = 17  # how many items of this stream have been
ABANDON = 18  # a graceful shutdown is to wait for no call

# The bodies of a STATE.
WAITING, STARTED, DROPPED = b"w", b"s", b"d"

REQUESTS = frozenset((CALL, SERVICE, FETCH, NOTICE, ASK_CREDIT))  # each becomes a task
NEED_SLOT = frozenset((CALL, ASK_CREDIT))  # requests that wait for a free slot
ANSWERS = frozenset((RESULT, FAILURE))
UNCOUNTED = frozenset((WAVE, LEAVE, ABANDON))  # left out of shutdown's count of messages in flight

# Flags.
RETURN_CREDIT = 1  # say when this call starts
CONSTANT = 2  # the caller has gradients off
REPLAY = 4  # a backward pass makes this call again
ADDRESSED = 8  # for an actor: the last of the envelope's RRefs says which
IN_GROUP = 16  # other actors get the same `remote` call

# kind, flags, nesting depth, envelope size, call id
HEADER = struct.Struct("<BBIIQ")
MAX_DEPTH = 2**32 - 1


# block, dtype, shape, strides, offset; no strides means contiguous and alone in its block
TensorRecord = tuple[int, str, tuple[int, ...], tuple[int, ...] | None, int]
DeviceMap = Mapping[str, str]


# The tensors that are on a GPU at either end. Their buffers come last: in the body, or else beside
# it. A buffer has its device here, and the numbers and sizes of the blocks that are joined in it.
Buffer = tuple[str, Sequence[int], Sequence[int]]
GpuLayout = tuple[int, Sequence[Buffer], Sequence[TensorRecord]]  # first, the bytes that are beside


class Envelope(NamedTuple):
    context: int | None = None  # the autograd context
    creates: int | None = None  # the RRef that gets this call's result
    rrefs: Sequence[tuple[int, int]] = ()  # the id and the owner of each RRef carried
    tensors: Sequence[TensorRecord] | bytes = ()  # or else their table, if they have one
    blocks: Sequence[int] = ()  # their sizes, negative if beside; not a table's small tensors
    devices: DeviceMap | None = None  # for the answer
    label: Hashable = None  # a delivery's address, or a failure as text
    gpu_layout: GpuLayout | None = None


NO_ENVELOPE = Envelope()


def pack(kind: int, flags: int, depth: int, call_id: int, envelope: tuple[Any, ...]) -> bytes:
    """The bytes that go before the pickle. `envelope` is a plain tuple of an Envelope's fields."""
    packed = marshal.dumps(envelope)
    return HEADER.pack(kind, flags, depth, len(packed), call_id) + packed


class Message:
    """A message as it arrived. `body` is the pickle and what follows."""

    kind: int
    flags: int
    depth: int
    call_id: int
    envelope: Envelope
    body: bytes | bytearray | memoryview
    # The receiver fills these in.
    buffers: Sequence[Any] = ()  # the storages that came beside it
    rrefs: Sequence[object] = ()  # handles for the envelope's, so a dropped message releases them
    missing_bytes = 0  # its size, if there was no memory for it
    shortage = ""  # what was short, if it has tensors for a GPU
    on_gpu: Sequence[Any] = ()  # a tensor for each block that has been put on a GPU
    is_intact = True  # false if the sender's memory was freed during the transfer

    def __init__(self, source: int, data: bytes | bytearray) -> None:
        self.source = source
        self.kind, self.flags, self.depth, size, self.call_id = HEADER.unpack_from(data)
        if size:
            view = memoryview(data)[HEADER.size :]
            self.envelope = tuple.__new__(Envelope, marshal.loads(view))
            self.body = view[size:]
        else:
            self.envelope = NO_ENVELOPE
            self.body = data[HEADER.size :]

    def size(self) -> int:
        on_gpu = self.envelope.gpu_layout[0] if self.envelope.gpu_layout else 0
        return len(self.body) + on_gpu - sum(size for size in self.envelope.blocks if size < 0)
