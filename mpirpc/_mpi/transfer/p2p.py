"""Single messages of any size between two ranks of a team, for the torch.distributed backend."""

from __future__ import annotations

import collections
import ctypes
import functools
import threading
from typing import TYPE_CHECKING, Any

from mpirpc._mpi import library
from mpirpc._mpi.transfer.bulk import post_whole

if TYPE_CHECKING:
    from mpirpc._mpi.library import Request
    from mpirpc._mpi.teams.team import Team


@functools.cache
def highest_tag() -> int:
    mpi = library.start()
    return int(mpi.COMM_WORLD.Get_attr(mpi.TAG_UB))


@functools.cache
def takes_cuda_pointers() -> bool:
    """Whether the MPI library says that it can send from and receive into CUDA memory."""
    query = getattr(ctypes.CDLL(library.start().__file__), "MPIX_Query_cuda_support", None)
    return query is not None and query() == 1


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


class P2pRequest:
    """A send or receive. One thread at a time may use it; the caller owns the memory."""

    def __init__(self, port: Port, buffer: memoryview, peer: int | None, tag: int) -> None:
        self.buffer, self.peer, self.tag = buffer, peer, tag
        self.request: Request | None = None  # until it is posted
        self._port = port
        self._status: Any = library.start().Status()
        self._withdrawn = False

    def test(self) -> bool:
        """Call this until it is true, and not after."""
        if self.request is None:
            self._port.match(self.tag)
        return self._withdrawn if self.request is None else self.request.Test(self._status)

    def cancel(self) -> None:
        """Drop a receive. If it has begun to arrive, it completes as usual."""
        self._withdrawn = self._port.withdraw(self)
        if self.request is not None:
            self.request.Cancel()

    @property
    def was_cancelled(self) -> bool:
        return self._withdrawn or bool(self._status.Is_cancelled())

    @property
    def source(self) -> int:
        return int(self._status.source)


class Port:
    """Starts a team's messages, from any thread.

    MPICH 5.0 on UCX never completes a receive from any source whose message came over the network
    before it was posted. So such a receive is held back until a probe has found its sender. Later
    receives with its tag wait behind it, which keeps MPI's order of matching. `_lock` guards them.
    """

    def __init__(self, team: Team) -> None:
        self._comm, self._mpi = team.comm, library.start()
        self._held: dict[int, collections.deque[P2pRequest]] = {}  # by tag
        self._lock = threading.Lock()

    def send(self, buffer: memoryview, peer: int, tag: int) -> P2pRequest:
        message = P2pRequest(self, buffer, peer, tag)
        message.request = post_whole(self._comm.Isend, buffer, peer, tag)
        return message

    def receive(self, buffer: memoryview, peer: int | None, tag: int) -> P2pRequest:
        message = P2pRequest(self, buffer, peer, tag)
        with self._lock:
            self._held.setdefault(tag, collections.deque()).append(message)
        self.match(tag)
        return message

    def match(self, tag: int) -> None:
        """Post the receives with this tag, in order, for as long as their senders are known."""
        with self._lock:
            while held := self._held.get(tag):
                peer = held[0].peer
                if peer is None:
                    status = self._mpi.Status()
                    if not self._comm.Iprobe(self._mpi.ANY_SOURCE, tag, status):
                        return
                    peer = status.source
                held[0].request = post_whole(self._comm.Irecv, held[0].buffer, peer, tag)
                held.popleft()
            self._held.pop(tag, None)

    def withdraw(self, message: P2pRequest) -> bool:
        """False if it has been posted."""
        with self._lock:
            if message.request is not None:
                return False
            self._held[message.tag].remove(message)
            return True
