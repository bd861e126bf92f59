"""Single messages of any size between two ranks of a team, for the torch.distributed backend.

A send from the CPU, or a small one from a GPU, is exactly one MPI message with the user's tag. So
MPI's own rules match sends with receives, whichever device each end uses. Its dtype travels
beside it, as `labels.py` describes.

A large send from a GPU has to go in pieces, and MPI would match those with other receives. So its
one message is only an announcement, which every receive recognizes, and the bytes follow as a flow.
The flow uses the monitor's communicator, since every tag of the team's own is taken.

The host never waits for a GPU's stream here. `GpuSend` and `GpuReceive` allocate when they are
made, on the caller's thread, where a Shortage fails just that call before anything is sent.

One thread at a time may use a request. `Port._lock` guards the requests that wait to be posted.
"""

from __future__ import annotations

import collections
import functools
import itertools
import struct
import threading
import time
from typing import TYPE_CHECKING

import torch

from mpirpc._memory.gpu import buffers, streams
from mpirpc._memory.gpu.buffers import GpuLoan
from mpirpc._memory.views import Loan, bytes_of, host_tensor
from mpirpc._mpi import library
from mpirpc._mpi.teams.create import FIRST_SPARE_TAG
from mpirpc._mpi.transfer import bulk, staged
from mpirpc._mpi.transfer.bulk import post_whole
from mpirpc._mpi.transfer.flows import Flow, open_inflow, open_outflow
from mpirpc._mpi.transfer.labels import Key, Labels
from mpirpc.errors import MpirpcError

if TYPE_CHECKING:
    from mpirpc._mpi.library import Comm, Request
    from mpirpc._mpi.teams.team import Team
    from mpirpc._mpi.transfer.failures import Notices


# An announcement holds `_MAGIC`, which was drawn at random, and the flow's size and tag. Its length
# is a prime, so only a tensor of single bytes could even be as long as one.
_ANNOUNCEMENT = struct.Struct("<16sQIx")
_ANNOUNCEMENT_BYTES = _ANNOUNCEMENT.size
_MAGIC = bytes.fromhex("4deee8912f56279af1a6a3167083992b")

# A GPU's send of up to this size is one message, so that MPI may finish it before its receive has
# begun, as it does for the CPU.
WHOLE_BYTES = 64 << 10

_flow_numbers = itertools.count()  # shared by all teams, since they may share a monitor


@functools.cache
def highest_tag() -> int:
    """Return the highest tag for sends and receives.

    MPI has two more: the first is for notices and labels, and the second for collectives.
    """
    mpi = library.start()
    return int(mpi.COMM_WORLD.Get_attr(mpi.TAG_UB)) - 2


def has_unreceived(team: Team) -> bool:
    """Return whether a message has arrived that nobody has asked for, or that may be so."""
    try:
        return any(team.comm.Iprobe() for _ in range(2))  # the first may only queue the message
    except library.start().Exception:  # a member has died
        return True


def announce(size: int) -> tuple[memoryview, int]:
    """Return the message to send in place of `size` bytes, and the tag of their flow."""
    tag = FIRST_SPARE_TAG + next(_flow_numbers) % (highest_tag() - FIRST_SPARE_TAG)
    return memoryview(_ANNOUNCEMENT.pack(_MAGIC, size, tag)), tag


class P2pRequest:
    """A send or a receive, which its owner tests until it is done. The owner keeps the memory."""

    request: Request | None = None  # MPI's; None until it is posted
    flow: Flow | None = None  # set once an announcement has been received

    def __init__(self, port: Port, buffer: memoryview, peer: int | None, tag: int) -> None:
        self.buffer, self.peer, self.tag, self._port = buffer, peer, tag, port

    def abandon(self) -> None:
        """Give up: this request will not be tested again."""
        if self.flow is not None:
            self.flow.abandon()

    def _advance(self, flow: Flow) -> bool:
        """Advance the flow, and return whether it has ended."""
        before = flow.pieces_moved
        is_through = flow.advance()
        if flow.pieces_moved != before:
            self._port.moved_at = time.monotonic()
        return is_through


class P2pSend(P2pRequest):
    """A send from host memory."""

    peer: int
    may_wait = False  # whether `is_ready` can return False
    is_synchronous = False
    label = ""  # the name of the dtype; the owner sets it before the send is posted
    _label_request: Request

    def post(self, comm: Comm, notices: Notices) -> None:
        """Post the label and the message. No other send to this peer may come in between."""
        self._label_request = notices.send_label(self.peer, self.tag, self.label)
        start = comm.Issend if self.is_synchronous else comm.Isend
        self.request = post_whole(start, self.buffer, self.peer, self.tag)

    def is_ready(self) -> bool:
        """Return whether the buffer may be posted."""
        return True

    def test(self) -> bool:
        """Post the send if it has been waiting, and return whether it has completed."""
        if self.request is None:
            self._port.release(self)
        if self.request is None or (self.request and not self.request.Test()):
            return False
        return self._label_request.Test()

    def abandon(self) -> None:
        self._port.dequeue(self)
        super().abandon()


