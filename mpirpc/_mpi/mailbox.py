"""Small pickled messages that never block, whatever state the peer is in. Not thread-safe."""

from __future__ import annotations

import pickle
from typing import TYPE_CHECKING, Any

from mpirpc._mpi import library

if TYPE_CHECKING:
    from mpirpc._mpi.library import Comm, Request

TAG = 0


class Mailbox:
    """Sends are synchronous, so that a rank can tell when nothing of its own is left in flight."""

    def __init__(self, comm: Comm) -> None:
        self.errors: dict[int, str] = {}  # by peer, for whoever cares to take them
        self._mpi = library.start()
        self._comm = comm
        self._status = self._mpi.Status()
        self._sends: list[tuple[int, Request, bytes]] = []
        self._receives: list[tuple[int, Request, bytearray]] = []

    def send(self, peer: int, message: object) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        try:
            self._sends.append((peer, self._comm.Issend(data, peer, TAG), data))
        except self._mpi.Exception as error:
            self.errors[peer] = str(error)

    def behind(self) -> set[int]:
        """The peers that have not yet taken all that was sent to them."""
        self._sends = [send for send in self._sends if not self._is_over(*send[:2])]
        return {peer for peer, _, _ in self._sends}

    def is_receiving(self) -> bool:
        return bool(self._receives)

    def receive(self) -> list[tuple[int, Any]]:
        """The messages that have arrived, each with its sender."""
        # A probe that finds nothing makes progress, so the next one may find something.
        while message := self._probe() or self._probe():
            data = bytearray(self._status.Get_count())
            self._receives.append((self._status.source, message.Irecv(data), data))
        arrived, pending = [], []
        for peer, request, data in self._receives:
            if not self._is_over(peer, request):
                pending.append((peer, request, data))
            elif peer not in self.errors:
                arrived.append((peer, pickle.loads(data)))
        self._receives = pending
        return arrived

    def _probe(self) -> Any:
        try:
            return self._comm.Improbe(self._mpi.ANY_SOURCE, TAG, self._status)
        except self._mpi.Exception:
            return None  # a rank has died, and that is not yet acknowledged

    def _is_over(self, peer: int, request: Request) -> bool:
        try:
            return request.Test()
        except self._mpi.Exception as error:
            self.errors[peer] = str(error)
            return True
