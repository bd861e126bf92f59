"""Flows of host memory: large buffers that move between two ranks with no copy of ours.

A flow cuts a list of buffers into pieces, and sends each piece as one MPI message. Both ends must
know the sizes beforehand. For RPC, an announcement on the channel tells the receiver.

    HostOutflow                              HostInflow
    sending     ---- piece 0 (Issend) --->   receiving, straight into its buffers
       |        ---- piece 1 ------------>      |
       |              ...                       |     at most 8 pieces are posted at a time
       v        ---- piece n ------------>      |
    judging     ---- verdict (1 byte) --->      |     only if the flow is guarded
       v                                        v
    done                                     done; `is_intact` holds the verdict

Why pieces? One message could not be drained by a receiver that has no memory for it, and its sender
would wait for ever. With pieces, the receiver needs room for only one (see `Sink`). Only a few are
posted at a time, because MPI searches its posted requests one by one, and because each send to a
rank that is not polling takes a buffer from a pool that all peers share. The pieces have a tag that
no other flow between the two ranks has at the time, so a flow that fails cannot shift the data of a
later one.

Why a verdict? The sender lends MPI the program's own tensors, and the program may resize one, or
write to it after its call has timed out. A send cannot be cancelled. So the sender finishes the
flow, with empty pieces in place of freed memory, and then says whether the data can be trusted.

`flows.py` opens a flow, and describes the interface. There is no lock: one thread at a time may use
a flow. The backend's collectives use no flows, and its sends from the CPU use only `post_whole`,
at the end of this file.
"""

from __future__ import annotations

import functools
import mmap
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, ClassVar

from mpirpc._memory import quarantine, views
from mpirpc._memory.views import Loan
from mpirpc._mpi import library

if TYPE_CHECKING:
    from mpirpc._mpi.library import Comm, Request

TAGS = 32768  # the number of tags that every MPI has
PIECE_BYTES = 16 << 20  # at most; the size of a `Sink`
_PIECES_IN_FLIGHT = 8

_NOTHING = memoryview(b"")
_INTACT, _SPOILED = memoryview(b"\1"), memoryview(b"\0")  # the two verdicts


class HostFlow:
    """What both ends share. Methods are few and flat, since each call slows every large message."""

    _is_sender: ClassVar[bool]

    def __init__(
        self,
        comm: Comm,
        peer: int,
        tag: int,
        loans: Sequence[Loan],
        piece_bytes: int,
        is_guarded: bool,
    ) -> None:
        self.peer = peer
        self.pieces_moved = self.pieces_in_flight = self._largest_piece = 0
        self._comm, self._tag, self._loans = comm, tag, loans
        # Sends are synchronous, or MPI would buffer small pieces without limit.
        self._start: Callable[..., Request] = comm.Issend if self._is_sender else comm.Irecv
        self._requests: deque[Request] = deque()
        # The pieces that are yet to be posted. A piece of a tensor that the program could free
        # comes with its loan, which the sender checks just before it posts the piece.
        self._pieces: deque[tuple[memoryview, Loan | None]] = deque()
        for loan in loans:
            view, checked = loan.view, loan if self._is_sender and loan.storages else None
            for at in range(0, len(view), piece_bytes):
                self._pieces.append((view[at : at + piece_bytes], checked))
        self._owes_verdict = is_guarded and self._is_sender
        self._verdict = bytearray(_INTACT)
        if is_guarded and not self._is_sender:
            self._pieces.append((memoryview(self._verdict), None))

    def is_ready(self) -> bool:
        """Return True: host memory can be used at once, with no device to wait for."""
        return True

    @property
    def bytes_in_flight(self) -> int:
        """A rough figure, which is at least 1."""
        return max(self._largest_piece * self.pieces_in_flight, 1)

    def post(self) -> None:
        """Post as many pieces as may be in flight, and test none. `advance` does this too."""
        while self._pieces and self.pieces_in_flight < _PIECES_IN_FLIGHT:
            piece, loan = self._pieces.popleft()
            self._largest_piece = max(self._largest_piece, len(piece))
            if loan is not None and not loan.is_intact():
                piece = _NOTHING
            self._requests.append(self._start(piece, self.peer, self._tag))
            self.pieces_in_flight += 1

    def _move_pieces(self) -> bool:
        """Post pieces and test the oldest, until one is unfinished. Return whether all are done."""
        requests = self._requests
        while True:
            if self._pieces:
                self.post()
            if not requests:
                return True
            if not requests[0].Test():
                return False
            requests.popleft()
            self.pieces_in_flight -= 1
            self.pieces_moved += 1

    def abandon(self) -> None:
        """Give up, as when the peer is lost. MPI may still use the buffers, so they are leaked."""
        quarantine.leak(self)


class HostOutflow(HostFlow):
    """The sending end."""

    _is_sender = True

    def advance(self) -> bool:
        """Move what can move now, and return whether the flow has ended."""
        if not self._move_pieces():
            return False
        if not self._owes_verdict:
            return True
        self._owes_verdict = False
        is_unchanged = all(map(Loan.is_unchanged, self._loans))
        self._pieces.append((_INTACT if is_unchanged else _SPOILED, None))
        self._start = self._comm.Isend  # safe to buffer: the peer has just taken all the rest
        return self._move_pieces()


class HostInflow(HostFlow):
    """The receiving end."""

    _is_sender = False

    advance = HostFlow._move_pieces

    @property
    def is_intact(self) -> bool:
        """False if the sender's memory was freed or changed, so that the data are worthless."""
        return self._verdict == _INTACT


class Sink:
    """Room for one piece, through which a flow is drained when there is no memory for it.

    It is set aside beforehand, while there is memory. What is written to it is never read.
    """

    def __init__(self) -> None:
        self._room = memoryview(mmap.mmap(-1, PIECE_BYTES))  # no page is touched until needed

    def in_place_of(self, sizes: Iterable[int], piece_bytes: int) -> list[Loan]:
        """Return loans to receive into, in place of buffers of these sizes: one for each piece."""
        cut = functools.cache(lambda length: Loan(self._room[:length]))
        return [
            cut(min(piece_bytes, size - at)) for size in sizes for at in range(0, size, piece_bytes)
        ]


def post_whole(start: Callable[..., Request], buffer: memoryview, peer: int, tag: int) -> Request:
    """Post a buffer of any size as one message. `start` is `Isend`, `Issend` or `Irecv`.

    Open MPI refuses counts of 2**31 and over, but cutting the buffer up would let another receive
    with the same tag take a piece. So a huge buffer goes as one element of a datatype of its size.
    """
    if len(buffer) <= views.PIECE_BYTES:
        return start(buffer, peer, tag)
    mpi = library.start()
    count, rest = divmod(len(buffer), views.PIECE_BYTES)
    piece = mpi.BYTE.Create_contiguous(views.PIECE_BYTES)
    whole = mpi.Datatype.Create_struct([count, rest], [0, len(buffer) - rest], [piece, mpi.BYTE])
    try:
        return start((buffer, 1, whole.Commit()), peer, tag)
    finally:
        whole.Free()
        piece.Free()
