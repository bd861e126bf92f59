"""What this rank has yet to send to one peer. The channel's lock guards it.

For each message that a peer has not taken, MPI holds a buffer from a pool that all peers share. If
we simply sent everything, one frozen peer would use up the pool, and stop our messages to all
others. So after every few buffers' worth, one send is synchronous. It serves as a receipt: it
completes only once the peer has taken it. The next receipt is not sent before then, and messages
wait here meanwhile. They later leave together, as one batch.

Messages also wait here during a *burst*, which is a run of sends with no poll between them. A batch
costs both ranks far less than its messages would one by one. The next poll sends what is left.
"""

from __future__ import annotations

import itertools
import marshal
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from mpirpc._memory import quarantine
from mpirpc._memory.views import Loan
from mpirpc._mpi.transfer import bulk, flows, staged
from mpirpc._mpi.transfer.doorbell import ARMED, Bell
from mpirpc._mpi.transfer.routes import Pair, Routes, SharedArea

if TYPE_CHECKING:
    from mpirpc._mpi.library import Comm, Request

BUFFER_BYTES = 8192  # about what one of MPI's buffers holds
_BUFFERS_PER_RECEIPT = 8
_BATCH_BYTES = 64 << 10
_BEFORE_BURST = 2  # a burst begins once more than this many are queued with no poll between them
_BURST_BATCH = 32  # the messages in one batch of a burst
_EAGER_BYTES = 1024  # MPI delivers a message of this size with no further polling by its sender
_PIECES_IN_FLIGHT = 8  # over all flows; no further flow begins while there are so many


class Tags(NamedTuple):
    """The tags of one `init_rpc`, each of which says what a send holds."""

    whole: int  # one message
    batch: int  # a list of messages and announcements
    urgent: int  # one message, which does not wait for large ones before it


Item = bytes | tuple[object, ...]  # a message, or the announcement of a large one


