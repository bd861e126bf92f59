"""Opens teams: makes the communicator and finds the monitor, with a deadline on every step.

Making a team is its collective number 0, so that a timeout names the ranks that did not come. That
takes a monitor: the first time that some ranks meet, only the deadline is there.

Each way to open one is a generator of what to wait for, which `opening` runs.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import pickle
import struct
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING

import numpy as np

from mpirpc._mpi import library, registry
from mpirpc._mpi.health import monitor_thread
from mpirpc._mpi.health.monitor import Monitor
from mpirpc._mpi.teams import opening
from mpirpc._mpi.teams.opening import Waits
from mpirpc._mpi.teams.team import DEFAULT_TIMEOUT, Team
from mpirpc._process import ending
from mpirpc._process.processes import Process

if TYPE_CHECKING:
    from mpirpc._mpi.library import Comm, Request
    from mpirpc._mpi.registry import TeamId

# On a monitor's communicator, whose mailbox has tag 0. Tags may end at 32767.
_GREETING_TAG = 1
_TAGS = 16000
FIRST_SPARE_TAG = 2 * _TAGS + 2
_HANDSHAKE = struct.Struct("qB")
_NOTHING = bytearray()
_PROCESS_BYTES = 256

_local_ids = itertools.count()
_duplications: dict[int, deque[_Duplication]] = {}  # under way or owed, by the id of their original


def open_team(
    purpose: str,
    comm: Comm | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
    *,
    ranks: Sequence[int] | None = None,
    may_retry: bool = False,
) -> Team:
    """Make a team of `comm`, by default the job, or of only these `ranks` of it, in this order.

    The members call this, and nobody else. They open their teams in the same order. So each
    attempt that one gives up fails one attempt of every other, and none is paired with the wrong
    call. Where any attempt is as good as the next, as for a constructor, pass `may_retry`.
    """
    world = library.start().COMM_WORLD
    if ending.is_forked():
        library.refuse_child(world.rank)
    parent = world if comm is None else comm
    job_ranks = _job_ranks_of(parent)

    def attempt() -> tuple[Team, Waits]:
        if ranks is None or list(ranks) == list(range(parent.size)):
            team = Team(job_ranks, purpose, timeout, _local_id())
            return team, _from_all(team, parent)
        team = Team(tuple(job_ranks[rank] for rank in ranks), purpose, timeout, _local_id())
        return team, _from_some(team, parent, ranks)

    return opening.run_with_retries(attempt, timeout) if may_retry else opening.run(*attempt())


def open_subteam(parent: Team, ranks: Sequence[int], purpose: str) -> Team:
    """Make a team of these ranks of `parent`, in this order. Only they call this."""
    job_ranks = tuple(parent.job_ranks[rank] for rank in ranks)
    members = hash(job_ranks)
    parent.subteams_made[members] += 1
    identity = (*parent.id, members, parent.subteams_made[members])
    team = Team(job_ranks, purpose, parent.timeout, identity)
    monitored = [parent.monitored_ranks[rank] for rank in ranks] if parent.monitor else []
    return opening.run(team, _from_monitor(team, parent.monitor, monitored))


def _local_id() -> TeamId:
    """The id of a team that has no monitor."""
    return (0, next(_local_ids))


def _job_ranks_of(comm: Comm) -> tuple[int, ...]:
    """The rank in COMM_WORLD of each rank of `comm`."""
    mpi = library.start()
    if not isinstance(comm, mpi.Intracomm):
        raise TypeError(f"comm must be an mpi4py intracommunicator, not {type(comm).__name__}")
    if comm == mpi.COMM_NULL:
        raise ValueError(f"rank {mpi.COMM_WORLD.rank}: comm is COMM_NULL; only members may use it")
    group, everyone = comm.Get_group(), mpi.COMM_WORLD.Get_group()
    ranks = tuple(group.Translate_ranks(None, everyone))
    group.Free()
    everyone.Free()
    if mpi.UNDEFINED in ranks:
        raise ValueError("comm has processes from outside COMM_WORLD, which mpirpc cannot use")
    return ranks


def _alone(team: Team, comm: Comm) -> Waits:
    """Even this can wait: Open MPI makes no communicator while an earlier one lacks a rank."""
    team.join()
    team.comm, request = comm.Idup()
    yield request.Test


def _from_all(team: Team, comm: Comm) -> Waits:
    """Every rank of `comm` calls this."""
    key = tuple(team.job_ranks)
    if team.size == 1:
        yield from _alone(team, comm)
        return
    monitor, first = monitor_thread.monitors.get(key), None
    if monitor is None:
        monitor, first = yield from _new_monitor(team, comm)
        monitor_thread.monitors[key] = monitor
    monitor.opens += 1
    team.id = (hash(key), monitor.opens)
    team.join(monitor, range(team.size))
    team.comm = (yield from _duplicate(comm)) if first is None else first
    monitor.liveness.opened = team.id[1]


def _from_some(team: Team, comm: Comm, ranks: Sequence[int]) -> Waits:
    """Only these ranks of `comm` call this."""
    members = set(team.job_ranks)
    key = min(
        (key for key in monitor_thread.monitors.copy() if members.issubset(key)), default=None
    )
    if team.size == 1:
        yield from _from_monitor(team, None, ())
    elif key is not None:
        monitor, name = monitor_thread.monitors[key], hash((-1, *team.job_ranks))
        monitor.made[name] += 1
        team.id = (name, monitor.made[name])
        places = {job_rank: rank for rank, job_rank in enumerate(key)}
        yield from _from_monitor(team, monitor, [places[job_rank] for job_rank in team.job_ranks])
    else:
        yield from _from_some_without_monitor(team, comm, ranks)


def _from_some_without_monitor(team: Team, comm: Comm, ranks: Sequence[int]) -> Waits:
    """These ranks of `comm` share no monitor, and MPI has no call for them that does not block."""
    made: Future[Comm] = Future()

    def create() -> None:
        try:
            made.set_result(create_subset(comm, ranks, None))
        except Exception as error:
            made.set_exception(error)

    thread = threading.Thread(target=create, name="mpirpc-open", daemon=True)
    thread.start()
    purpose = team.purpose
    ending.before_finalize(lambda: _abort_unless(made, purpose))
    yield made.done
    thread.join()
    yield from _from_all(team, made.result())
    made.result().Free()


def _from_monitor(team: Team, monitor: Monitor | None, ranks: Sequence[int]) -> Waits:
    """Only these ranks of the monitor call this."""
    if monitor is None or team.size == 1:
        yield from _alone(team, library.start().COMM_SELF)
        return
    team.join(monitor, ranks)
    comm, tag = monitor.comm, 2 + 2 * (hash(team.id) % _TAGS)
    leader, *others = ranks

    # Create_group has no deadline, so first make sure that all are here. The leader opens the
    # exchange, or it would take a rank that has come and given up for one that is waiting.
    peers = others if team.rank == 0 else [leader]
    for turn in range(3):
        word = _HANDSHAKE.pack(hash(team.id), turn)
        if team.rank == 0 and turn == 2:  # one may have answered, and given up since
            monitor.take_news()
            yield lambda: team.quitter() is None
        if (team.rank == 0) == (turn != 1):
            yield _all_of([comm.Isend(word, peer, tag) for peer in peers])
        else:
            has_heard = _listen(comm, list(peers), tag, word)
            yield opening.GoSignal(has_heard) if turn == 2 else has_heard
    # Not on the parent's communicator: Open MPI would send messages there that receives can match.
    wait = registry.Wait(team.id, team.purpose, "Create_group", 0, team.job_ranks)
    with monitor_thread.watch_blocking_call(wait, team.timeout):
        team.comm = create_subset(comm, ranks, tag + 1)


def _all_of(requests: list[Request]) -> Callable[[], bool]:
    return functools.partial(library.start().Request.Testall, requests)


def _listen(comm: Comm, peers: list[int], tag: int, word: bytes) -> Callable[[], bool]:
    """A test of whether all `peers` have said `word`.

    A team that timed out may have had the same tag. So post no receive, and skip other words.
    """
    heard = bytearray(len(word))

    def has_heard_all() -> bool:
        while peers and (message := comm.Improbe(peers[-1], tag)):
            message.Recv(heard)
            if heard == word:
                peers.pop()
        return not peers

    return has_heard_all


def _abort_unless(made: Future[Comm], purpose: str) -> None:
    if not made.done():
        library.abort(1, f"MPI cannot be finalized, since some ranks never came to start {purpose}")


class _Duplication:
    """One duplication, which starts when those before it on the same communicator have ended.

    A rank that gave up waiting leaves one behind, and Open MPI hangs on two at a time.
    """

    comm: Comm

    def __init__(self, original: Comm) -> None:
        self._original = original
        self._request: Request | None = None
        self._queue = _duplications.setdefault(id(original), deque())
        self._queue.append(self)

    def is_made(self) -> bool:
        while self in self._queue:
            first = self._queue.popleft()  # for good, if MPI raises
            if first._request is None:
                first.comm, first._request = self._original.Idup()
            if not first._request.Test():
                self._queue.appendleft(first)
                return False
        if not self._queue:
            _duplications.pop(id(self._original), None)
        return True


def _duplicate(comm: Comm) -> Generator[Callable[[], object], None, Comm]:
    copy = _Duplication(comm)
    yield copy.is_made
    return copy.comm


def _new_monitor(
    team: Team, comm: Comm
) -> Generator[Callable[[], object], None, tuple[Monitor, Comm]]:
    """A monitor, and the team's communicator.

    Only the first step is on `comm`, where the program may go on if it gives up waiting.
    """
    own = yield from _duplicate(comm)
    mine = pickle.dumps(tuple(Process.current())).ljust(_PROCESS_BYTES)
    joined = np.zeros((team.size, _PROCESS_BYTES), np.uint8)
    yield own.Iallgather(np.frombuffer(mine, np.uint8), joined).Test
    first = yield from _duplicate(own)
    # In Open MPI, a collective that fails holds up all later messages on its communicator.
    for_barriers = (yield from _duplicate(own)) if library.tolerates_faults() else own
    monitor = Monitor(
        own, for_barriers, team.job_ranks, [Process(*pickle.loads(row.data)) for row in joined]
    )

    # Connections are made on first use, which takes progress that a resting rank does not make.
    greetings = [own.Isend(_NOTHING, rank, _GREETING_TAG) for rank in monitor.liveness.listeners]
    greetings += [own.Irecv(_NOTHING, rank, _GREETING_TAG) for rank in monitor.liveness.subjects]
    yield _all_of(greetings)
    return monitor, first


if TYPE_CHECKING:
    from mpirpc._mpi.library import Comm

_HIDDEN_TAG = -5  # between ANY_TAG and the tags of Open MPI's collectives, which a death would fail


def create_subset(comm: Comm, ranks: Sequence[int], tag: int | None) -> Comm:
    """`tag` is None for a communicator of the program's own."""
    mpi, everyone = library.start(), comm.Get_group()
    members = everyone.Incl(list(ranks))
    try:
        inner = open_mpi_create_group() if tag is None or library.tolerates_faults() else None
        if inner is None:
            return comm.Create_group(members, tag or 0)
        made = ctypes.c_void_p()
        tag = _HIDDEN_TAG if tag is None else tag
        if status := inner(comm.handle, members.handle, tag, ctypes.byref(made)):
            raise mpi.Exception(status if status > 0 else mpi.ERR_INTERN)
        return mpi.Intracomm.fromhandle(made.value)
    finally:
        members.Free()
        everyone.Free()


@functools.cache
def open_mpi_create_group() -> Callable[..., int] | None:
    """`ompi_comm_create_group`, in the versions whose signature and handles are known."""
    mpi = library.start()
    vendor, version = mpi.get_vendor()
    if vendor != "Open MPI" or version[0] not in (4, 5):
        return None
    function = getattr(ctypes.CDLL(mpi.__file__), "ompi_comm_create_group", None)
    if function is not None:
        function.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p]
    return function
