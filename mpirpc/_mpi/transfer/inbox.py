"""What one peer has begun to send, and this rank has yet to hand on, in order.

    _receives --(MPI completes one)--> items --(small)--------------------> take()
                                         +----(announcement)--> _large ---> take()

Messages behind a large one wait until its flow has ended. Memory for a large message is taken only
when its turn comes. If there is none, its flow is drained, and the message is handed on with its
size in place of its content, so that its call can be failed.

There is no lock: only the thread that polls the channel uses an inbox.
"""

from __future__ import annotations

import marshal
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from mpirpc._memory import quarantine
from mpirpc._memory.gpu import ipc
from mpirpc._memory.gpu.buffers import Shortage
from mpirpc._memory.pool import StoragePool, array_on
from mpirpc._memory.views import Loan, memory_at
from mpirpc._mpi.transfer import bulk, flows, staged
from mpirpc._mpi.transfer.outbox import Announcement
from mpirpc._mpi.transfer.routes import Pair, Routes, SharedArea

if TYPE_CHECKING:
    from mpirpc._mpi.library import Comm, Request


class Attachments(NamedTuple):
    """What came in a large message's flow."""

    body: memoryview | None  # the message's body, if that was too long for the announcement
    storages: Sequence[torch.UntypedStorage]  # one for each loan of the sender
    size: int  # of the whole flow, in bytes
    is_missing: bool  # there was no memory, so the flow was drained
    is_intact: bool  # false if the sender's memory changed while it was being sent
    shortage: str  # which memory was lacking, if a GPU is involved; reads well after "has"


# A large message on its way in: its announcement, flow, storages and shortage.
_Large = tuple[Announcement, flows.Inflow, list[torch.UntypedStorage], str]


class Inbox:
    def __init__(
        self, bulk_comm: Comm, rank: int, pool: StoragePool, sink: bulk.Sink, routes: Routes
    ) -> None:
        self._routes = routes
        self.moving = 0  # the bytes in flight, if the last `take` saw a piece move; else 0
        self._comm, self._rank, self._pool, self._sink = bulk_comm, rank, pool, sink
        # Each receive in progress, with its buffer, and whether it is a batch.
        self._receives: deque[tuple[Request, bytearray, bool]] = deque()
        # What has been received: small messages, and the fields of announcements.
        self.items: deque[bytes | bytearray | tuple[object, ...]] = deque()
        self._large: _Large | None = None

    @property
    def is_empty(self) -> bool:
        return not (self._receives or self.items or self._large)

    def add(self, request: Request, data: bytearray, is_batch: bool) -> None:
        self._receives.append((request, data, is_batch))

    def take(self) -> tuple[bytes | bytearray, Attachments | None] | None:
        """Make progress, and return the next message if all of it is here, or else None."""
        self.moving = 0
        if self._large is None:
            if not self.items:
                request, data, is_batch = self._receives[0]
                if not request.Test():
                    return None
                self._receives.popleft()
                self.items += marshal.loads(data) if is_batch else [data]
            item = self.items.popleft()
            if not isinstance(item, tuple):
                return item, None
            self._large = self._allocate_and_open(tuple.__new__(Announcement, item))
        announcement, flow, storages, shortage = self._large
        before = flow.pieces_moved, flow.pieces_in_flight
        if not flow.advance():
            if before != (flow.pieces_moved, flow.pieces_in_flight):
                self.moving = flow.bytes_in_flight
            return None
        self._large, is_missing = None, not storages
        body = array_on(storages.pop(0)).data if announcement.has_body and storages else None
        size = sum(announcement.sizes)
        return announcement.head, Attachments(
            body, storages, size, is_missing, flow.is_intact, shortage
        )

    def take_small(self) -> list[bytes | bytearray]:
        """Return the small messages that follow in the same batch, up to the next large one.

        Call this only after a `take` that returned a message.
        """
        items, small = self.items, []
        while items and not isinstance(item := items[0], tuple):
            small.append(item)
            items.popleft()
        return small

    def _allocate_and_open(self, announcement: Announcement) -> _Large:
        """Take memory for a large message and open its flow, which drains it if there is none."""
        _, _, sizes, tag, piece_bytes, is_guarded, places = announcement
        links: list[SharedArea | None] = []
        for source, target, is_linked in places:
            pair = Pair(self._rank, source, self._routes.rank, target)
            links.append(self._routes.links[pair] if is_linked else None)
        loans: list[Loan] = []
        storages, shortage = [], ""
        try:
            for at, size in enumerate(sizes):
                if places and (target := places[at][1]) != "cpu":
                    loans.append(staged.allocate(size, torch.device(target)))
                else:
                    storage = self._pool.take(size)
                    loans.append(Loan(memory_at(storage.data_ptr(), size), (storage,)))
                storages.append(loans[-1].storages[0])
        except (MemoryError, RuntimeError) as error:
            if places:
                shortage = str(error) if isinstance(error, Shortage) else f"no memory ({error})"
            elif not isinstance(error, MemoryError):  # only a GPU's driver raises the other
                raise
            storages = []
            loans, links = self._drains(sizes, links or [None] * len(sizes), piece_bytes)
        flow = flows.open_inflow(self._comm, self._rank, tag, loans, piece_bytes, is_guarded, links)
        return announcement, flow, storages, shortage

    def _drains(
        self, sizes: Sequence[int], links: Sequence[SharedArea | None], piece_bytes: int
    ) -> tuple[list[Loan], list[SharedArea | None]]:
        """Return a loan of the sink for each piece of these buffers, and each such loan's link."""
        loans: list[Loan] = []
        their_links: list[SharedArea | None] = []
        for size, link in zip(sizes, links, strict=True):
            pieces = self._sink.in_place_of([size], ipc.SLOT_BYTES if link else piece_bytes)
            loans += pieces
            their_links += [link] * len(pieces)
        return loans, their_links

    def abandon(self) -> None:
        """Give up on what has not arrived. MPI may yet write to its memory, which is leaked."""
        quarantine.leak((self._receives, self._large))
        if self._large is not None:
            self._large[1].abandon()