class P2pReceive(P2pRequest):
    """A receive into host memory, from `peer`, or from any rank if that is None."""

    may_be_posted = False  # set just before posting, since an exception can lose MPI's request
    _withdrawn = _is_too_long = False
    _short_buffer: memoryview | None = None  # the caller's, if MPI was given a longer one
    label: str | None = None  # the name of the dtype that was sent
    key: Key = (-1, -1)  # the sender and the tag, once it is posted

    def __init__(self, port: Port, buffer: memoryview, peer: int | None, tag: int) -> None:
        # An announcement must always fit. If it were cut off, its sender would wait for ever.
        if len(buffer) < _ANNOUNCEMENT_BYTES:
            self._short_buffer, buffer = buffer, memoryview(bytearray(_ANNOUNCEMENT_BYTES))
        self.buffer, self.peer, self.tag, self._port = buffer, peer, tag, port
        self._status = port.mpi.Status()

    def test(self) -> bool:
        """Return whether the message has arrived, with its flow if any, or was withdrawn."""
        if self.request is None:
            self._port.match(self.tag)
        if self.request is None:
            return self._withdrawn
        # A request is false once it has completed, and another test would then clear the status.
        if self.request and not self.request.Test(self._status):
            return False
        if self.label is None and not self._take_label():
            return False
        if (count := self._status.count) != _ANNOUNCEMENT_BYTES:
            return self._short_buffer is None or self._fill(self._short_buffer, count)
        if self.flow is None:
            magic, size, tag = _ANNOUNCEMENT.unpack_from(self.buffer)
            if magic != _MAGIC or self.was_cancelled:
                return self._short_buffer is None or self._fill(self._short_buffer, count)
            self.flow = self._open(size, tag)
        if not self._advance(self.flow):
            return False
        if self._is_too_long:
            raise self._port.mpi.Exception(self._port.mpi.ERR_TRUNCATE)
        return True

    def _fill(self, short: memoryview, count: int) -> bool:
        """Copy the message into the caller's short buffer, and return True."""
        if not self.was_cancelled:
            if count > len(short):
                raise self._port.mpi.Exception(self._port.mpi.ERR_TRUNCATE)
            short[:count] = self.buffer[:count]
        return True

    def _open(self, size: int, tag: int) -> Flow:
        """Open the flow that an announcement has described."""
        self._is_too_long = size > len(self.buffer)
        if self._is_too_long:  # drain it, so that its sender can go on
            loans = bulk.Sink().in_place_of([size], staged.PIECE_BYTES)
        else:
            loans = [Loan(self.buffer[:size])]
        comm, source = self._port.flow_address(self.source)
        return open_inflow(comm, source, tag, loans, staged.PIECE_BYTES, is_guarded=False)

    def cancel(self) -> None:
        """Withdraw the receive. If its message has begun to arrive, it completes as usual."""
        self._withdrawn = self._port.withdraw(self)
        if self.request:
            self.request.Cancel()
            self.request.Test(self._status)
        if self.was_cancelled:
            self._port.labels.forget(self.key, self)

    def _take_label(self) -> bool:
        """Return whether the label of the message has arrived too, or none is due."""
        if self.was_cancelled:
            self._port.labels.forget(self.key, self)
            return True
        self._port.notices.receive()
        self.label = self._port.labels.take(self.key, self)
        return self.label is not None

    @property
    def was_cancelled(self) -> bool:
        return self._withdrawn or bool(self._status.Is_cancelled())

    @property
    def source(self) -> int:
        return int(self._status.source)


