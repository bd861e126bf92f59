"""Moves RPC messages between ranks, in order between each pair. It does not look inside them.

    send -------> Isend ------------------------------+
      | (peer is behind)                              +--> probe --> deliver
      +---------> Outbox --> messages, announcements -+                ^
    send_large -> Outbox --> flow, on a second communicator -----------+

A small message is one send, and in the common case it passes through no queue at either end. A
large one is announced by a small one, and its buffers follow as a flow. The poll that receives an
announcement takes the memory for those buffers, and posts their receives.

Each peer has an `Outbox` for what cannot leave yet. While something from a peer has not fully
arrived, that peer also has an *inbox*, in which its later messages wait. A large message that waits
there takes no memory until its turn comes.

Messages are probed for, not received into posted buffers: on MPICH 5.0 a receive from any source
never completes if its message has already arrived over the network.

Any thread may send; `_lock` guards the outboxes. The lock is reentrant, since a finalizer may send
in the middle of a send. The caller must see to it that one thread at a time calls `poll`, and that
none does after an exception in `poll`. After an exception in a send, the channel calls `on_broken`
and sends nothing more.
"""

from __future__ import annotations

import functools
import marshal
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence, Sized
from typing import TYPE_CHECKING, Any, NamedTuple

from mpirpc._memory import quarantine
from mpirpc._memory.pool import StoragePool
from mpirpc._memory.views import Loan
from mpirpc._mpi import library
from mpirpc._mpi.teams.create import copy_comm
from mpirpc._mpi.transfer import bulk, flows, staged
from mpirpc._mpi.transfer.doorbell import ARMED, Bells
from mpirpc._mpi.transfer.large_message import LargeMessage, Receiver
from mpirpc._mpi.transfer.outbox import BUFFER_BYTES, Outbox, Tags
from mpirpc._mpi.transfer.routes import Routes

if TYPE_CHECKING:
    from mpirpc._mpi.library import Request
    from mpirpc._mpi.teams.team import Team

_EPOCHS = bulk.TAGS // len(Tags._fields)
# After a transfer has moved, `wants_polling` stays true for this long, plus the time that the bytes
# in flight would take at the speed below.
_PATIENCE_SECONDS = 0.002
_SLOWEST_BYTES_PER_SECOND = 1e8


class _Receiving(NamedTuple):
    """A message or a batch that MPI has matched, and may not have finished receiving."""

    request: Request
    data: bytearray
    is_batch: bool


# Its items are small messages, announcements (plain tuples), `_Receiving`s and a `LargeMessage`.
_Inbox = deque[Any]


