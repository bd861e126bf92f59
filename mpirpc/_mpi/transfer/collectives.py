"""Collectives on raw memory of any size, for the torch.distributed backend.

This file picks the algorithm. Small collectives are the MPI library's own. Larger ones exchange
plain messages, either directly or by the rounds and trees of `rounds.py`. The choice depends only
on what all ranks know, so they all make the same one. docs/distributed.md has it as a table.
Before any of them, the ranks make sure that they agree on the call, as `agreement.py` describes.

There is no lock: one thread at a time may use an instance. The caller keeps all memory alive. If a
call fails, the caller must leak that memory and the instance, since MPI cannot cancel a collective.
"""

from __future__ import annotations

import array
import ctypes
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from mpirpc._memory.views import Loan, check_intact, pieces, resized
from mpirpc._mpi import library
from mpirpc._mpi.transfer.agreement import MODULUS, SLOTS, CallSummary, Rider, difference
from mpirpc._mpi.transfer.exchange import in_turn
from mpirpc._mpi.transfer.failures import Notices, Refusal
from mpirpc._mpi.transfer.p2p import highest_tag
from mpirpc._mpi.transfer.rounds import (
    Copies,
    Messages,
    ReducerProtocol,
    RoundCollectives,
    Scratch,
    TreeCollectives,
    slice_bytes_for,
)
from mpirpc._mpi.transfer.routes import gives_pointers
from mpirpc._mpi.waiting import checking, in_bursts
from mpirpc.errors import MpirpcError

if TYPE_CHECKING:
    from torch import Tensor

    from mpirpc._mpi.library import Datatype, Op
    from mpirpc._mpi.teams.team import Team

# MPI's own collectives are used up to this many bytes for each rank of the team.
SMALL_BYTES = 32 << 10
# For a reduction, that limit grows with at most this many ranks. Beyond it, the rounds are faster.
_NATIVE_RANKS = 8
# A broadcast takes a tree up to this size, or on up to this many ranks. There, the tree's fewer
# messages outweigh the extra bytes that its root sends.
TREE_BYTES, _TREE_RANKS = 512 << 10, 4
# Large data goes in pieces, each short enough to arrive before its wait begins to nap.
PIECE_BYTES = 4 << 20
# Larger copies use NumPy, which lets other threads run meanwhile, but takes 1 µs to start.
_COPIED_WITH_GIL = 64 << 10
_TESTS_BEFORE_YIELDING = range(32)

BARRIER = CallSummary("barrier()")


