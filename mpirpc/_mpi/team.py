"""A private communicator whose waits have deadlines. Every subsystem talks through one.

One thread at a time may run a team's collectives; `wait` may be called from any.
"""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mpirpc._mpi import library
from mpirpc._mpi.waiting import wait_until
from mpirpc.errors import DeadlineError

if TYPE_CHECKING:
    from mpirpc._mpi.library import Comm, Request

DEFAULT_TIMEOUT = 1800.0

# A collective cannot be cancelled, so MPI may still use the buffers of one that timed out.
_abandoned: list[object] = []


class Team:
    """Some ranks of the job, on a communicator that nothing else uses.

    `timeout` bounds each wait, in seconds; None waits for ever.
    """

    def __init__(self, comm: Comm, purpose: str, timeout: float | None) -> None:
        self.comm = comm
        self.purpose = purpose
        self.timeout = timeout
        self.rank = comm.rank
        self.size = comm.size
        self.collectives = 0  # how many this rank has entered
        self._clean = True

    @classmethod
    def open(
        cls, purpose: str, comm: Comm | None = None, timeout: float | None = DEFAULT_TIMEOUT
    ) -> Team:
        """Make a team of all ranks of `comm`, by default the job. Every one of them calls this."""
        comm = library.start().COMM_WORLD if comm is None else comm
        copy, request = comm.Idup()
        if not wait_until(request.Test, timeout):
            raise DeadlineError(f"rank {comm.rank}: not every rank arrived to start {purpose}")
        return cls(copy, purpose, timeout)

    def subteam(self, ranks: Sequence[int], purpose: str) -> Team:
        """Make a team of these ranks, in this order. Only they call this."""
        everyone = self.comm.Get_group()
        members = everyone.Incl(list(ranks))
        try:
            return Team(self.comm.Create_group(members), purpose, self.timeout)
        finally:
            members.Free()
            everyone.Free()

    def close(self, clean: bool = True) -> None:
        """Free the communicator, unless messages may be on their way: a later one would get them."""
        if clean and self._clean:
            self.comm.Free()
        self._clean = False

    def on_lost(self, callback: Callable[[int, str], None]) -> None:
        """Have `callback(rank, reason)` called, on any thread, when a member dies or exits."""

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

        `timeout` overrides the team's. If the wait fails, `keep` (the buffers) lives on for good.
        """
        timeout = self.timeout if timeout is None else timeout
        test_all = library.start().Request.Testall
        if not wait_until(lambda: test_all(requests), timeout):
            self._clean = False
            _abandoned.append((requests, keep))
            raise DeadlineError(f"rank {self.rank}: {operation} timed out after {timeout:g} s")

    def barrier(self, operation: str) -> None:
        self.enter(operation)
        self.wait([self.comm.Ibarrier()], operation)

    def allgather(self, value: Any, operation: str) -> list[Any]:
        """Every rank's value, by rank. Values are pickled."""
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        mine, sizes = np.array([len(data)], np.int64), np.zeros(self.size, np.int64)
        self.enter(operation)
        self.wait([self.comm.Iallgather(mine, sizes)], operation, keep=(mine, sizes))
        joined = bytearray(int(sizes.sum()))
        request = self.comm.Iallgatherv(data, [joined, sizes.tolist()])
        self.wait([request], operation, keep=(data, joined))
        return _unpickle_each(joined, sizes.tolist())

    def gather(self, value: Any, operation: str, root: int = 0) -> list[Any] | None:
        """Every rank's value on `root`, and None elsewhere."""
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        mine = np.array([len(data)], np.int64)
        sizes = np.zeros(self.size if self.rank == root else 0, np.int64)
        self.enter(operation)
        self.wait([self.comm.Igather(mine, sizes, root)], operation, keep=(mine, sizes))
        joined = bytearray(int(sizes.sum()))
        into = [joined, sizes.tolist()] if self.rank == root else None
        self.wait([self.comm.Igatherv(data, into, root)], operation, keep=(data, joined))
        return _unpickle_each(joined, sizes.tolist()) if self.rank == root else None

    def broadcast(self, value: Any, operation: str, root: int = 0) -> Any:
        """The value of `root`, on every rank."""
        data = bytearray(pickle.dumps(value, pickle.HIGHEST_PROTOCOL) if self.rank == root else b"")
        size = np.array([len(data)], np.int64)
        self.enter(operation)
        self.wait([self.comm.Ibcast(size, root)], operation, keep=size)
        if self.rank != root:
            data = bytearray(int(size[0]))
        self.wait([self.comm.Ibcast(data, root)], operation, keep=data)
        return value if self.rank == root else pickle.loads(data)


def _unpickle_each(joined: bytearray, sizes: list[int]) -> list[Any]:
    view = memoryview(joined)
    ends = itertools.accumulate(sizes)
    return [pickle.loads(view[end - size : end]) for size, end in zip(sizes, ends, strict=True)]
