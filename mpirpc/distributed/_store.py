"""torch's key-value store on MPI messages, so that gloo and NCCL groups need no address or port.

A thread on the first rank serves a `HashStore`. The server never blocks: a rank that waits for a
key asks again and again. Requests are numbered, so that the reply to one that was interrupted is
not taken for the reply to the next.

`_asking` lets a rank have only one request out at a time.
"""

from __future__ import annotations

import contextlib
import itertools
import pickle
import threading
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, ClassVar

import torch.distributed as dist

from mpirpc._memory import quarantine
from mpirpc._memory.gpu import streams
from mpirpc._mpi import library
from mpirpc._mpi.teams.create import open_team
from mpirpc._mpi.teams.team import Team
from mpirpc._mpi.waiting import backoff, wait_until
from mpirpc._process import interrupts
from mpirpc.errors import DeadlineError, WorkerLostError

_SERVER = 0
_REQUEST, _REPLY = 1, 2  # tags
_LONGEST_NAP = 0.05
# How long a closing server goes on answering after the last request. It may close before its
# clients, when it is no member of a gloo group that they are still making.
_LINGER_SECONDS = 1.0
_GOODBYE = pickle.dumps((None, ()))


class MpiStore(dist.Store):
    """One rank's end of the store. Its team is also the parent of every process group's team."""

    timeout: timedelta
    # torch holds only the C++ half of a store, so this list keeps the Python half alive.
    _open: ClassVar[list[MpiStore]] = []

    def __init__(self, team: Team, timeout: timedelta) -> None:
        super().__init__()
        self.set_timeout(timeout)
        self.team = team
        self._asking = threading.Lock()
        self._closed = threading.Event()
        self._why_closed: str | None = None  # set if the store cannot be used, even before `close`
        self._numbers = itertools.count()
        self._unanswered: list[bytes] = []  # requests, which MPI may still be reading
        self._quiet = True  # no message of the store is still on its way
        self._table = dist.HashStore()
        self._server = threading.Thread(target=self._serve, name="mpirpc-store", daemon=True)
        if team.rank == _SERVER and team.size > 1:
            self._server.start()
        self._open.append(self)
        interrupts.install()
        library.before_finalize(MpiStore.close_all)

    @classmethod
    def open(cls, ranks: Sequence[int], timeout: timedelta) -> MpiStore:
        """Open a store of these ranks of the job. All of them call this."""
        team = open_team("torch.distributed", timeout=timeout.total_seconds(), ranks=ranks)
        if not dist.is_initialized():
            cls.close_all()  # a gloo or NCCL default group does not close its own
        return cls(team, timeout)

    @classmethod
    def close_all(cls) -> None:
        for store in list(cls._open):
            store.close()

    def close(self) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        with self._asking:
            if self.team.rank != _SERVER:
                self._quiet = False
                with contextlib.suppress(library.start().Exception):  # the server has died
                    goodbye = self.team.comm.Isend(_GOODBYE, _SERVER, _REQUEST)
                    self._quiet = wait_until(goodbye.Test, _LINGER_SECONDS)
            elif self.team.size > 1:
                self._server.join()
            if self._unanswered:
                quarantine.leak(self._unanswered)
            self.team.close(clean=self._quiet and not self._unanswered)
        self._open.remove(self)
        if streams.KIND:  # an NCCL group that was never destroyed goes on calling `check`
            quarantine.leak(self)

    def set(self, key: str, value: str | bytes) -> None:
        self._ask("set", key, value)

    def get(self, key: str) -> bytes:
        while (value := self._ask("get", key)) is None:
            self.wait([key])
        return value

    def add(self, key: str, value: int) -> int:
        return self._ask("add", key, value)

    def append(self, key: str, value: str | bytes) -> None:
        self._ask("append", key, value)

    def compare_set(
        self, key: str, expected_value: str | bytes, desired_value: str | bytes
    ) -> bytes:
        return self._ask("compare_set", key, expected_value, desired_value)

    def delete_key(self, key: str) -> bool:
        return self._ask("delete_key", key)

    def num_keys(self) -> int:
        return self._ask("num_keys")

    def check(self, keys: list[str]) -> bool:
        """Return False, and do not raise, once the store is closed or its server is gone.

        NCCL asks once a second until its process ends, and prints a stack trace for an error.
        """
        try:
            return self._ask("check", keys)
        except (dist.DistStoreError, WorkerLostError):
            return False

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        seconds = (self.timeout if timeout is None else timeout).total_seconds()
        if not wait_until(lambda: self._ask("check", keys), seconds or None):
            raise dist.DistStoreError(
                f"rank {self.team.rank}: nobody set {keys} in the store within {seconds:g} s"
            )

    def clone(self) -> MpiStore:
        return self

    def _ask(self, *request: Any) -> Any:
        """Make a request, which is a method's name and its arguments, and return the reply."""
        with self._asking:
            self._check_open()
            reply = self._answer(*request) if self.team.rank == _SERVER else self._call(request)
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _call(self, request: tuple[Any, ...]) -> Any:
        """Send a request to the server, and wait for its reply."""
        comm, operation = self.team.comm, f"the store's {request[0]}"
        seconds = self.timeout.total_seconds() or None
        number, replies = next(self._numbers), []
        data = pickle.dumps((number, request), pickle.HIGHEST_PROTOCOL)
        self._unanswered.append(data)
        with self.team.blaming(operation, [_SERVER]):
            sent = comm.Isend(data, _SERVER, _REQUEST)

        def answered() -> bool:
            self._check_open()
            while sent.Test() and comm.iprobe(_SERVER, _REPLY):
                answers, reply = comm.recv(source=_SERVER, tag=_REPLY)
                if answers is None:
                    self._why_closed = "by the group's first rank, which has destroyed its group"
                    self._check_open()
                if answers == number:
                    replies.append(reply)
                    return True
            return False

        try:
            self.team.wait_for(answered, operation, timeout=seconds, peers=[_SERVER], keep=sent)
        except DeadlineError:
            self._why_closed = "after a request timed out"
            raise
        self._unanswered.clear()  # the server has taken all earlier requests too
        return replies[0]

    def _check_open(self) -> None:
        if self._closed.is_set() or self._why_closed:
            why = self._why_closed or "with its process group"
            raise dist.DistStoreError(f"rank {self.team.rank}: the store was closed {why}")

    def _answer(self, method: str, *arguments: Any) -> Any:
        """Apply a request to the table. An error is returned, and so is None for a missing key."""
        try:
            if method == "get" and not self._table.check(list(arguments)):
                return None
            return getattr(self._table, method)(*arguments)
        except Exception as error:
            if interrupts.came_from_handler(error):
                raise
            return RuntimeError(f"the store's {method} failed: {error}")

    def _serve(self) -> None:
        """The server's thread. After `close`, it runs until the clients have left or gone quiet."""
        mpi, team = library.start(), self.team
        status, clients = mpi.Status(), set(range(team.size)) - {_SERVER}
        replies: list[library.Request] = []
        last_news, closing = time.monotonic(), False
        while not closing or (
            clients - team.dead().keys() and time.monotonic() < last_news + _LINGER_SECONDS
        ):
            nap = backoff(time.monotonic() - last_news, _LONGEST_NAP)
            if closing:
                time.sleep(nap / 10)
            elif closing := self._closed.wait(nap):
                last_news = time.monotonic()
            # A client that has died fails its own request or reply, and the others are served on.
            with contextlib.suppress(mpi.Exception):
                while message := self._probe(status) or self._probe(status):
                    message.Recv(data := bytearray(status.count))
                    number, request = pickle.loads(data)
                    if number is None:  # a goodbye
                        clients.discard(status.source)
                    else:
                        answer = number, self._answer(*request)
                        replies.append(team.comm.isend(answer, status.source, _REPLY))
                    last_news = time.monotonic()
            replies = [reply for reply in replies if not _is_over(reply)]
        self._quiet = not (clients or replies)
        for client in clients:  # so that its next request fails at once, and not at its timeout
            with contextlib.suppress(mpi.Exception):
                replies.append(team.comm.isend((None, None), client, _REPLY))
        if replies:
            quarantine.leak(replies)

    def _probe(self, status: Any) -> Any:
        """Look for a request. A probe that finds none makes progress, so the next may find one."""
        return library.probe_any(self.team.comm, _REQUEST, status)


def _is_over(reply: library.Request) -> bool:
    try:
        return reply.Test()
    except library.start().Exception:
        return True
