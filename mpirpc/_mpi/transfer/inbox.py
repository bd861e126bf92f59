"""What one peer has sent, and this rank has yet to hand on in order. Only the poller uses it.

Memory for a large message is taken when its turn comes. If there is none, its flow is drained, and
the message is handed on with its size in place of its content.
"""

from __future__ import annotations

import marshal
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from mpirpc._memory import quarantine
from mpirpc._memory.pool import StoragePool, array_on
from mpirpc._memory.views import Loan, memory_at
from mpirpc._mpi.transfer import bulk, staged
from mpirpc._mpi.transfer.outbox import Announcement
from mpirpc._mpi.transfer.routes import Routes

if TYPE_CHECKING:
    from mpirpc._mpi.library import Comm, Request


class Cargo(NamedTuple):
    """What came in a large message's flow."""

    body: memoryview | None
    storages: Sequence[torch.UntypedStorage]
    size: int
    is_missing: bool  # there was no memory for it
    is_intact: bool
    shortage: str  # what it was short of, if it has buffers for a GPU


_Large = tuple[Announcement, bulk.Inflow | staged.Inflow, list[torch.UntypedStorage], str]


class Inbox:
    def __init__(
        self, bulk_comm: Comm, rank: int, pool: StoragePool, sink: bulk.Sink, routes: Routes
    ) -> None:
        self._routes = routes
        self.moving = 0  # the bytes on their way, if the last `take` saw any move
        self._comm, self._rank, self._pool, self._sink = bulk_comm, rank, pool, sink
        self._receives: deque[tuple[Request, bytearray, bool]] = deque()
        self.items: deque[bytes | bytearray | tuple[object, ...]] = deque()
        self._large: _Large | None = None

    @property
    def is_empty(self) -> bool:
        return not (self._receives or self.items or self._large)

    def add(self, request: Request, data: bytearray, is_batch: bool) -> None:
        self._receives.append((request, data, is_batch))

    def take(self) -> tuple[bytes | bytearray, Cargo | None] | None:
        """The next message, if all of it is here."""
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
            self._large = self._begin(tuple.__new__(Announcement, item))
        announcement, flow, storages, shortage = self._large
        before = flow.pieces_moved, flow.pieces_in_flight
        if not flow.advance():
            if before != (flow.pieces_moved, flow.pieces_in_flight):
                self.moving = flow.bytes_in_flight
            return None
        self._large, is_missing = None, not storages
        body = array_on(storages.pop(0)).data if announcement.has_body and storages else None
        size = sum(announcement.sizes)
        return announcement.head, Cargo(body, storages, size, is_missing, flow.is_intact, shortage)

    def take_small(self) -> list[bytes | bytearray]:
        """After a `take` that gave a message, those of its batch up to the next large one."""
        items, small = self.items, []
        while items and not isinstance(item := items[0], tuple):
            small.append(item)
            items.popleft()
        return small

    def _begin(self, announcement: Announcement) -> _Large:
        _, _, sizes, tag, piece_bytes, is_guarded, places = announcement
        if places:
            terms = (self._rank, tag, sizes, places, piece_bytes, is_guarded)
            opened = staged.open_inflow(self._comm, self._routes, *terms, self._pool, self._sink)
            return announcement, *opened
        storages, loans = [], []
        try:
            for size in sizes:
                storages.append(storage := self._pool.take(size))
                loans.append(Loan(memory_at(storage.data_ptr(), size), (storage,)))
        except MemoryError:
            storages, loans = [], self._sink.in_place_of(sizes, piece_bytes)
        flow = bulk.Inflow(self._comm, self._rank, tag, loans, piece_bytes, is_guarded)
        return announcement, flow, storages, ""

    def abandon(self) -> None:
        """Give up on what has not arrived, which MPI may yet write."""
        quarantine.leak((self._receives, self._large))
        if self._large is not None:
            self._large[1].abandon()
