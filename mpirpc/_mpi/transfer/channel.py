"""Moves RPC messages between ranks, in order between each pair. It does not look inside them.

A small message is one send. A large one is announced that way, and follows in pieces on a second
communicator, straight from and into tensor memory. Messages are probed for, not received into
posted buffers: on MPICH 5.0 a receive from any source never completes if its message has already
arrived over the network.

Any thread may `send`; `_send_lock` keeps an announcement and its pieces together. One thread at a
time may `poll`, which the caller sees to.
"""

from __future__ import annotations

import functools
import marshal
import threading
import time
from collections import Counter, deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from mpirpc._memory.pool import StoragePool
from mpirpc._memory.views import memory_at, pieces
from mpirpc._mpi import library

if TYPE_CHECKING:
    from mpirpc._mpi.library import Request
    from mpirpc._mpi.teams.team import Team

Arrival = tuple[int, Any, Any]  # source, message, the storages that came beside it
_Transfer = tuple[list["Request"], Any]  # with what it delivers or must keep alive

_EPOCHS = 16384  # two tags each, and tags may end at 32767
_ANNOUNCEMENT_BYTES = 64  # at most, and so much more for each size in it:
_SIZE_BYTES = 12
_SLOWEST_BYTES_PER_SECOND = 1e8

# A large transfer cannot be cancelled, so MPI may use its memory for as long as the process lives.
_abandoned: list[object] = []


