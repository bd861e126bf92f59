"""Moves RPC messages between ranks, in order between each pair. It does not look inside them.

A small message is one send. A large one is announced that way, and follows as a flow on a second
communicator. Messages are probed for, not received into posted buffers: on MPICH 5.0 a receive from
any source never completes if its message has already arrived over the network.

Any thread may send; `_lock` guards the outboxes. One thread at a time may `poll`, which the caller
sees to. After an exception in `poll` the caller must not poll again. After one in a send, the
channel reports it and sends nothing more.
"""

from __future__ import annotations

import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from mpirpc._memory import quarantine
from mpirpc._memory.pool import StoragePool
from mpirpc._memory.views import Loan
from mpirpc._mpi import library
from mpirpc._mpi.transfer import bulk, staged
from mpirpc._mpi.transfer.inbox import Attachments, Inbox
from mpirpc._mpi.transfer.outbox import BUFFER_BYTES, Delayed, Outbox, Tags
from mpirpc._mpi.transfer.routes import Routes

if TYPE_CHECKING:
    from mpirpc._mpi.teams.team import Team

Arrival = tuple[int, bytes | bytearray, Attachments | None]  # the source comes first

_EPOCHS = bulk.TAGS // len(Tags._fields)
_PATIENCE_SECONDS = 0.002
_SLOWEST_BYTES_PER_SECOND = 1e8


