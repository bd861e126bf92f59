"""Small pickled messages whose sending never blocks, whatever state the peer is in.

For each send that its receiver has yet to see, MPI takes a buffer from a pool that all peers share:
64 of them in MPICH. Sending freely to one frozen rank would empty the pool, and so cut this rank
off from the healthy ones. So only a few sends to one peer are under way at a time. Later messages
wait here, and then leave together in one send.

A mailbox is not thread-safe: its owner guards it with a lock.
"""

from __future__ import annotations

import itertools
import pickle
from collections import defaultdict
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from mpirpc._mpi import library

if TYPE_CHECKING:
    from mpirpc._mpi.library import Comm, Request

TAG = 0
LIMIT = 3  # sends to one peer that may be under way, unless a message says otherwise


class RankMailbox:
    """One rank's end, on a communicator whose tag 0 nothing else uses.

    Sends are synchronous (`Issend`), so that a rank can tell when its peers have taken everything.
    """

    def __init__(self, comm: Comm) -> None:
        self.errors: dict[int, str] = {}  # by peer: MPI's error on a send or a receive
        self._mpi = library.start()
        self._comm = comm
        self._status = self._mpi.Status()
        self._numbers = itertools.count()
        self._sends: dict[int, dict[int, tuple[Request, bytes]]] = {}  # by peer and number
        # By peer: the numbers of the sends that count against the limit.
        self._under_way: dict[int, set[int]] = defaultdict(set)
        # By peer and topic: a pickled message that has not been sent yet, and its limit.
        self._waiting: dict[int, dict[Hashable, tuple[bytes, float]]] = defaultdict(dict)
        self._receives: list[tuple[int, Request, bytearray]] = []

    def send(
        self, peer: int, message: object, topic: Hashable = None, limit: float = LIMIT
    ) -> None:
        """Send a message, as soon as fewer than `limit` sends to `peer` are under way.

        While it waits, a later message on the same `topic` replaces it. None is no topic.
        """
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self._waiting[peer][object() if topic is None else topic] = (data, limit)
        self._forget_finished(peer)
        self._post(peer)

    def withdraw(self, peer: int, topic: Hashable) -> bool:
        """Take back the waiting message on this topic. Return False if it has been sent already."""
        messages = self._waiting.get(peer, {})
        was_waiting = messages.pop(topic, None) is not None
        if was_waiting and not messages:
            del self._waiting[peer]
        return was_waiting

    def note_running(self, peer: int) -> None:
        """Stop counting the earlier sends to a peer that is known to have just been inside MPI.

        The peer's MPI has then taken those sends out of the shared buffers, matched or not.
        """
        self._under_way.pop(peer, None)

    def flush(self, limit: float = 0) -> None:
        """Send the waiting messages that may leave now, under their own limit or under `limit`."""
        for peer in list(self._sends):
            self._forget_finished(peer)
        for peer in list(self._waiting):
            self._post(peer, limit)

    def behind(self) -> set[int]:
        """Return the peers that have not yet taken all the messages that are meant for them."""
        self.flush()
        return self._sends.keys() | self._waiting.keys()

    def is_receiving(self) -> bool:
        return bool(self._receives)

    def receive(self) -> list[tuple[int, Any]]:
        """Return the messages that have arrived, each as (sender, message)."""
        # A probe that finds nothing makes progress, so the next one may find something.
        while message := self._probe() or self._probe():
            data = bytearray(self._status.Get_count())
            self._receives.append((self._status.source, message.Irecv(data), data))
        arrived, pending = [], []
        for peer, request, data in self._receives:
            if not self._is_over(peer, request):
                pending.append((peer, request, data))
            elif peer not in self.errors:
                arrived += [(peer, pickle.loads(each)) for each in pickle.loads(data)]
        self._receives = pending
        if self._waiting:
            self.flush()
        return arrived

    def _post(self, peer: int, limit: float = 0) -> None:
        """Send a peer's waiting messages as one, if the highest of their limits allows it."""
        messages, limits = zip(*self._waiting[peer].values(), strict=True)
        if len(self._under_way[peer]) >= max(limit, *limits):
            return
        del self._waiting[peer]
        data = pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)
        try:
            request = self._comm.Issend(data, peer, TAG)
        except self._mpi.Exception as error:
            self.errors[peer] = str(error)
            return
        number = next(self._numbers)
        self._sends.setdefault(peer, {})[number] = (request, data)
        self._under_way[peer].add(number)

    def _forget_finished(self, peer: int) -> None:
        sends = self._sends.pop(peer, {})
        if left := {n: send for n, send in sends.items() if not self._is_over(peer, send[0])}:
            self._sends[peer] = left
        self._under_way[peer].intersection_update(left)

    def _probe(self) -> Any:
        try:
            return self._comm.Improbe(self._mpi.ANY_SOURCE, TAG, self._status)
        except self._mpi.Exception:
            return None  # a rank has died, and that is not yet acknowledged

    def _is_over(self, peer: int, request: Request) -> bool:
        """Return whether the request has completed or failed. A failure is noted in `errors`."""
        try:
            return request.Test()
        except self._mpi.Exception as error:
            self.errors[peer] = str(error)
            return True
