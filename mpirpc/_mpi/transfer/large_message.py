"""A large message on its way in: the memory that it is received into, and its flow.

If there is no memory for it, its flow is drained, and the message is handed on with its size in
place of its content, so that its call can be failed.

There is no lock: only the thread that polls the channel uses one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from mpirpc._memory.gpu import ipc
from mpirpc._memory.gpu.buffers import Shortage
from mpirpc._memory.pool import StoragePool, array_on
from mpirpc._memory.views import Loan, memory_at
from mpirpc._mpi.transfer import bulk, flows, staged
from mpirpc._mpi.transfer.routes import Pair, Routes, SharedArea

if TYPE_CHECKING:
    from mpirpc._mpi.library import Comm


class Receiver(NamedTuple):
    """What all large messages to one rank share."""

    comm: Comm  # for flows
    pool: StoragePool
    sink: bulk.Sink
    routes: Routes


class LargeMessage:
    """Making one takes its memory and opens its flow. `Outbox.add_large` wrote the announcement."""

    shortage = ""  # which memory was lacking, if a GPU is involved; reads well after "has"

    def __init__(self, announcement: tuple[Any, ...], rank: int, receiver: Receiver) -> None:
        self.head, self._has_body, sizes, tag, piece_bytes, is_guarded, places = announcement
        comm, pool, sink, routes = receiver
        self.size: int = sum(sizes)  # of the whole flow, in bytes
        self.storages: list[torch.UntypedStorage] = []  # one for each loan of the sender
        self.is_missing = False  # there was no memory, so the flow is drained
        links: list[SharedArea | None] = []
        for source, target, is_linked in places:
            pair = Pair(rank, source, routes.rank, target)
            links.append(routes.links[pair] if is_linked else None)
        loans: list[Loan] = []
        try:
            for at, size in enumerate(sizes):
                if places and (target := places[at][1]) != "cpu":
                    loans.append(staged.allocate(size, torch.device(target)))
                else:
                    storage = pool.take(size)
                    loans.append(Loan(memory_at(storage.data_ptr(), size), (storage,)))
                self.storages.append(loans[-1].storages[0])
        except (MemoryError, RuntimeError) as error:
            if places:
                is_named = isinstance(error, Shortage)
                self.shortage = str(error) if is_named else f"no memory ({error})"
            elif not isinstance(error, MemoryError):  # only a GPU's driver raises the other
                raise
            self.storages, self.is_missing = [], True
            loans, links = _drains(sink, sizes, links or [None] * len(sizes), piece_bytes)
        self.flow = flows.open_inflow(comm, rank, tag, loans, piece_bytes, is_guarded, links)

    def take_body(self) -> memoryview | None:
        """Take the message's body out of `storages`, if it was too long for the announcement."""
        return array_on(self.storages.pop(0)).data if self._has_body and self.storages else None


def _drains(
    sink: bulk.Sink, sizes: Sequence[int], links: Sequence[SharedArea | None], piece_bytes: int
) -> tuple[list[Loan], list[SharedArea | None]]:
    """Return a loan of the sink for each piece of these buffers, and each such loan's link."""
    loans: list[Loan] = []
    their_links: list[SharedArea | None] = []
    for size, link in zip(sizes, links, strict=True):
        pieces = sink.in_place_of([size], ipc.SLOT_BYTES if link else piece_bytes)
        loans += pieces
        their_links += [link] * len(pieces)
    return loans, their_links