class Transport:
    """`order[r]` is the team's rank for the rank that callers know as `r`."""

    def __init__(
        self,
        team: Team,
        order: Sequence[int],
        epoch: int,
        *,
        message_bytes: int,
        piece_bytes: int,
        pool: StoragePool,
    ) -> None:
        self._mpi = mpi = library.start()
        self._comm = team.comm
        self._bulk, made = team.comm.Idup()
        team.enter("init_rpc")
        team.wait([made], "init_rpc")
        self._order = order
        self._sources = sorted(range(len(order)), key=order.__getitem__)
        self._whole = 2 * (epoch % _EPOCHS)
        self._announced = self._whole + 1
        self._message_bytes = message_bytes
        self._piece_bytes = piece_bytes
        self._pool = pool
        self._send_lock = threading.RLock()
        self._closed = False
        self._lost: set[int] = set()
        self._started: deque[tuple[int, _Transfer]] = deque()  # sends that `poll` has not seen
        self._leaving: dict[int, deque[_Transfer]] = {}
        self._arriving: dict[int, deque[_Transfer]] = {}
        self._status = mpi.Status()
        self._probe = functools.partial(
            self._comm.Improbe, mpi.ANY_SOURCE, mpi.ANY_TAG, self._status
        )
        self._hurry_until = 0.0
        self.max_buffers = (message_bytes - _ANNOUNCEMENT_BYTES) // _SIZE_BYTES  # for one message
        self.bytes_sent = self.bytes_received = 0
        self.sent: Counter[int] = Counter()  # messages by peer, for those that `send` counts

    def send(
        self,
        to: int,
        message: bytes,
        buffers: Sequence[memoryview] = (),
        keep: object = None,
        counted: bool = True,
    ) -> None:
        """Start a send. The memory of `buffers` must belong to `keep`, and stay unchanged."""
        with self._send_lock:
            if self._closed or to in self._lost:
                return
            self.sent[to] += counted
            self.bytes_sent += len(message)
            try:
                if buffers or len(message) > self._message_bytes:
                    self._send_large(to, message, buffers, keep)
                    return
                request = self._comm.Isend(message, self._order[to], self._whole)
                if not request.Test():
                    self._started.append((to, ([request], None)))
            except self._mpi.Exception as error:
                self._survive(error, (message, keep))

    def _send_large(
        self, to: int, message: bytes, buffers: Sequence[memoryview], keep: object
    ) -> None:
        sizes = [len(buffer) for buffer in buffers]
        size = sum(sizes)
        self.bytes_sent += size
        if len(message) + _SIZE_BYTES * len(sizes) + _ANNOUNCEMENT_BYTES <= self._message_bytes:
            announcement = marshal.dumps((self._piece_bytes, sizes, message))
        else:
            announcement = marshal.dumps((self._piece_bytes, sizes, len(message)))
            buffers = [memoryview(message), *buffers]
        rank = self._order[to]
        requests = [self._comm.Isend(announcement, rank, self._announced)]
        for buffer in buffers:
            requests += [self._bulk.Isend(p, rank) for p in pieces(buffer, self._piece_bytes)]
        self._started.append((to, (requests, keep)))
        self._hurry(size + len(message))

    def _hurry(self, size: int) -> None:
        start = max(self._hurry_until, time.monotonic() + 0.002)
        self._hurry_until = start + size / _SLOWEST_BYTES_PER_SECOND

    @property
    def transferring(self) -> bool:
        return bool(self._started or self._leaving or self._arriving)

    def hurried(self, now: float) -> bool:
        """Whether a large transfer is under way, which moves only as fast as it is polled."""
        return now < self._hurry_until

    def poll(self) -> Arrival | None:
        """Make progress, and return the next whole message, if there is one."""
        try:
            if self._started or self._leaving or self._arriving:
                arrival = self._advance()
                if arrival is not None:
                    return arrival
            # A probe looks first and makes progress after, so a new message shows at the second.
            if (matched := self._probe()) is None and (matched := self._probe()) is None:
                return None
            status = self._status
            source, tag = self._sources[status.Get_source()], status.Get_tag()
            data = bytearray(status.Get_count())
            request = matched.Irecv(data)
            is_here = request.Test()
        except self._mpi.Exception as error:
            self._survive(error, None)
            return None
        self.bytes_received += len(data)
        if is_here and tag == self._whole and source not in self._arriving:
            return source, data, ()
        self._arriving.setdefault(source, deque()).append(([request], (tag, data, ())))
        if not is_here:
            self._hurry(len(data))
        return self._advance()

    def _receive_large(
        self, source: int, piece_bytes: int, sizes: list[int], message: Any
    ) -> _Transfer:
        storages = [self._pool.take(size) for size in sizes]
        buffers = [memory_at(s.data_ptr(), n) for s, n in zip(storages, sizes, strict=True)]
        if isinstance(message, int):
            message = self._pool.take_array(message).data
            buffers.insert(0, message)
        size = sum(map(len, buffers))
        self.bytes_received += size
        rank = self._order[source]
        try:
            parts = [piece for buffer in buffers for piece in pieces(buffer, piece_bytes)]
            requests = [self._bulk.Irecv(part, rank) for part in parts]
        except self._mpi.Exception as error:
            self._survive(error, (message, storages))
            return [], (None, None, None)
        self._hurry(size)
        return requests, (self._whole, message, storages)

    def _advance(self) -> Arrival | None:
        while self._started:
            to, started = self._started.popleft()
            self._leaving.setdefault(to, deque()).append(started)
        for to in list(self._leaving):
            while to in self._leaving and self._pop_finished(self._leaving, to):
                pass
        for source in list(self._arriving):
            while source in self._arriving:
                transfer = self._pop_finished(self._arriving, source)
                if transfer is None:
                    break
                tag, data, storages = transfer[1]
                if tag == self._whole:
                    return source, data, storages
                # Any other tag is left over from an earlier `init_rpc`.
                if tag == self._announced and source not in self._lost:
                    large = self._receive_large(source, *marshal.loads(data))
                    self._arriving.setdefault(source, deque()).appendleft(large)
        return None

    def _pop_finished(self, queues: dict[int, deque[_Transfer]], peer: int) -> _Transfer | None:
        queue = queues[peer]
        try:
            finished = self._mpi.Request.Testall(queue[0][0])
        except self._mpi.Exception as error:
            self._survive(error, queues.pop(peer))
            return None
        if not finished:
            if peer in self._lost:
                _abandoned.append(queues.pop(peer))
            return None
        transfer = queue.popleft()
        if not queue:
            del queues[peer]
            if not self.transferring:
                self._hurry_until = 0.0
        return transfer

    def _survive(self, error: Exception, keep: object) -> None:
        """Go on after an error that a dead rank caused. The watch reports who it was."""
        if not library.tolerates_faults():
            raise error
        if keep is not None:
            _abandoned.append(keep)
        self._comm.Ack_failed()

    def lose(self, rank: int) -> None:
        """Send nothing more to this rank, and give up on transfers with it."""
        self._lost.add(rank)

    def close(self, clean: bool) -> None:
        """Stop using MPI. Nobody may poll during this, or after it."""
        with self._send_lock:
            self._closed = True
        if self.transferring:
            _abandoned.append((self._started, self._leaving, self._arriving))
        elif clean:
            self._bulk.Free()