class Collectives:
    """One team's collectives. An operation calls `begin`, `agree`, the methods it needs, and `end`.

    An instance is also the `Transport` through which `rounds.py` moves its messages.
    """

    def __init__(self, team: Team) -> None:
        self.team = team
        self.rank, self.size = team.rank, team.size
        self.aborted = False  # any thread may set this, to end the wait in progress
        self._mpi = library.start()
        self._comm, self._native_comm = team.comm, team.for_collectives
        self._test_all = self._mpi.Request.Testall
        self._view, self._in_place = self._mpi.buffer.fromaddress, self._mpi.IN_PLACE
        self.notices = Notices(team, highest_tag() + 1)
        self._tag = highest_tag() + 2
        self._operation = ""
        self._timeout: float | None = None
        self._lent: Sequence[Loan] = ()
        self._scratch = Scratch()
        self._rounds = RoundCollectives(self.rank, self.size, self._scratch)
        self._trees = TreeCollectives(self.rank, self.size, self._scratch)
        self.relays = self._rounds.relays  # true in a team too large for direct exchange
        # Holds the copy that MPI reduces in a small all_reduce.
        self._small = memoryview(bytearray(SMALL_BYTES))
        self._summary = BARRIER  # of the operation in progress
        tally = bytearray(8 * SLOTS)
        self._slots: Any = (ctypes.c_double * SLOTS).from_buffer(tally)
        self._tally = (tally, self._mpi.DOUBLE)
        self._weight = 1.0 if self.rank else 1.0 - self.size  # of this rank's hash in the tally

    def begin(
        self, operation: str, summary: CallSummary, timeout: float | None, lent: Sequence[Loan]
    ) -> None:
        """Start an operation. `lent` lists the program's memory that the operation uses.

        The caller may change that list meanwhile. A wait raises if a loan in it has been resized.
        """
        self._operation, self._timeout, self._lent = operation, timeout, lent
        self._summary = summary
        self.team.enter(operation)

    def end(self) -> None:
        """Let go of the operation's loans. An operation that had none need not call this."""
        self._lent = ()

    def agree(self) -> None:
        """Wait for all ranks, and raise a Refusal on each unless their calls fit together."""
        summary, slots = self._summary, self._slots
        slots[0] = summary.digest * self._weight + summary.balance
        test = self._native_comm.Iallreduce(self._in_place, self._tally).Test
        for _ in _TESTS_BEFORE_YIELDING:
            if test():
                break
        else:
            self._wait(test)
        if slots[0] and slots[0] % MODULUS:
            self._refuse()

    def _refuse(self) -> NoReturn:
        self.end()
        summaries = self.team.allgather(self._summary, self._operation, self.check)
        raise Refusal(
            f"rank {self.team.job_ranks[self.rank]}: Detected mismatch between collectives on "
            f"ranks, numbered within the group: {difference(summaries)}"
        )

    def agree_and_sum(self, buffer: memoryview, rider: Rider) -> None:
        """Do `agree`, and sum `buffer` in place in the same MPI operation."""
        words, end, to_words = rider
        target = words.from_address(self._mpi.Get_address(buffer))
        self._slots[1:end] = target[:]
        self.agree()
        check_intact(self._lent)
        sums = self._slots[1:end]
        target[:] = sums if to_words is None else to_words(sums)

    def agree_and_join(self, mine: memoryview | bytes, offset: int, length: int) -> memoryview:
        """Do `agree`, and return `length` bytes, of which each rank gives its own at an offset.

        The ranks' parts must not overlap, and `length` is at most `WORD_BYTES`. Each rank has zeros
        outside its part, so the sum of the ranks' words has all the parts.
        """
        joined = memoryview(bytearray(-(-length // 4) * 4))
        joined[offset : offset + len(mine)] = mine
        end = 1 + len(joined) // 4
        self._slots[1:end] = joined.cast("I").tolist()
        self.agree()
        check_intact(self._lent)
        return memoryview(array.array("I", map(int, self._slots[1:end]))).cast("B")[:length]

    def begin_barrier(self) -> None:
        """Do `begin` and `agree` for a barrier, in the fewest Python calls."""
        self._operation, self._timeout, self._summary = "barrier", None, BARRIER
        self.team.enter("barrier")
        self.agree()

    def broadcast(self, buffer: memoryview, root: int) -> None:
        if len(buffer) * 4 <= SMALL_BYTES:  # beyond, MPI's may go round a ring of all ranks
            if buffer:
                self._wait(self._native_comm.Ibcast(buffer, root).Test)
        elif len(buffer) <= TREE_BYTES or self.size <= _TREE_RANKS:
            self._trees.broadcast(self, buffer, root)
        else:
            self._rounds.for_length(self, len(buffer)).broadcast(self, buffer, root)

    def all_to_all(self, sends: Sequence[memoryview], receives: Sequence[memoryview]) -> None:
        """Send and receive one block for each rank.

        In a large team the small blocks go together in MPI's own collective. All others go as plain
        messages, since MPI's counts could overflow.
        """
        limit = -1  # blocks of up to this length are packed
        if self.relays:
            limit = min(SMALL_BYTES, slice_bytes_for(self.size))
            self._all_to_all_packed(
                [block if len(block) <= limit else block[:0] for block in sends],
                [block if len(block) <= limit else block[:0] for block in receives],
            )
        self._exchange(
            {peer: block for peer, block in enumerate(sends) if len(block) > limit},
            {peer: block for peer, block in enumerate(receives) if len(block) > limit},
        )

    def _all_to_all_packed(
        self, sends: Sequence[memoryview], receives: Sequence[memoryview]
    ) -> None:
        sent, due = [*map(len, sends)], [*map(len, receives)]
        packed, places = self._scratch.split("packed", sent)
        received, rows = self._scratch.split("received", due)
        self._copy(list(zip(places, sends, strict=True)))
        request = self._native_comm.Ialltoallv([packed, sent], [received, due])
        self._wait(request.Test, len(packed) + len(received))
        self._copy(list(zip(receives, rows, strict=True)))

    def gather(self, mine: memoryview, blocks: Sequence[memoryview], root: int) -> None:
        """Fill the root's `blocks`, one for each rank. The other ranks pass an empty list."""
        self._trees.gather(self, mine, blocks, root)
        self._exchange(self._unrelayed([(root, mine)]), self._unrelayed(enumerate(blocks)))

    def scatter(self, blocks: Sequence[memoryview], mine: memoryview, root: int) -> None:
        """The reverse of `gather`."""
        self._trees.scatter(self, blocks, mine, root)
        self._exchange(self._unrelayed(enumerate(blocks)), self._unrelayed([(root, mine)]))

    def _unrelayed(self, blocks: Iterable[tuple[int, memoryview]]) -> dict[int, memoryview]:
        """Return the blocks that the tree does not move, which go straight to or from the root."""
        return {peer: block for peer, block in blocks if not self._trees.is_relayed(block)}

    def allgather_blocks(self, mine: memoryview, blocks: Sequence[memoryview]) -> None:
        """Fill one block for each rank, of any lengths. `mine` may be this rank's block itself."""
        if self.relays:
            self._rounds.for_length(self, sum(map(len, blocks))).all_gather(self, mine, blocks)
        else:
            self._exchange(dict.fromkeys(range(self.size), mine), dict(enumerate(blocks)))

    def allgather(self, mine: memoryview, joined: memoryview) -> None:
        """Fill `joined` with equal blocks. `mine` may be this rank's block of it."""
        if not len(mine):
            return
        # In a large team, MPI's nonblocking one may send to every rank, or go round a ring.
        if len(mine) > SMALL_BYTES or self.relays:
            self.allgather_blocks(mine, pieces(joined, len(mine)))
        else:
            in_place = self._same(mine, joined[self.rank * len(mine) :])
            request = self._native_comm.Iallgather(self._in_place if in_place else mine, joined)
            self._wait(request.Test, len(joined))

    def allreduce(self, buffer: memoryview, reducer: ReducerProtocol) -> None:
        """Reduce `buffer` in place, on every rank."""
        length, size = len(buffer), self.size
        if reducer.native and length <= SMALL_BYTES * min(size, _NATIVE_RANKS):
            datatype, operation = self._native(reducer.native)
            # Reduce a copy, as `sum_small` does. Another rank may be in that method, which looks
            # for no notices at its end, and so must never be sent the program's own memory.
            if length <= SMALL_BYTES:
                total = self._small[:length]
                total[:] = buffer
                self._wait(
                    self._native_comm.Iallreduce(self._in_place, (total, datatype), operation).Test
                )
                buffer[:] = total
            else:
                request = self._native_comm.Iallreduce(
                    self._in_place, (buffer, datatype), operation
                )
                self._wait(request.Test, length)
            reducer.finish_native(buffer, size)
        elif 0 < length * size <= SMALL_BYTES * 4 and not self.relays:
            # It is small, but MPI cannot reduce it: gather all ranks' values and reduce them here.
            joined = self._scratch.take("received", length * size)
            self.allgather(buffer, joined)
            reducer.fold(buffer, pieces(joined, length), size)
        else:
            self._rounds.for_length(self, length).reduce(self, buffer, reducer, None)

    def sum_small(
        self,
        tensor: Tensor,
        address: int,
        length: int,
        plan: tuple[CallSummary, Rider | None, Datatype],
    ) -> None:
        """Do a whole all_reduce in the fewest Python calls, for a small sum that MPI can do.

        MPI gets a copy of the tensor, which is cheaper than a loan and a last look for notices.
        """
        self._summary, rider, datatype = plan
        self._operation, self._timeout = "all_reduce", None
        self.team.enter("all_reduce")
        total: Any
        if rider is None:
            target, total = self._view(address, length), self._small[:length]
            total[:] = target
            self.agree()
            self.notices.check("all_reduce")  # a rank may have given up waiting for this one
            self._wait(self._native_comm.Iallreduce(self._in_place, (total, datatype)).Test)
        else:
            words, end, to_words = rider
            target = words.from_address(address)
            self._slots[1:end] = target[:]
            self.agree()
            total = self._slots[1:end]
            if to_words is not None:
                total = to_words(total)
        if tensor.data_ptr() != address or tensor.nbytes != length:
            raise resized()
        target[:] = total

    def reduce(self, buffer: memoryview, reducer: ReducerProtocol, root: int) -> None:
        """Reduce every rank's `buffer` into that of `root`. The others stay unchanged."""
        if not reducer.native or len(buffer) > SMALL_BYTES * min(self.size, _NATIVE_RANKS):
            return self._rounds.for_length(self, len(buffer)).reduce(self, buffer, reducer, root)
        datatype, operation = self._native(reducer.native)
        total = self._scratch.take("received", len(buffer))
        into = (total, datatype) if self.rank == root else None
        request = self._native_comm.Ireduce((buffer, datatype), into, operation, root)
        self._wait(request.Test, len(buffer))
        if self.rank == root:
            buffer[:] = total
            reducer.finish_native(buffer, self.size)

    def reduce_scatter(
        self, blocks: Sequence[memoryview], into: memoryview, reducer: ReducerProtocol
    ) -> None:
        """Reduce every rank's block for this rank. `into` may be one of the blocks."""
        rounds = self._rounds.for_length(self, sum(map(len, blocks)))
        rounds.reduce_scatter(self, blocks, into, reducer)

    def _exchange(
        self, sends: Mapping[int, memoryview], receives: Mapping[int, memoryview]
    ) -> None:
        """Send straight to and receive from these ranks, which may include this one."""
        rank, copies = self.rank, []
        if rank in sends and not self._same(sends[rank], receives[rank]):
            copies.append((receives[rank], sends[rank]))
        outgoing = [(peer, sends[peer]) for peer in in_turn(self.team, sends) if peer != rank]
        incoming = [each for each in receives.items() if each[0] != rank]
        self.swap(outgoing, incoming, copies)

    def swap(self, sends: Messages, receives: Messages, copies: Copies = ()) -> None:
        """Send and receive these messages, make the local copies, and wait for all of them.

        Empty messages are left out, and long ones go in pieces.
        """
        comm, tag, at = self._comm, self._tag, 0
        while True:
            requests, length, has_more = [], 0, False
            for start, messages in ((comm.Irecv, receives), (comm.Isend, sends)):
                for peer, buffer in messages:
                    if len(buffer) > at:
                        piece = buffer[at : at + PIECE_BYTES]
                        requests.append(start(piece, peer, tag))
                        length += len(piece)
                        has_more |= len(buffer) > at + PIECE_BYTES
            if copies and not at:
                self._copy(copies)
            if requests:
                self._wait(functools.partial(self._test_all, requests), length)
            if not has_more:
                return
            at += PIECE_BYTES

    def _copy(self, copies: Copies) -> None:
        if gives_pointers():  # the memory may be a GPU's, which only MPI can tell
            for into, source in copies:
                self.swap([(self.rank, source)], [(self.rank, into)])
            return
        for into, source in copies:
            if len(source) > _COPIED_WITH_GIL:
                np.copyto(np.asarray(into), np.asarray(source))
            elif source:
                into[:] = source
        check_intact(self._lent)

    def check_received(self) -> None:
        """Raise if a rank has given up, and so may have changed what it sent."""
        self.notices.check(self._operation)

    def _same(self, one: memoryview, other: memoryview) -> bool:
        """Return whether two buffers start at the same address."""
        return bool(self._mpi.Get_address(one) == self._mpi.Get_address(other))

    def _native(self, names: tuple[str, str]) -> tuple[Datatype, Op]:
        return getattr(self._mpi, names[0]), getattr(self._mpi, names[1])

    def _wait(self, test: Callable[[], bool], length: int = 0) -> None:
        """Wait until `test` passes, for requests that move `length` bytes."""
        for _ in _TESTS_BEFORE_YIELDING:
            if test():
                break
        else:
            done = checking(in_bursts(test, length), self.check)
            self.team.wait_for(done, self._operation, timeout=self._timeout)
        if self._lent:
            check_intact(self._lent)

    def check(self) -> None:
        """Raise if there is no point in waiting any longer."""
        if self.aborted:
            job_rank = self.team.job_ranks[self.rank]
            raise MpirpcError(f"rank {job_rank}: {self._operation} was aborted")
        check_intact(self._lent)
        self.notices.check(self._operation, only_urgent=True)
