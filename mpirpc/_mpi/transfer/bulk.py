"""Moves large buffers between two ranks, for RPC, the backend and resharding.

A flow carries a list of buffers, straight from and into their memory. Its pieces have a tag that
no other flow between the two ranks has at the time, so a flow that fails cannot shift the data of
a later one. Only a few pieces are posted at a time. MPI searches its posted requests one by one,
and each send to a rank that is not polling takes a buffer from a pool that all peers share.

`post_whole` is for the backend's messages, which must stay one MPI message each.

One thread at a time may use a flow. Its owner calls `advance` until that is true, or `abandon`.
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

TAGS = 32768  # all that MPI guarantees
PIECE_BYTES = 16 << 20  # at most, so that a rank with no memory for a flow can still drain it
_PIECES_IN_FLIGHT = 8

_NOTHING = memoryview(b"")
_INTACT, _SPOILED = memoryview(b"\1"), memoryview(b"\0")


class HostFlow:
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
        # Synchronous sends, or MPI would buffer small pieces without limit.
        self._start: Callable[..., Request] = comm.Issend if self._is_sender else comm.Irecv
        self._requests: deque[Request] = deque()
        self._pieces: deque[tuple[memoryview, Loan | None]] = deque()  # and whose it is to check
        for loan in loans:
            view, checked = loan.view, loan if self._is_sender and loan.storages else None
            for at in range(0, len(view), piece_bytes):
                self._pieces.append((view[at : at + piece_bytes], checked))
        self._owes_verdict = is_guarded and self._is_sender
        self._verdict = bytearray(_INTACT)
        if is_guarded and not self._is_sender:
            self._pieces.append((memoryview(self._verdict), None))

    def is_ready(self) -> bool:
        """Host memory may be used at once. Only a `GpuFlow` has to wait for its device."""
        return True

    @property
    def bytes_in_flight(self) -> int:
        """A rough figure, and at least 1."""
        return max(self._largest_piece * self.pieces_in_flight, 1)

    def post(self) -> None:
        """Post the next pieces and test none. `advance` does this too."""
        while self._pieces and self.pieces_in_flight < _PIECES_IN_FLIGHT:
            piece, loan = self._pieces.popleft()
            self._largest_piece = max(self._largest_piece, len(piece))
            if loan is not None and not loan.is_intact():
                piece = _NOTHING
            self._requests.append(self._start(piece, self.peer, self._tag))
            self.pieces_in_flight += 1

    def _move_pieces(self) -> bool:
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
        """Give up, as when the peer is lost."""
        quarantine.leak(self)


class HostOutflow(HostFlow):
    """The sending end."""

    _is_sender = True

    def advance(self) -> bool:
        if not self._move_pieces():
            return False
        if not self._owes_verdict:
            return True
        self._owes_verdict = False
        is_unchanged = all(map(Loan.is_unchanged, self._loans))
        self._pieces.append((_INTACT if is_unchanged else _SPOILED, None))
        self._start = self._comm.Isend  # the peer has just taken all the rest
        return self._move_pieces()


class HostInflow(HostFlow):
    """The receiving end."""

    _is_sender = False

    advance = HostFlow._move_pieces

    @property
    def is_intact(self) -> bool:
        """False if the sender's memory was freed or changed, so that the data mean nothing."""
        return self._verdict == _INTACT


class Sink:
    """Room for one piece, set aside while there is memory. Its content is never read."""

    def __init__(self) -> None:
        self._room = memoryview(mmap.mmap(-1, PIECE_BYTES))  # no page is touched until needed

    def in_place_of(self, sizes: Iterable[int], piece_bytes: int) -> list[Loan]:
        """What to give an `Inflow` whose buffers cannot be allocated, so that it is drained."""
        cut = functools.cache(lambda length: Loan(self._room[:length]))
        return [
            cut(min(piece_bytes, size - at)) for size in sizes for at in range(0, size, piece_bytes)
        ]


def post_whole(start: Callable[..., Request], buffer: memoryview, peer: int, tag: int) -> Request:
    """Call `Isend` or `Irecv`. Were a huge buffer cut up, another receive could take a piece."""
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