class Outbox:
    def __init__(
        self, comm: Comm, bulk_comm: Comm, rank: int, tags: Tags, routes: Routes, bell: Bell
    ) -> None:
        self.rank, self.bell = rank, bell
        self.counted = 0  # the messages that `Channel.counts` reports
        # How many more of MPI's buffers may be used before a receipt is due. It is 0 once closed.
        self.room = _BUFFERS_PER_RECEIPT - 1
        self.is_closed = False
        # What has not been given to MPI yet: each item with its size and its token.
        self.backlog: deque[tuple[Item, int, object]] = deque()
        self.unfinished: deque[Request] = deque()  # sends that still need polling
        self.flows: deque[flows.Outflow] = deque()
        self._comm, self._bulk_comm, self._tags, self._routes = comm, bulk_comm, tags, routes
        self._receipt: Request | None = None
        self._flow_numbers = itertools.count()
        self._polls = self._added = 0  # the channel's count of polls, and the messages since then

    @property
    def is_busy(self) -> bool:
        return bool(self.backlog or self.unfinished or self.flows)

    def add(self, message: bytes, token: object, polls: int) -> bool:
        """Queue a small message. Return False if it should wait for others of its burst."""
        self.backlog.append((message, len(message), token))
        self._added = 1 + (self._added if polls == self._polls else 0)
        self._polls = polls
        return self._added <= _BEFORE_BURST or not self._added % _BURST_BATCH

    def add_large(
        self,
        head: bytes,
        has_body: bool,
        loans: Sequence[Loan],
        sizes: list[int],
        piece_bytes: int,
        is_guarded: bool,
        ends: Sequence[staged.Ends],
        token: object,
    ) -> None:
        """Queue a large message's announcement, and open its flow. See `Channel.send_large`.

        With `has_body`, the first of the loans is the message's body.
        """
        tag = next(self._flow_numbers) % bulk.TAGS
        links: list[SharedArea | None] = []
        # For each buffer: its source device, its target device, and whether it goes over a link.
        # The list is empty if every buffer is on the host at both ends.
        places = []
        if ends:
            piece_bytes = min(piece_bytes, staged.PIECE_BYTES)
            for source, target in [("cpu", "cpu")] * (len(loans) - len(ends)) + [*ends]:
                link = self._routes.links.get(Pair(self._routes.rank, source, self.rank, target))
                links.append(link)
                places.append((source, target, link is not None))
        flow = flows.open_outflow(
            self._bulk_comm, self.rank, tag, loans, piece_bytes, is_guarded, links
        )
        announcement = (head, has_body, sizes, tag, piece_bytes, is_guarded, places)
        self.backlog.append((announcement, len(head), token))
        self.flows.append(flow)

    def advance(self) -> int:
        """Send what may go now. Return about how many bytes are in flight, or 0 if none moved."""
        moving, has_sent = 0, False
        while self.backlog:
            if self.room <= 0 and not (self._receipt is None or self._receipt.Test()):
                break
            moving += self._send_batch(is_receipt=self.room <= 0)
            has_sent = True
        while self.unfinished and self.unfinished[0].Test():
            self.unfinished.popleft()
            has_sent = True  # MPI may have had no buffer for it until now
        if has_sent and self.bell.words[ARMED]:
            self.bell.ring()
        if not (self.backlog or self.unfinished):
            moving = 0
        return moving + self._advance_flows() if self.flows else moving

    def _send_batch(self, is_receipt: bool) -> int:
        """Send the first items of the backlog as one message, and return its length."""
        items: list[Item] = []
        size = 0
        while len(items) < len(self.backlog):
            item, length, _ = self.backlog[len(items)]
            if items and size + length > _BATCH_BYTES:
                break
            items.append(item)
            size += length
        if len(items) == 1 and isinstance(items[0], bytes):
            data, tag = items[0], self._tags.whole
        else:
            data, tag = marshal.dumps(items), self._tags.batch
        if is_receipt:
            request = self._receipt = self._comm.Issend(data, self.rank, tag)
            self.room = _BUFFERS_PER_RECEIPT
        else:
            request = self._comm.Isend(data, self.rank, tag)
        if not is_receipt or len(data) > _EAGER_BYTES:
            self.unfinished.append(request)
        self.room -= 1 + len(data) // BUFFER_BYTES
        for _ in items:  # only now, so that a finalizer's message cannot overtake these
            self.backlog.popleft()
        return len(data)

    def _advance_flows(self) -> int:
        """Advance the oldest flows, and return the bytes in flight of those that moved."""
        at = in_flight = moving = 0
        while at < len(self.flows) and in_flight < _PIECES_IN_FLIGHT:
            flow = self.flows[at]
            if (size := flows.advance(flow)) is None:
                del self.flows[at]
                continue
            moving += size
            in_flight += flow.pieces_in_flight
            at += 1
        return moving

    def send_last(self, message: bytes, is_sound: bool) -> None:
        """Send a last message at once, without waiting for a receipt.

        The backlog goes before it, unless an exception may have damaged it (`is_sound` is false) or
        a flow is under way. In those cases the message is urgent, and overtakes the others.
        """
        while is_sound and self.backlog and not self.flows:
            self._send_batch(is_receipt=False)
        tag = self._tags.whole if is_sound and not self.flows else self._tags.urgent
        self.unfinished.append(self._comm.Isend(message, self.rank, tag))
        self.bell.ring()

    def close(self) -> list[object]:
        """Send nothing more, and return the tokens of the messages that never left."""
        self.is_closed, self.room = True, 0
        tokens = [token for _, _, token in self.backlog if token]
        for flow in self.flows:
            if flow.pieces_in_flight:
                flow.abandon()
        if lent := [request for request in (self._receipt, *self.unfinished) if request]:
            quarantine.leak(lent)  # each holds its buffer
        self.backlog, self.unfinished, self.flows, self._receipt = deque(), deque(), deque(), None
        return tokens

    def settle_receipt(self) -> None:
        """Let go of the last receipt, if the peer has taken it."""
        if self._receipt is not None and self._receipt.Test():
            self._receipt = None