class Port:
    """Posts a team's sends and receives, from any thread, in the order that MPI's matching needs.

    MPICH 5.0 on UCX never completes a receive from any source if its message came over the network
    before it was posted. So such a receive is queued here until a probe has found its sender. Later
    receives with the same tag queue behind it, or they could take its message.

    Likewise a send is queued until its GPU is ready, and later sends to the same peer with the same
    tag queue behind it. `_lock` guards both kinds of queue.
    """

    def __init__(self, team: Team, notices: Notices) -> None:
        self.mpi = library.start()
        self.notices, self.labels = notices, Labels()
        notices.on_label = self.labels.add
        self.takes_flows = team.monitor is not None  # a team of one rank has none
        self.moved_at = 0.0  # when a piece of a flow last moved
        self._team, self._comm = team, team.comm
        self._queued_receives: dict[int, collections.deque[P2pReceive]] = {}  # by tag
        self._queued_sends: dict[Key, collections.deque[P2pSend]] = {}  # by peer and tag
        self._lock = threading.Lock()

    def flow_address(self, peer: int) -> tuple[Comm, int]:
        """Return the communicator for flows, and the peer's rank in it."""
        assert self._team.monitor is not None
        return self._team.monitor.comm, self._team.monitored_ranks[peer]

    def send(self, message: P2pSend) -> None:
        """Post a send now, or queue it if it or another send has to wait."""
        with self._lock:
            if message.may_wait or self._queued_sends:
                key = message.peer, message.tag
                self._queued_sends.setdefault(key, collections.deque()).append(message)
            else:
                message.post(self._comm, self.notices)

    def release(self, message: P2pSend) -> None:
        """Post a queued send, if it is the first in its queue and is ready."""
        with self._lock:
            if (
                self._queued_sends[message.peer, message.tag][0] is not message
                or not message.is_ready()
            ):
                return
        message.post(self._comm, self.notices)
        self.dequeue(message)

    def dequeue(self, message: P2pSend) -> None:
        """Take a send out of its queue, if it is in one."""
        with self._lock:
            key = message.peer, message.tag
            if message in (queue := self._queued_sends.get(key, collections.deque())):
                queue.remove(message)
                if not queue:
                    del self._queued_sends[key]

    def receive(self, message: P2pReceive) -> None:
        """Queue a receive, and post it at once if possible."""
        with self._lock:
            self._queued_receives.setdefault(message.tag, collections.deque()).append(message)
        self.match(message.tag)

    def match(self, tag: int) -> None:
        """Post the receives with this tag, in order, for as long as their senders are known."""
        with self._lock:
            while held := self._queued_receives.get(tag):
                first, peer = held[0], held[0].peer
                if first.may_be_posted:
                    raise MpirpcError(f"an earlier receive with tag {tag} failed as it was posted")
                if peer is None:
                    status = self.mpi.Status()
                    if not self._comm.Iprobe(self.mpi.ANY_SOURCE, tag, status):
                        return
                    peer = status.source
                first.may_be_posted, first.key = True, (peer, tag)
                self.labels.expect(first.key, first)
                first.request = post_whole(self._comm.Irecv, first.buffer, peer, tag)
                held.popleft()
            self._queued_receives.pop(tag, None)

    def withdraw(self, message: P2pReceive) -> bool:
        """Take a receive out of its queue. Return False if it has been posted already."""
        with self._lock:
            if message in (held := self._queued_receives.get(message.tag, collections.deque())):
                held.remove(message)
            return message.request is None


class GpuSend(P2pSend):
    """A send from a GPU: a small one as a pinned copy, a large one as announcement and flow."""

    may_wait = True

    def __init__(self, port: Port, loan: GpuLoan, peer: int, tag: int) -> None:
        self._loan, device, size = loan, loan.tensor.device, len(loan.view)
        # The announcement is synchronous, so that the flow takes no slots of the ring before its
        # receiver is there.
        self.is_synchronous = size > WHOLE_BYTES and port.takes_flows
        if self.is_synchronous:
            staged.prepare(device)
            buffer, self._flow_tag = announce(size)
            self._ready = loan.ready
        else:
            self._room = buffers.pinned((size,), torch.uint8, device)
            buffer = bytes_of(self._room.copy_(loan.tensor, non_blocking=True))
            self._ready = streams.mark(device)
        super().__init__(port, buffer, peer, tag)

    def is_ready(self) -> bool:
        return self._ready.has_passed()

    def test(self) -> bool:
        if not super().test():
            return False
        if not self.is_synchronous:
            return True
        if self.flow is None:
            comm, peer = self._port.flow_address(self.peer)
            self.flow = open_outflow(
                comm, peer, self._flow_tag, [self._loan], staged.PIECE_BYTES, is_guarded=False
            )
        return self._advance(self.flow)


class GpuReceive(P2pReceive):
    """A receive into a GPU's memory.

    It cannot know whether the data or an announcement will come, so it is posted into host memory
    of the full size. Data that arrives there is then copied to the GPU. A flow goes to the GPU by
    itself, and leaves that memory untouched.
    """

    _copied: streams.Mark | None = None

    def __init__(self, port: Port, loan: GpuLoan, peer: int | None, tag: int) -> None:
        self._loan, device, size = loan, loan.tensor.device, len(loan.view)
        if size > WHOLE_BYTES:
            staged.prepare(device)
            self._room = host_tensor((size,), torch.uint8)  # no page is touched until needed
        else:
            staged.open_streams(device)
            self._room = buffers.pinned((size,), torch.uint8, device)
        super().__init__(port, bytes_of(self._room), peer, tag)

    def test(self) -> bool:
        if not super().test():
            return False
        if self.flow is not None or self.was_cancelled:
            return True
        if self._copied is None:
            if not self._may_write():
                return False
            size = self._status.Get_elements(self._port.mpi.BYTE)  # `count` may end at 2 GiB
            self._copied = staged.start_copy_in(self._loan.tensor[:size], self._room[:size])
        return self._copied.has_passed()

    def _may_write(self) -> bool:
        """Return whether the work that was queued before the call has finished with the tensor."""
        return self._loan.ready.has_passed()

    def _open(self, size: int, tag: int) -> Flow:
        if size > len(self.buffer):
            return super()._open(size, tag)
        loan = GpuLoan(self._loan.tensor[:size], self._loan.ready)
        comm, source = self._port.flow_address(self.source)
        return open_inflow(comm, source, tag, [loan], staged.PIECE_BYTES, is_guarded=False)
