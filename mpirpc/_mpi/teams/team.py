"""A private communicator whose waits have deadlines. Every subsystem talks through one.

One thread at a time may run a team's collectives; `wait` may be called from any. Ranks are the
team's own in arguments and results, and those of COMM_WORLD in messages to people.

A signal's handler runs only while a collective naps, where its buffers are kept if it raises.
"""

from __future__ import annotations

import itertools
import pickle
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mpirpc._memory import quarantine
from mpirpc._mpi import library, registry
from mpirpc._mpi.health.membership import Membership
from mpirpc._mpi.health.monitor_thread import ROLL_CALL_SECONDS
from mpirpc._mpi.teams.slow_wait import SlowWait
from mpirpc._mpi.waiting import SPIN_SECONDS, Check, checking, in_bursts, pause, wait_until
from mpirpc._process import ending
from mpirpc._process.interrupts import uninterruptible
from mpirpc.errors import DeadlineError

if TYPE_CHECKING:
    from mpirpc._mpi.library import Comm, Request
    from mpirpc._mpi.registry import TeamId

DEFAULT_TIMEOUT = 1800.0


class Team(Membership):
    """Some ranks of the job, on a communicator that nothing else uses.

    `timeout` bounds each wait, in seconds; None waits for ever. A team is made in `create.py`,
    and must be closed.
    """

    comm: Comm

    def __init__(
        self, job_ranks: Sequence[int], purpose: str, timeout: float | None, identity: TeamId
    ) -> None:
        mpi = library.start()
        super().__init__(identity, purpose, job_ranks, job_ranks.index(mpi.COMM_WORLD.rank))
        self.timeout = timeout
        self._clean = True
        self.subteams_made: Counter[int] = Counter()  # by a hash of their members
        self._test_all = mpi.Request.Testall

    @uninterruptible
    def close(self, clean: bool = True) -> None:
        """Free the communicator, unless messages may be on their way: a later one would get them.

        Closing the last team waits for the monitor's thread, and so for its callbacks.
        """
        if ending.is_forked() or library.start().Is_finalized():
            return
        clean, self._clean = clean and self._clean, False
        if self.leave(clean) and clean:
            registry.retire(self.id, self.comm)

    def enter(self, operation: str) -> None:
        """Note that this rank starts a collective, so that a timeout can name who did not."""
        self.collectives += 1

    def wait(
        self,
        requests: Sequence[Request],
        operation: str,
        *,
        timeout: float | None = None,
        peers: Sequence[int] | None = None,
        keep: object = None,
    ) -> None:
        """Wait for requests of the collective last entered, or for messages to or from `peers`.

        `peers` has one rank for each request, or else all the ranks that could complete them; empty
        means any. `timeout` overrides the team's. If the wait fails, with DeadlineError or
        WorkerLostError, `keep` (the buffers) lives on for good.
        """
        test_all = self._test_all
        self._wait(lambda: test_all(requests), operation, timeout, peers, keep, requests)

    def wait_for(
        self,
        done: Callable[[], object],
        operation: str,
        *,
        timeout: float | None = None,
        peers: Sequence[int] | None = None,
        keep: object = None,
    ) -> None:
        """Like `wait`, with the caller's own test. Any one of `peers` could make it pass."""
        self._wait(done, operation, timeout, peers, keep, ())

    def _wait(
        self,
        done: Callable[[], object],
        operation: str,
        timeout: float | None,
        peers: Sequence[int] | None,
        keep: object,
        requests: Sequence[Request],
    ) -> None:
        try:
            if done():
                return
            began = time.monotonic()
            while not done():
                if (waited := time.monotonic() - began) > SPIN_SECONDS:
                    timeout = self.timeout if timeout is None else timeout
                    SlowWait(self, operation, peers, requests).wait(done, began, timeout)
                    return
                pause(waited)
        except BaseException as error:
            self._clean = False
            quarantine.leak((done, keep))
            if lost := SlowWait(self, operation, peers, requests).blame(error):
                raise lost from error
            # Being asked tells the others to keep their communicators too. A timeout has asked.
            is_news = not (isinstance(error, DeadlineError) or self.has_losses() or self.quitter())
            if peers is None and is_news:
                others = [rank for rank in range(self.size) if rank != self.rank]
                self.counts(others, ROLL_CALL_SECONDS if isinstance(error, Exception) else 0)
            raise

    @uninterruptible
    def barrier(self, operation: str) -> None:
        self.enter(operation)
        self.wait([self.comm.Ibarrier()], operation)

    @uninterruptible
    def all_come_within(self, seconds: float) -> bool:
        """A last barrier, which others may never enter. True on any rank means that all have."""
        if library.tolerates_faults():  # there, one that fails holds up all later messages
            return False
        self._clean = False
        request = self.comm.Ibarrier()
        quarantine.leak(request)
        return wait_until(request.Test, seconds)

    @uninterruptible
    def allgather(self, value: Any, operation: str, check: Check | None = None) -> list[Any]:
        """Return every rank's value, by rank. Values are pickled.

        `check` is called now and then during the waits, and may raise to end them.
        """

        def wait(request: Request, length: int, buffers: object) -> None:
            done = in_bursts(request.Test, length)
            self.wait_for(checking(done, check) if check else done, operation, keep=buffers)

        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        mine, sizes = np.array([len(data)], np.int64), np.zeros(self.size, np.int64)
        self.enter(operation)
        wait(self.comm.Iallgather(mine, sizes), sizes.nbytes, (mine, sizes))
        joined = bytearray(int(sizes.sum()))
        wait(self.comm.Iallgatherv(data, [joined, sizes.tolist()]), len(joined), (data, joined))
        return _unpickle_each(joined, sizes.tolist())

    @uninterruptible
    def gather(self, value: Any, operation: str, root: int = 0) -> list[Any] | None:
        """Every rank's value on `root`, and None elsewhere."""
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        mine = np.array([len(data)], np.int64)
        sizes = np.zeros(self.size if self.rank == root else 0, np.int64)
        self.enter(operation)
        self.wait([self.comm.Igather(mine, sizes, root)], operation, keep=(mine, sizes))
        joined = bytearray(int(sizes.sum()))
        into = [joined, sizes.tolist()] if self.rank == root else None
        done = in_bursts(self.comm.Igatherv(data, into, root).Test, len(joined or data))
        self.wait_for(done, operation, keep=(data, joined))
        return _unpickle_each(joined, sizes.tolist()) if self.rank == root else None

    @uninterruptible
    def broadcast(self, value: Any, operation: str, root: int = 0) -> Any:
        """The value of `root`, on every rank."""
        data = bytearray(pickle.dumps(value, pickle.HIGHEST_PROTOCOL) if self.rank == root else b"")
        size = np.array([len(data)], np.int64)
        self.enter(operation)
        self.wait([self.comm.Ibcast(size, root)], operation, keep=size)
        if self.rank != root:
            data = bytearray(int(size[0]))
        self.wait_for(in_bursts(self.comm.Ibcast(data, root).Test, len(data)), operation, keep=data)
        return value if self.rank == root else pickle.loads(data)


def _unpickle_each(joined: bytearray, sizes: list[int]) -> list[Any]:
    view = memoryview(joined)
    ends = itertools.accumulate(sizes)
    return [pickle.loads(view[end - size : end]) for size, end in zip(sizes, ends, strict=True)]