class Channel:
    """`order[r]` is the team's rank for the rank that callers know as `r`.

    A message may have a token, which `on_unsent` is given if the message never leaves.
    """

    def __init__(
        self,
        team: Team,
        order: Sequence[int],
        epoch: int,
        *,
        message_bytes: int,
        piece_bytes: int,
        pool: StoragePool,
        on_unsent: Callable[[Any], object],
        on_broken: Callable[[BaseException], object],
    ) -> None:
        self._mpi = mpi = library.start()
        self._comm = team.comm
        self._bulk_comm, made = team.comm.Idup()
        team.enter("init_rpc")
        team.wait([made], "init_rpc")
        self._order = order
        self.routes = Routes(team.rank)
        self._sources = sorted(range(len(order)), key=order.__getitem__)
        first_tag = len(Tags._fields) * (epoch % _EPOCHS)
        self._tags = Tags(first_tag, first_tag + 1, first_tag + 2)
        self._whole = self._tags.whole
        self._message_bytes = message_bytes
        self._piece_bytes = min(piece_bytes, bulk.PIECE_BYTES)
        self._pool, self._sink = pool, bulk.Sink()
        self._on_unsent, self._on_broken = on_unsent, on_broken
        self._lock = threading.RLock()
        self._is_open = self._is_sound = True
        self._is_advancing = False
        self._lost: set[int] = set()
        self._outboxes: dict[int, Outbox] = {}
        self._sending: dict[int, Outbox] = {}  # those that are busy
        self._inboxes: dict[int, Inbox] = {}  # only those that are not empty
        self.following: deque[Arrival] = deque()  # the rest of a batch, due before the next `poll`
        self._status = mpi.Status()
        self._probe = functools.partial(
            self._comm.Improbe, mpi.ANY_SOURCE, mpi.ANY_TAG, self._status
        )
        self._poll_until = 0.0
        self.bytes_sent = self.bytes_received = 0

    def send(self, to: int, message: bytes, token: object = None, is_counted: bool = True) -> bool:
        """Start to send a small message. False if it must wait for a later `poll`."""
        with self._lock:
            try:
                outbox = self._outboxes.get(to) or self._add_outbox(to)
                if outbox.room <= 0 or outbox.backlog or not self._is_open:
                    if not self._admit(outbox, len(message), token, is_counted):
                        return True
                    outbox.add(message, token)
                    return self._advance(to, outbox)
                outbox.counted += is_counted
                outbox.room -= 1 + len(message) // BUFFER_BYTES
                self.bytes_sent += len(message)
                request = self._comm.Isend(message, outbox.rank, self._whole)
                if request.Test():
                    return True
                outbox.unfinished.append(request)
                self._sending[to] = outbox
                return False
            except BaseException as error:
                self._fail(to, error)
                return True

    def send_large(
        self,
        to: int,
        head: bytes,
        body: bytes,
        loans: Sequence[Loan],
        is_guarded: bool,
        token: object,
        ends: Sequence[staged.Ends] = (),
    ) -> None:
        """Start to send `head + body`, and beside it memory that must stay unchanged.

        If `is_guarded`, the memory is not ours, and the receiver is told whether it did. `ends`
        gives the devices of the last loans, if either is a GPU.
        """
        has_body = len(body) > self._message_bytes
        if has_body:
            loans = [Loan(memoryview(body)), *loans]
        else:
            head += body
        sizes = [len(loan.view) for loan in loans]
        size = len(head) + sum(sizes)
        with self._lock:
            try:
                outbox = self._outboxes.get(to) or self._add_outbox(to)
                if self._admit(outbox, size, token, True):
                    outbox.add_large(
                        head, has_body, loans, sizes, self._piece_bytes, is_guarded, ends, token
                    )
                    if ends:
                        self._expect(size)
                    self._advance(to, outbox)
            except BaseException as error:
                self._fail(to, error)

    def send_later(self, to: int, message: Delayed, size: int, token: object) -> None:
        """Queue a small message that a GPU has yet to finish."""
        with self._lock:
            try:
                outbox = self._outboxes.get(to) or self._add_outbox(to)
                if self._admit(outbox, size, token, True):
                    outbox.backlog.append((message, size, token))
                    self._expect(size)
                    self._advance(to, outbox)
            except BaseException as error:
                self._fail(to, error)

    def _add_outbox(self, to: int) -> Outbox:
        outbox = Outbox(self._comm, self._bulk_comm, self._order[to], self._tags, self.routes)
        return self._outboxes.setdefault(to, outbox)

    def _admit(self, outbox: Outbox, size: int, token: object, is_counted: bool) -> bool:
        if outbox.is_closed or not self._is_open:
            if token:
                self._on_unsent(token)
            return False
        outbox.counted += is_counted
        self.bytes_sent += size
        return True

    def _advance(self, to: int, outbox: Outbox) -> bool:
        """True if the outbox has finished."""
        self._sending[to] = outbox
        if self._is_advancing:  # a finalizer is sending from the middle of this
            return False
        self._is_advancing = True
        moving = outbox.advance()
        self._is_advancing = False
        if moving:
            self._expect(moving)
        if outbox.is_busy:
            return False
        del self._sending[to]
        if not (self._sending or self._inboxes):
            self._poll_until = 0.0
        return True

    def _fail(self, to: int, error: BaseException) -> None:
        self._is_advancing = False
        quarantine.leak(error)  # its frames hold whatever was being sent
        if self._is_death(error):
            self.lose(to)
            return
        self._is_open = self._is_sound = False
        self._on_broken(error)
        raise error

    def _is_death(self, error: BaseException) -> bool:
        """Whether a dead rank caused this, and the job goes on. The monitor says who it was."""
        if isinstance(error, self._mpi.Exception) and library.tolerates_faults():
            self._comm.Ack_failed()
            return True
        return False

    def _expect(self, size: int) -> None:
        until = time.monotonic() + _PATIENCE_SECONDS + size / _SLOWEST_BYTES_PER_SECOND
        self._poll_until = max(self._poll_until, until)

    def wants_polling(self, now: float) -> bool:
        """Whether a transfer is moving, which it does only as fast as it is polled."""
        return now < self._poll_until

    @property
    def is_busy(self) -> bool:
        return bool(self._sending or self._inboxes)

    def is_lending(self, to: int) -> bool:
        """Whether memory is still to be read for this peer."""
        return to in self._outboxes and bool(self._outboxes[to].flows)

    def counts(self) -> dict[int, int]:
        """How many counted messages have been sent to each peer."""
        return {to: outbox.counted for to, outbox in self._outboxes.copy().items()}

    def poll(self, looks: int = 2) -> Arrival | None:
        """Make progress, and return the next whole message, if there is one.

        A probe looks first and makes progress after, so a new message shows at the second. More
        `looks` notice one sooner than more polls would.
        """
        if self._sending:
            self._advance_outboxes()
            looks = 2
        if self._inboxes:
            if arrival := self._take():
                return arrival
            looks = 2
        try:
            probe = self._probe
            while (matched := probe()) is None:
                if not (looks := looks - 1):
                    return None
            status = self._status
            source, tag = self._sources[status.source], status.tag
            data = bytearray(status.count)
            request = matched.Irecv(data)
            is_here = request.Test()
        except self._mpi.Exception as error:
            if not self._is_death(error):
                raise
            return None
        self.bytes_received += len(data)
        if is_here and tag == self._whole and source not in self._inboxes:
            return source, data, None
        if is_here and tag == self._tags.urgent:
            return source, data, None
        if tag not in self._tags or source in self._lost:  # such as one of an earlier `init_rpc`
            if not is_here:
                quarantine.leak(request)
            return None
        if source not in self._inboxes:
            rank = self._order[source]
            self._inboxes[source] = Inbox(
                self._bulk_comm, rank, self._pool, self._sink, self.routes
            )
        self._inboxes[source].add(request, data, tag == self._tags.batch)
        if not is_here:
            self._expect(len(data))
        return self._take()

    def _advance_outboxes(self) -> None:
        with self._lock:
            for to, outbox in list(self._sending.items()) if self._is_open else ():
                try:
                    self._advance(to, outbox)
                except BaseException as error:
                    self._fail(to, error)

    def _take(self) -> Arrival | None:
        for source, inbox in list(self._inboxes.items()):
            try:
                taken = inbox.take()
            except self._mpi.Exception as error:
                if not self._is_death(error):
                    raise
                taken = None
                self.lose(source)
            if taken is not None:
                del self._inboxes[source]
                if inbox.items:
                    self.following += [(source, data, None) for data in inbox.take_small()]
                if not inbox.is_empty:
                    self._inboxes[source] = inbox  # at the end, so that peers take turns
                elif not (self._sending or self._inboxes):
                    self._poll_until = 0.0
                data, attachments = taken
                self.bytes_received += attachments.size if attachments else 0
                return source, data, attachments
            if source in self._lost:
                self._inboxes.pop(source).abandon()
            elif inbox.moving:
                self._expect(inbox.moving)
        return None

    def lose(self, rank: int) -> None:
        """Send nothing more to this rank, and give up on transfers with it."""
        with self._lock:
            self._lost.add(rank)
            self._sending.pop(rank, None)
            for token in (self._outboxes.get(rank) or self._add_outbox(rank)).close():
                self._on_unsent(token)

    def send_last(self, peers: Sequence[int], message: bytes) -> None:
        """Send a message that arrives whatever is stuck before it, and then no other."""
        with self._lock:
            self._is_open = False
            for to in peers:
                outbox = self._outboxes.get(to) or self._add_outbox(to)
                try:
                    if not outbox.is_closed:
                        outbox.send_last(message, self._is_sound)
                except self._mpi.Exception as error:
                    if not self._is_death(error):
                        raise

    def close(self, clean: bool) -> None:
        """Stop using MPI. Nobody may poll during this, or after it."""
        with self._lock:
            self._is_open, clean = False, clean and not self.is_busy
            if not self._is_sound:
                quarantine.leak([list(box.flows) for box in self._outboxes.values()])
            for outbox in self._outboxes.values():
                if clean:
                    outbox.settle_receipt()
                outbox.close()
            for inbox in self._inboxes.values():
                inbox.abandon()
            self._sending, self._inboxes = {}, {}
            self.routes.close(clean)
        if clean:
            self._bulk_comm.Free()
