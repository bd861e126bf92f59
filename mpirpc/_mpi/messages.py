"""Single messages of any size between two ranks of a team, for the torch.distributed backend."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from mpirpc._mpi import buffers, library

if TYPE_CHECKING:
    from mpirpc._mpi.library import Request
    from mpirpc._mpi.team import Team


@functools.cache
def highest_tag() -> int:
    mpi = library.start()
    return int(mpi.COMM_WORLD.Get_attr(mpi.TAG_UB))


@functools.cache
def takes_cuda_pointers() -> bool:
    """Whether the MPI library says that it can send from and receive into CUDA memory."""
    query = getattr(ctypes.CDLL(library.start().__file__), "MPIX_Query_cuda_support", None)
    return query is not None and query() == 1


def post(start: Callable[..., Request], buffer: memoryview, peer: int, tag: int) -> Request:
    """Call `Isend` or `Irecv`. Were a huge buffer cut up, another receive could take a piece."""
    if len(buffer) <= buffers.PIECE_BYTES:
        return start(buffer, peer, tag)
    mpi = library.start()
    count, rest = divmod(len(buffer), buffers.PIECE_BYTES)
    piece = mpi.BYTE.Create_contiguous(buffers.PIECE_BYTES)
    whole = mpi.Datatype.Create_struct([count, rest], [0, len(buffer) - rest], [piece, mpi.BYTE])
    try:
        return start((buffer, 1, whole.Commit()), peer, tag)
    finally:
        whole.Free()
        piece.Free()


def has_unreceived(team: Team) -> bool:
    """Whether a message has arrived that nobody asked for."""
    return any(team.comm.Iprobe() for _ in range(2))  # the first may only move it into the queue


def explain(error: BaseException) -> str | None:
    """What went wrong, if this is an error from MPI."""
    mpi = library.start()
    if not isinstance(error, mpi.Exception):
        return None
    if error.Get_error_class() in (mpi.ERR_TRUNCATE, mpi.ERR_IN_STATUS):
        return f"a message may be larger than the tensor that receives it ({error})"
    return str(error)


class Message:
    """A posted send or receive. One thread at a time may use it; the caller owns the memory."""

    def __init__(
        self, team: Team, buffer: memoryview, peer: int | None, tag: int, *, sending: bool
    ) -> None:
        mpi = library.start()
        self._status: Any = mpi.Status()
        start = team.comm.Isend if sending else team.comm.Irecv
        self._request = post(start, buffer, mpi.ANY_SOURCE if peer is None else peer, tag)

    def test(self) -> bool:
        """Call this until it is true, and not after."""
        return self._request.Test(self._status)

    def cancel(self) -> None:
        """Ask MPI to drop a receive. If it has begun to arrive, it completes as usual."""
        self._request.Cancel()

    @property
    def was_cancelled(self) -> bool:
        return bool(self._status.Is_cancelled())

    @property
    def source(self) -> int:
        return int(self._status.source)
