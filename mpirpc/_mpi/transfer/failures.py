"""What an exception in the middle of a transfer means, and how the other ranks hear of it."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

from mpirpc._memory import quarantine
from mpirpc._memory.views import is_out_of_memory
from mpirpc._mpi import library
from mpirpc._process.interrupts import came_from_handler
from mpirpc.errors import DeadlineError, MpirpcError, WorkerLostError

if TYPE_CHECKING:
    from mpirpc._mpi.teams.team import Team


def is_interruption(error: BaseException) -> bool:
    """Whether this could have come at any line, and so says nothing about the call's arguments."""
    return (
        not isinstance(error, Exception)
        or isinstance(error, RecursionError)
        or is_out_of_memory(error)
        or came_from_handler(error)
    )


def explained(error: BaseException, title: str) -> BaseException:
    """An error about MPI or memory as one of ours, which says where. Others stay as they are."""
    mpi, reason = library.start(), str(error)
    if came_from_handler(error):
        return error
    if isinstance(error, mpi.Exception):
        if error.Get_error_class() in (mpi.ERR_TRUNCATE, mpi.ERR_IN_STATUS):
            reason = f"a message may be larger than the tensor that receives it ({error})"
    elif is_out_of_memory(error):
        reason = f"this rank is out of memory ({reason or 'MemoryError'})"
    elif not isinstance(error, BufferError):
        return error
    ours = MpirpcError(f"{title} failed: {reason}")
    ours.__cause__ = error
    return ours


def is_waited_out(error: BaseException) -> bool:
    """Whether the cause is another rank, which the rest will find out by waiting too."""
    return isinstance(error, DeadlineError | WorkerLostError)


class Notices:
    """Tells a team that this rank has given up an operation. Any thread may use it.

    MPI still reads the memory of that operation, while its owner may write to it again. The notice
    leaves before that, so a rank that finds none after its own operation has read good data.
    Nobody receives a notice, so probes go on finding it. One that is not empty is urgent: it also
    ends waits, which would otherwise last until their deadlines.
    """

    def __init__(self, team: Team, tag: int) -> None:
        self._team, self._tag, self._mpi = team, tag, library.start()
        self._is_known = False  # to all ranks

    def send(self, is_urgent: bool) -> None:
        if self._is_known:
            return
        team = self._team
        for peer in set(range(team.size)) - {team.rank, *team.dead()}:
            with contextlib.suppress(self._mpi.Exception):
                quarantine.keep_for_good(team.comm.Isend(b"!" * is_urgent, peer, self._tag))
        self._is_known = True

    def check(self, operation: str, only_urgent: bool = False) -> None:
        """Raise if another rank has given up."""
        team, probe, anyone = self._team, self._team.comm.Iprobe, self._mpi.ANY_SOURCE
        try:
            # The first probe may only move the notice into the queue.
            if not (probe(anyone, self._tag) or probe(anyone, self._tag)):
                return
            probe(anyone, self._tag, status := self._mpi.Status())
        except self._mpi.Exception:
            return  # a rank has died, which a wait reports by name
        if only_urgent and not status.Get_count():
            return
        self._is_known = True
        cause = "was interrupted, or had an error" if status.Get_count() else "gave up waiting"
        raise MpirpcError(
            f"rank {team.job_ranks[team.rank]}: {operation} cannot finish: rank "
            f"{team.job_ranks[status.source]} {cause} in an operation of {team.purpose}. Its own "
            "error says more."
        )
