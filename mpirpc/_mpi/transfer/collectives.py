"""Collectives on raw memory of any size, for the torch.distributed backend.

Small ones are MPI's own, which take a logarithmic number of steps. Large ones go directly between
each pair of ranks. The choice depends only on what all ranks know, so they make the same one.
One thread at a time may use an instance. The caller keeps all memory alive. If a call fails, it
keeps that and this instance for good, since MPI cannot cancel a collective.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np

from mpirpc._memory import views
from mpirpc._memory.views import Loan, check_intact, pieces, resized
from mpirpc._mpi import library
from mpirpc._mpi.transfer.bulk import post_whole
from mpirpc._mpi.transfer.exchange import checking, in_turn
from mpirpc._mpi.transfer.failures import Notices
from mpirpc._mpi.transfer.p2p import highest_tag
from mpirpc._mpi.transfer.routes import gives_pointers
from mpirpc._mpi.waiting import in_bursts
from mpirpc.errors import MpirpcError

if TYPE_CHECKING:
    from torch import Tensor

    from mpirpc._mpi.library import Datatype, Op
    from mpirpc._mpi.teams.team import Team

# MPI's own collectives are used up to this many bytes for each rank of the team.
SMALL_BYTES = 32 << 10
# A large reduction moves this much between two ranks at a time, so that it is still in the cache
# when it is added. At 64 MiB that takes a third of the time of MPI's own.
STEP_BYTES = 1 << 20
# A broadcast goes in pieces of at least this, each of which ends before its wait begins to nap.
BROADCAST_BYTES = 4 << 20
_SCRATCH_BYTES = 32 << 20  # in a large team, steps shrink to fit in this
_TESTS_BEFORE_YIELDING = range(32)


class Reducer(Protocol):
    itemsize: int
    native: tuple[str, str] | None  # the names of MPI's datatype and operation, if it has them

    def fold(self, into: memoryview, parts: Sequence[memoryview]) -> None:
        """Reduce one part from each rank. `into` may be the first part."""

    def finish_native(self, total: memoryview, ranks: int) -> None:
        """Turn the result of the native operation into the wanted one."""


class Collectives:
    """Call `begin`, the steps of one operation, and `end`."""

    def __init__(self, team: Team) -> None:
        self.team = team
        self.rank, self.size = team.rank, team.size
        self.aborted = False  # any thread may set this, to end the wait in progress
        self._mpi = library.start()
        self._comm = team.comm
        self._test_all = self._mpi.Request.Testall
        self._view, self._in_place = self._mpi.buffer.fromaddress, self._mpi.IN_PLACE
        self.notices = Notices(team, highest_tag() + 1)
        self._tag = highest_tag() + 2
        self._others = [peer for peer in in_turn(team, range(team.size)) if peer != team.rank]
        self._operation = ""
        self._timeout: float | None = None
        self._lent: Sequence[Loan] = ()
        self._scratch = memoryview(b"")
        self._small = memoryview(bytearray(SMALL_BYTES))

    def begin(self, operation: str, timeout: float | None, lent: Sequence[Loan] = ()) -> None:
        """The caller keeps `lent` up to date. A step raises if one of those is no longer intact."""
        self._operation, self._timeout, self._lent = operation, timeout, lent
        self.team.enter(operation)

    def end(self) -> None:
        """Let go of the operation's memory. One that lent none need not call this."""
        self._lent = ()

    def barrier(self) -> None:
        self._wait(self._comm.Ibarrier().Test)

    def begin_barrier(self) -> None:
        """`begin` and `barrier` in the fewest calls."""
        self._operation, self._timeout = "barrier", None
        self.team.enter("barrier")
        self._wait(self._comm.Ibarrier().Test)

    def broadcast(self, buffer: memoryview, root: int) -> None:
        # MPI may cut each piece into a part for each rank, so pieces grow with the team.
        length = min(BROADCAST_BYTES * max(self.size // 8, 1), views.PIECE_BYTES)
        for piece in pieces(buffer, length):
            self._wait(self._comm.Ibcast(piece, root).Test, len(piece))

    def exchange(self, sends: Mapping[int, memoryview], receives: Mapping[int, memoryview]) -> None:
        """Send to and receive from these ranks, which may include this one."""
        rank, tag, comm = self.rank, self._tag, self._comm
        requests = [
            post_whole(comm.Irecv, buffer, peer, tag)
            for peer, buffer in receives.items()
            if peer != rank and len(buffer)
        ]
        for peer in self._others:
            if buffer := sends.get(peer):
                requests.append(post_whole(comm.Isend, buffer, peer, tag))
        if rank in sends and not self._same(sends[rank], receives[rank]):
            if gives_pointers():  # only MPI can tell where this memory is
                requests.append(post_whole(comm.Irecv, receives[rank], rank, tag))
                requests.append(post_whole(comm.Isend, sends[rank], rank, tag))
            else:
                np.copyto(np.asarray(receives[rank]), np.asarray(sends[rank]))
        length = sum(map(len, sends.values())) + sum(map(len, receives.values()))
        self._wait(functools.partial(self._test_all, requests), length)

    def allgather(self, mine: memoryview, joined: memoryview) -> None:
        """Fill `joined` with equal blocks. `mine` may be this rank's block of it."""
        if not len(mine):
            return
        if len(mine) > SMALL_BYTES:
            blocks = dict(enumerate(pieces(joined, len(mine))))
            self.exchange(dict.fromkeys(blocks, mine), blocks)
        else:
            in_place = self._same(mine, joined[self.rank * len(mine) :])
            request = self._comm.Iallgather(self._in_place if in_place else mine, joined)
            self._wait(request.Test, len(joined))

    def allreduce(self, buffer: memoryview, reducer: Reducer) -> None:
        length, size = len(buffer), self.size
        if reducer.native and length <= SMALL_BYTES * size:
            datatype, operation = self._native(reducer.native)
            if length <= SMALL_BYTES:  # another rank may be in `sum_small`
                total = self._small[:length]
                total[:] = buffer
                self._wait(self._comm.Iallreduce(self._in_place, (total, datatype), operation).Test)
                buffer[:] = total
            else:
                request = self._comm.Iallreduce(self._in_place, (buffer, datatype), operation)
                self._wait(request.Test, length)
            reducer.finish_native(buffer, size)
        elif 0 < length * size <= SMALL_BYTES * 4:
            joined = self._borrow(length * size)
            self.allgather(buffer, joined)
            reducer.fold(buffer, pieces(joined, length))
        else:
            for window in pieces(buffer, self._step() * size):
                blocks = self._split(window, reducer.itemsize)
                mine = blocks[self.rank]
                self._reduce_blocks(blocks, mine, reducer)
                others = self._of_others(blocks)
                self.exchange(dict.fromkeys(others, mine), others)

    def sum_small(self, tensor: Tensor, address: int, length: int, datatype: Datatype) -> None:
        """`begin` and `allreduce` in the fewest calls, for a small sum of one of MPI's types.

        MPI gets a copy, which is cheaper than a loan and a look for notices.
        """
        self._operation, self._timeout = "all_reduce", None
        self.team.enter("all_reduce")
        buffer, total = self._view(address, length), self._small[:length]
        total[:] = buffer
        test = self._comm.Iallreduce(self._in_place, (total, datatype)).Test
        for _ in _TESTS_BEFORE_YIELDING:
            if test():
                break
        else:
            self._wait(test)
        if tensor.data_ptr() != address or tensor.nbytes != length:
            raise resized()
        buffer[:] = total

    def reduce(self, buffer: memoryview, reducer: Reducer, root: int) -> None:
        """Only the buffer of `root` changes."""
        is_root = self.rank == root
        if reducer.native and len(buffer) <= SMALL_BYTES * self.size:
            datatype, operation = self._native(reducer.native)
            total = self._borrow(len(buffer))
            into = (total, datatype) if is_root else None
            request = self._comm.Ireduce((buffer, datatype), into, operation, root)
            self._wait(request.Test, len(buffer))
            if is_root:
                buffer[:] = total
                reducer.finish_native(buffer, self.size)
            return
        for window in pieces(buffer, self._step() * self.size):
            blocks = self._split(window, reducer.itemsize)
            mine = blocks[self.rank]
            if is_root:
                self._reduce_blocks(blocks, mine, reducer)
                self.exchange({}, self._of_others(blocks))
            else:
                self.exchange({root: self._reduce_blocks(blocks, None, reducer)}, {})

    def reduce_scatter(
        self, blocks: Sequence[memoryview], into: memoryview, reducer: Reducer
    ) -> None:
        """Reduce every rank's block for this rank. `into` may be one of the blocks."""
        step = self._step()
        for at in range(0, max(map(len, blocks)), step):
            parts = [block[at : at + step] for block in blocks]
            self._reduce_blocks(parts, into[at : at + step], reducer)

    def _reduce_blocks(
        self, blocks: Sequence[memoryview], into: memoryview | None, reducer: Reducer
    ) -> memoryview:
        """One step of a reduce-scatter. Without `into`, the result lies in scratch memory."""
        mine = blocks[self.rank]
        length = len(mine)
        scratch = self._borrow(length * self.size)
        rows = [scratch[peer * length : (peer + 1) * length] for peer in range(self.size)]
        into = rows[self.rank] if into is None else into
        theirs = self._of_others(rows)
        self.exchange(self._of_others(blocks), theirs)
        if length:
            reducer.fold(into, [mine, *theirs.values()])
        return into

    def _step(self) -> int:
        return min(STEP_BYTES, max(_SCRATCH_BYTES // self.size // 64, 64) * 64)

    def _split(self, window: memoryview, itemsize: int) -> list[memoryview]:
        length = -(-len(window) // (itemsize * self.size)) * itemsize
        return [window[peer * length : (peer + 1) * length] for peer in range(self.size)]

    def _of_others(self, blocks: Sequence[memoryview]) -> dict[int, memoryview]:
        return {peer: block for peer, block in enumerate(blocks) if peer != self.rank}

    def _borrow(self, length: int) -> memoryview:
        if len(self._scratch) < length:
            self._scratch = np.empty(length, np.uint8).data
        return self._scratch[:length]

    def _same(self, one: memoryview, other: memoryview) -> bool:
        return bool(self._mpi.Get_address(one) == self._mpi.Get_address(other))

    def _native(self, names: tuple[str, str]) -> tuple[Datatype, Op]:
        return getattr(self._mpi, names[0]), getattr(self._mpi, names[1])

    def _wait(self, test: Callable[[], bool], length: int = 0) -> None:
        for _ in _TESTS_BEFORE_YIELDING:
            if test():
                break
        else:
            done = checking(in_bursts(test, length), self.check)
            self.team.wait_for(done, self._operation, timeout=self._timeout)
        if self._lent:
            check_intact(self._lent)

    def check(self) -> None:
        """Raise if the operation has no more use in waiting."""
        if self.aborted:
            job_rank = self.team.job_ranks[self.rank]
            raise MpirpcError(f"rank {job_rank}: {self._operation} was aborted")
        check_intact(self._lent)
        self.notices.check(self._operation, only_urgent=True)
