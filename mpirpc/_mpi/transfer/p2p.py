"""Single messages of any size between two ranks of a team, for the torch.distributed backend."""

from __future__ import annotations

import collections
import functools
import threading
from typing import TYPE_CHECKING

from mpirpc._mpi import library
from mpirpc._mpi.transfer.bulk import post_whole
from mpirpc.errors import MpirpcError

if TYPE_CHECKING:
    from mpirpc._mpi.library import Request
    from mpirpc._mpi.teams.team import Team


@functools.cache
def highest_tag() -> int:
    """The highest for sends and receives. The next is for notices, and the last for collectives."""
    mpi = library.start()
    return int(mpi.COMM_WORLD.Get_attr(mpi.TAG_UB)) - 2


def has_unreceived(team: Team) -> bool:
    """Whether a message has arrived that nobody asked for."""
    return any(team.comm.Iprobe() for _ in range(2))  # the first may only move it into the queue


class P2pRequest:
    """A send or receive. One thread at a time may use it; the caller owns the memory."""

    def __init__(self, port: Port, buffer: memoryview, peer: int | None, tag: int) -> None:
        self.buffer, self.peer, self.tag = buffer, peer, tag
        self.request: Request | None = None  # until it is posted
        self.may_be_posted = False  # set first, since an exception can lose MPI's request
        self._port = port
        self._status = library.start().Status()
        self._withdrawn = False

    def test(self) -> bool:
        if self.request is None:
            self._port.match(self.tag)
        if self.request is None:
            return self._withdrawn
        # A request is false once it has completed, and another test would then clear the status.
        return not self.request or self.request.Test(self._status)

    def cancel(self) -> None:
        """Drop a receive. If it has begun to arrive, it completes as usual."""
        self._withdrawn = self._port.withdraw(self)
        if self.request:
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

    def send(self, message: P2pRequest) -> None:
        assert message.peer is not None
        message.request = post_whole(self._comm.Isend, message.buffer, message.peer, message.tag)

    def receive(self, message: P2pRequest) -> None:
        with self._lock:
            self._held.setdefault(message.tag, collections.deque()).append(message)
        self.match(message.tag)

    def match(self, tag: int) -> None:
        """Post the receives with this tag, in order, for as long as their senders are known."""
        with self._lock:
            while held := self._held.get(tag):
                first, peer = held[0], held[0].peer
                if first.may_be_posted:
                    raise MpirpcError(f"an earlier receive with tag {tag} failed as it was posted")
                if peer is None:
                    status = self._mpi.Status()
                    if not self._comm.Iprobe(self._mpi.ANY_SOURCE, tag, status):
                        return
                    peer = status.source
                first.may_be_posted = True
                first.request = post_whole(self._comm.Irecv, first.buffer, peer, tag)
                held.popleft()
            self._held.pop(tag, None)

    def withdraw(self, message: P2pRequest) -> bool:
        """False if it has been posted."""
        with self._lock:
            if message in (held := self._held.get(message.tag, collections.deque())):
                held.remove(message)
            return message.request is None
