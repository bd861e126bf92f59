"""The kinds of RPC message, and their layout:

    | header | envelope (optional) | body: the encoded value, then its small tensors |

The envelope holds what the receiver must know even if it cannot unpickle the body, such as the
RRefs that it now has to release. A message that has nothing to put in an envelope has none. Large
buffers are not in the message at all: they travel *beside* it, as a flow of `_mpi/transfer`.
"""

from __future__ import annotations

import marshal
import struct
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

CALL = 0  # run a function
SERVICE = 1  # run one of mpirpc's own functions, which needs no handler's slot
FETCH = 2  # send back the value of the RRef that this message carries
RESULT = 3  # the answer to a request that succeeded
FAILURE = 4  # the answer to a request that raised
NOTICE = 5  # like SERVICE, but with no answer
CREDIT = 6  # this call has started, so its caller gets credit back
RELEASE = 7  # the sender no longer holds these RRefs
CONTEXT_END = 8  # this autograd context has ended
DELIVERY = 9  # a gradient, for the thread that waits for it under the envelope's label
WAVE = 10  # a message of `termination.py`, in a graceful shutdown
LEAVE = 11  # the sender will answer nothing more
ASK_CREDIT = 12  # waits in the queue as a call does, and is then answered only with a CREDIT
CANCEL = 13  # drop this call or cancel its coroutine; the reply is a STATE, or else its answer
OVERDUE = 14  # nobody waits for this call any more; reply with STATE
STATE = 15  # what has become of a call; the body is one of the values below
ITEM = 16  # one item of a stream; the stream ends with a RESULT or a FAILURE
TAKEN = 17  # the number of items that a stream's consumer has read so far
ABANDON = 18  # the graceful shutdown is not to wait for unfinished calls
VOTE = 19  # a member's vote on a group's call, as in `group_order.py`
VERDICT = 20  # the outcome of that vote
ASK_VERDICTS = 21  # this driver is lost; reply with OLD_VERDICTS
OLD_VERDICTS = 22  # the latest verdicts that the sender has had from that driver
HOLD = 23  # do not start this call until a CANCEL or a RESUME; reply with STATE
RESUME = 24  # let this call run after all, but tell its handler that it is cancelled
TELL_TASK = 25  # this and the next two are for an executor's slots; see `rpc/_slots.py`
STOP_TASK = 26
CLOSE_SLOT = 27
JOINED = 28  # how many NCCL collectives the sender has joined; see `_calls/nccl_order.py`

# The bodies of a STATE.
WAITING, STARTED = b"w", b"s"
DROPPED = b"d"  # CANCEL has dropped the call, or has ended its coroutine
WITHDRAWN = b"q"  # OVERDUE has cancelled a coroutine that was waiting for a queue's item
HELD, NOT_HELD = b"h", b"n"  # whether a CANCEL would now succeed

# The body of a CANCEL whose sender waits for the reply on the thread of the call's own event loop.
BLOCKS_LOOP = b"b"

REQUESTS = frozenset((CALL, SERVICE, FETCH, NOTICE, ASK_CREDIT))  # each becomes a task
NEED_SLOT = frozenset((CALL, ASK_CREDIT))  # these requests wait for a free slot
ANSWERS = frozenset((RESULT, FAILURE))
UNCOUNTED = frozenset((WAVE, LEAVE, ABANDON))  # left out of shutdown's count of messages in flight

# Flags.
RETURN_CREDIT = 1  # send a CREDIT when this call starts
CONSTANT = 2  # the caller has gradients off, so the result must arrive without a graph
REPLAY = 4  # a backward pass is repeating this call, as an activation checkpoint does
ADDRESSED = 8  # the call is for an actor, which the last of the envelope's RRefs names
IN_GROUP = 16  # the call also goes to the other actors of a group
CLOSES = 32  # the call closes its actor, whose generators must hear of that before its turn
FROM_COROUTINE = 64  # on a RESULT: an `async def` function has returned it
# Flags of the answers from an executor's slot.
SLOT_GONE = 1  # the slot has ended, and must be started again
NEVER_RAN = 2  # the slot's child had died before the task came

# kind, flags, nesting depth, envelope size, call id
HEADER = struct.Struct("<BBIIQ")
MAX_DEPTH = 2**32 - 1


# One tensor: the number of the block of memory that holds it, its dtype, shape and strides, and its
# offset in the block.
TensorRecord = tuple[int, str, tuple[int, ...], tuple[int, ...], int]
DeviceMap = Mapping[str, str]  # from a device of the sender to a device of the receiver


# Tensors that are on a GPU at either end travel in buffers, each of which joins one or more blocks.
# A buffer is described by its device on the receiver, and by the numbers and the sizes of its
# blocks.
Buffer = tuple[str, Sequence[int], Sequence[int]]
# All such tensors of a message: the bytes of their buffers if those travel beside the message, and
# otherwise 0; then the buffers; then the tensors. Whether in the body or beside it, these buffers
# come after all others.
GpuLayout = tuple[int, Sequence[Buffer], Sequence[TensorRecord]]


class Envelope(NamedTuple):
    context: int | None = None  # the id of the autograd context in which the call was made
    creates: int | None = None  # for `remote`, the id of the RRef that gets the result
    rrefs: Sequence[tuple[int, int]] = ()  # the id and the owner of each RRef carried
    tensors: Sequence[TensorRecord] | bytes = ()  # the CPU tensors, as records or as a packed table
    # The size of each block of memory, negated if the block travels beside the message. Where the
    # tensors are a table, only the blocks that travel beside it are listed.
    blocks: Sequence[int] = ()
    devices: DeviceMap | None = None  # the map that the callee must use for its answer
    # A DELIVERY's address, a group call's ticket, a task's slot, or a FAILURE as text in case it is
    # unreadable.
    label: Hashable = None
    gpu_layout: GpuLayout | None = None


NO_ENVELOPE = Envelope()


def pack(kind: int, flags: int, depth: int, call_id: int, envelope: tuple[Any, ...]) -> bytes:
    """Return the header and the envelope. `envelope` is a plain tuple of an Envelope's fields."""
    packed = marshal.dumps(envelope)
    return HEADER.pack(kind, flags, depth, len(packed), call_id) + packed


class Message:
    """A message as it arrived, with its header and envelope parsed and its body still encoded."""

    kind: int
    flags: int
    depth: int
    call_id: int
    envelope: Envelope
    body: bytes | bytearray | memoryview
    # The receiver fills in the rest.
    buffers: Sequence[Any] = ()  # the storages that came beside the message
    rrefs: Sequence[object] = ()  # a handle for each RRef, so that dropping the message releases it
    missing_bytes = 0  # the size of its buffers, if there was no memory to receive them
    shortage = ""  # which kind of memory was lacking, if the message has tensors for a GPU
    on_gpu: Sequence[Any] = ()  # once it is decoded, a tensor for each block that is on a GPU
    arrivals: Sequence[Any] = ()  # once it is decoded, its tensors that a call's graph must link
    aliases: Sequence[Any] = ()  # and the groups of its tensors that share memory
    graph_end: Any = None  # what `call_graphs.py` has at this end: `Arguments` or an `AnsweredCall`
    code: Sequence[Any] = ()  # once it is decoded, the functions and classes that came by value
    is_intact = True  # false if its buffers are missing, or their source changed while being sent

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
        """Return the bytes of the body, and of the buffers that came beside it."""
        on_gpu = self.envelope.gpu_layout[0] if self.envelope.gpu_layout else 0
        return len(self.body) + on_gpu - sum(size for size in self.envelope.blocks if size < 0)