class Channel:
    """One rank's end, for one `init_rpc`.

    Args:
        team: The channel uses its communicator, and a duplicate of it for flows.
        order: `order[r]` is the team's rank for the rank that callers know as `r`.
        epoch: The number of the `init_rpc`. It picks the tags, so that a late message of an
            earlier one is dropped.
        bells: A send rings its receiver's bell, if that is armed.
        message_bytes: A longer body goes in the flow, not in the announcement.
        piece_bytes: The most that one piece of a flow carries.
        pool: Where the memory for arriving flows comes from.
        on_unsent: Gets the token of each message that has one and never leaves.
        on_broken: Gets an exception that has left a send halfway.
    """

    # The owner sets these, and `poll` calls them.
    deliver: Callable[[int, bytes | bytearray, LargeMessage | None], object]  # first, the source
    ask_for_more: Callable[[], object]  # lets the owner send those of `to_come` that are ready

    def __init__(
        self,
        team: Team,
        order: Sequence[int],
        epoch: int,
        *,
        bells: Bells,
        message_bytes: int,
        piece_bytes: int,
        pool: StoragePool,
        on_unsent: Callable[[Any], object],
        on_broken: Callable[[BaseException], object],
    ) -> None:
        self._mpi = mpi = library.start()
        self._comm = team.comm
        self._bulk_comm = copy_comm(team, "init_rpc")
        self._order, self._bells = order, bells
        self.routes = Routes(team.rank)
        self._sources = sorted(range(len(order)), key=order.__getitem__)  # the inverse of `order`
        first_tag = len(Tags._fields) * (epoch % _EPOCHS)
        self._tags = Tags(first_tag, first_tag + 1, first_tag + 2)
        self._whole, self._urgent = self._tags.whole, self._tags.urgent
        self._message_bytes = message_bytes
        self._piece_bytes = min(piece_bytes, bulk.PIECE_BYTES)
        self._receiver = Receiver(self._bulk_comm, pool, bulk.Sink(), self.routes)
        self._on_unsent, self._on_broken = on_unsent, on_broken
        self._lock = threading.RLock()
        self._is_open = True  # messages are accepted
        self._is_sound = True  # no exception has left a send halfway
        self._is_advancing = False
        self._lost: set[int] = set()
        self._outboxes: dict[int, Outbox] = {}
        self._sending: dict[int, Outbox] = {}  # the outboxes that have work left
        self._inboxes: dict[int, _Inbox] = {}
        self._polls = 0
        self._status = mpi.Status()
        self._probe = functools.partial(
            self._comm.Improbe, mpi.ANY_SOURCE, mpi.ANY_TAG, self._status
        )
        self._poll_until = 0.0
        self.to_come: Sized = ()  # not empty while the owner holds messages that it has yet to send
        self.bytes_sent = self.bytes_received = 0

    def send(self, to: int, message: bytes, token: object = None, is_counted: bool = True) -> bool:
        """Start to send a small message. Return False if it needs later polls to get out.

        True means that nothing is left to do: the message has left, or it was dropped because the
        peer is lost or the channel closed. `counts` leaves out a message unless it `is_counted`.
        """
        with self._lock:
            try:
                outbox = self._outboxes.get(to) or self._add_outbox(to)
                if outbox.room <= 0 or outbox.backlog or not self._is_open:
                    if not self._admit(outbox, len(message), token, is_counted):
                        return True
                    if outbox.add(message, token, self._polls):
                        return self._advance(to, outbox)
                    self._sending[to] = outbox
                    return False
                outbox.counted += is_counted
                request = self._comm.Isend(message, outbox.rank, self._whole)
                if outbox.bell.words[ARMED]:
                    outbox.bell.ring()
                outbox.room -= 1 + (size := len(message)) // BUFFER_BYTES
                self.bytes_sent += size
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
        """Start to send `head + body`, and with it `loans`, whose memory must stay unchanged.

        Pass `is_guarded` if the memory is the program's: the receiver is then told whether it did
        stay unchanged. If some buffers are on a GPU at either end, they come last, and `ends` gives
        their source and target devices.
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
                        self.expect(size)
                    self._advance(to, outbox)
            except BaseException as error:
                self._fail(to, error)

    def _add_outbox(self, to: int) -> Outbox:
        rank, bell = self._order[to], self._bells.of(to)
        outbox = Outbox(self._comm, self._bulk_comm, rank, self._tags, self.routes, bell)
        return self._outboxes.setdefault(to, outbox)

    def _admit(self, outbox: Outbox, size: int, token: object, is_counted: bool) -> bool:
        """Count a message and return True, or report it as unsent if it can no longer leave."""
        if outbox.is_closed or not self._is_open:
            if token:
                self._on_unsent(token)
            return False
        outbox.counted += is_counted
        self.bytes_sent += size
        return True

    def _advance(self, to: int, outbox: Outbox) -> bool:
        """Send what this outbox can send now, and return whether it has finished."""
        self._sending[to] = outbox
        if self._is_advancing:  # a finalizer is sending from the middle of this
            return False
        self._is_advancing = True
        moving = outbox.advance()
        self._is_advancing = False
        if moving:
            self.expect(moving)
        if outbox.is_busy:
            return False
        del self._sending[to]
        if not (self._sending or self._inboxes):
            self._poll_until = 0.0
        return True

    def _fail(self, to: int, error: BaseException) -> None:
        """Handle an exception in a send: lose the peer if it has died, or else break and raise."""
        self._is_advancing = False
        quarantine.leak(error)  # its frames hold whatever was being sent
        if self._is_death(error):
            self.lose(to)
            return
        self._is_open = self._is_sound = False
        self._on_broken(error)
        raise error

    def _is_death(self, error: BaseException) -> bool:
        """Return whether a dead rank caused this error in a job that goes on without it (ULFM).

        The monitor finds out which rank it was.
        """
        if isinstance(error, self._mpi.Exception) and library.tolerates_faults():
            self._comm.Ack_failed()
            return True
        return False

    def expect(self, size: int) -> None:
        """Keep `wants_polling` true for as long as `size` bytes may need to move."""
        until = time.monotonic() + _PATIENCE_SECONDS + size / _SLOWEST_BYTES_PER_SECOND
        self._poll_until = max(self._poll_until, until)

    def wants_polling(self, now: float) -> bool:
        """Return whether a transfer is moving, which it does only as fast as it is polled."""
        return now < self._poll_until

    @property
    def is_busy(self) -> bool:
        return bool(self._sending or self._inboxes or self.to_come)

    def is_lending(self, to: int) -> bool:
        """Return whether MPI has yet to read some loans that were sent to this peer."""
        return to in self._outboxes and bool(self._outboxes[to].flows)

    def counts(self) -> dict[int, int]:
        """Return how many counted messages have been sent to each peer."""
        return {to: outbox.counted for to, outbox in self._outboxes.copy().items()}

    def poll(self, looks: int = 2) -> bool:
        """Make progress, and deliver one peer's complete messages. Return False if there were none.

        `looks` is the number of probes. MPI's probe searches first and makes progress afterwards,
        so a new message shows only at the second. More looks notice a message sooner than more
        polls would, since they cost no Python call.
        """
        self._polls += 1
        if self.to_come:
            self.ask_for_more()
        if self._sending:
            self._advance_outboxes()
            looks = 2
        if self._inboxes:
            for source, inbox in [*self._inboxes.items()]:
                if self._hand_on(source, inbox):
                    return True
            looks = 2
        try:
            probe = self._probe
            while (matched := probe()) is None:
                if not (looks := looks - 1):
                    return False
            status = self._status
            request = matched.Irecv(data := bytearray(size := status.count))
            source, tag, is_here = self._sources[status.source], status.tag, request.Test()
        except self._mpi.Exception as error:
            if not self._is_death(error):
                raise
            return False
        self.bytes_received += size
        if is_here and (source not in self._inboxes if tag == self._whole else tag == self._urgent):
            self.deliver(source, data, None)
            return True
        if tag not in self._tags or source in self._lost:  # drop it; the tag is of another epoch
            if not is_here:
                quarantine.leak(request)
            return False
        inbox = self._inboxes.setdefault(source, deque())
        inbox.append(_Receiving(request, data, tag == self._tags.batch))
        if not is_here:
            self.expect(size)
        return self._hand_on(source, inbox)

    def _advance_outboxes(self) -> None:
        with self._lock:
            for to, outbox in list(self._sending.items()) if self._is_open else ():
                try:
                    self._advance(to, outbox)
                except BaseException as error:
                    self._fail(to, error)

    def _hand_on(self, source: int, inbox: _Inbox) -> bool:
        """Deliver what is complete at the front of an inbox. Return False if nothing was."""
        has_delivered = False
        try:
            while inbox:
                if (kind := type(item := inbox[0])) is _Receiving:
                    if not item.request.Test():
                        break
                    inbox.popleft()
                    inbox.extendleft(
                        marshal.loads(item.data)[::-1] if item.is_batch else [item.data]
                    )
                elif kind is tuple:
                    if has_delivered:  # let the earlier calls run before this takes any memory
                        break
                    inbox[0] = LargeMessage(item, self._order[source], self._receiver)
                elif kind is not LargeMessage:
                    self.deliver(source, inbox.popleft(), None)
                    has_delivered = True
                elif (moving := flows.advance(item.flow)) is None:
                    self.bytes_received += item.size
                    self.deliver(source, item.head, inbox.popleft())
                    has_delivered = True
                else:
                    if moving:
                        self.expect(moving)
                    break
        except self._mpi.Exception as error:
            if not self._is_death(error):
                raise
            # Do not test the failed request again: MPI has freed it, so it would seem complete.
            self.lose(source)
            _abandon(inbox)
        if not inbox:
            del self._inboxes[source]
            if not self.is_busy:
                self._poll_until = 0.0
        elif has_delivered:  # move it to the end, so that peers take turns
            self._inboxes[source] = self._inboxes.pop(source)
        elif source in self._lost:
            _abandon(self._inboxes.pop(source))
        return has_delivered

    def lose(self, rank: int) -> None:
        """Send nothing more to this rank, and give up on transfers with it."""
        with self._lock:
            self._lost.add(rank)
            self._sending.pop(rank, None)
            for token in (self._outboxes.get(rank) or self._add_outbox(rank)).close():
                self._on_unsent(token)

    def send_last(self, peers: Sequence[int], message: bytes) -> None:
        """Send each peer a last message, which arrives even if earlier ones are stuck."""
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
        """Stop using MPI. No thread may poll during this call or after it."""
        with self._lock:
            self._is_open, clean = False, clean and not self.is_busy
            if not self._is_sound:
                quarantine.leak([list(box.flows) for box in self._outboxes.values()])
            for outbox in self._outboxes.values():
                if clean:
                    outbox.settle_receipt()
                outbox.close()
            for inbox in self._inboxes.values():
                _abandon(inbox)
            self._sending, self._inboxes = {}, {}
            self.routes.close(clean)
        if clean:
            self._bulk_comm.Free()


def _abandon(inbox: _Inbox) -> None:
    """Give up on what has not arrived. MPI may yet write to its memory, which is leaked."""
    quarantine.leak([item for item in inbox if type(item) in (_Receiving, LargeMessage)])
    if inbox and type(inbox[0]) is LargeMessage:
        inbox[0].flow.abandon()
    inbox.clear()
