"""Opens teams: makes the communicator and finds the monitor, with a deadline on every wait.

There is one way for each situation:

    _alone                      a team of one rank, which needs no monitor
    _from_all                   all ranks of a communicator, which is duplicated without blocking
    _from_monitor               some ranks of a monitor, through which they first shake hands
    _from_some_without_monitor  some ranks that have never met, on a thread that may block

Each way is a generator that yields a test for everything that it must wait for, and `opening.py`
runs it. A generator can be continued by another thread if its caller gives up.

Making a team counts as its collective number 0, so that a timeout can name the ranks that did not
come. Naming them takes a monitor, so the first time that some ranks meet there is only the
deadline.

There is no lock: the members open their teams one at a time, and in the same order.
"""

from __future__ import annotations

import functools
import itertools
import pickle
import struct
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, cast

import numpy as np

from mpirpc._mpi import library, registry
from mpirpc._mpi.health import monitor_thread
from mpirpc._mpi.health.monitor import Monitor
from mpirpc._mpi.teams import opening
from mpirpc._mpi.teams.opening import Waits
from mpirpc._mpi.teams.subsets import (
    can_create_in_steps,
    create_in_steps,
    create_subset,
    releasing_turn,
)
from mpirpc._mpi.teams.team import DEFAULT_TIMEOUT, Team
from mpirpc._process import ending
from mpirpc._process.processes import Process

if TYPE_CHECKING:
    from mpirpc._mpi.library import Comm, Request
    from mpirpc._mpi.registry import TeamId

# The tags on a monitor's communicator, where MPI guarantees only those up to 32767. The mailbox has
# tag 0, and the greetings of a new monitor have 1. Then come `_TAGS` pairs, one of which a new team
# uses for its handshake and its communicator. The rest are for the flows of `p2p.py`.
_GREETING_TAG = 1
_TAGS = 16000
FIRST_SPARE_TAG = 2 * _TAGS + 2

_ROLL, _HERE, _GO, _MADE, _USE = range(5)  # the messages of the handshake in `_from_monitor`
_HANDSHAKE = struct.Struct("qB")  # a hash of the team's id, and one of those
_NOTHING = bytearray()
_PROCESS_BYTES = 256  # room for a pickled `Process`

_local_ids = itertools.count()
# By the `id` of a communicator: its duplications that are under way or have yet to start.
_duplications: dict[int, deque[_Duplication]] = {}


def open_team(
    purpose: str,
    comm: Comm | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
    *,
    ranks: Sequence[int] | None = None,
    may_retry: bool = False,
) -> Team:
    """Make a team of `comm`, by default the job, or of only these `ranks` of it, in this order.

    The members call this, and nobody else. All of them must open their teams in the same order,
    since the n-th attempt of one member pairs with the n-th attempt of every other. If one gives
    up, that attempt fails on all, also on those that come later. So no attempt is paired with the
    wrong call.

    Pass `may_retry` where any attempt is as good as the next, as for a constructor. A member that
    missed an attempt can then join the others' next one.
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


def copy_comm(team: Team, operation: str) -> Comm:
    """Return another communicator of the team's ranks. All call this, before any of them sends."""
    team.enter(operation)
    if not can_create_in_steps():
        copy, request = team.comm.Idup()
        team.wait([request], operation)
        return copy
    steps = create_in_steps(team.comm, range(team.size), tag=0)
    try:
        while True:
            team.wait_for(releasing_turn(next(steps)), operation, keep=steps)
    except StopIteration as end:
        team.barrier(operation)
        return cast("Comm", end.value)


def _local_id() -> TeamId:
    """Return an id that only this rank knows, for a team that has no monitor, or none yet."""
    return (0, next(_local_ids))


def _job_ranks_of(comm: Comm) -> tuple[int, ...]:
    """Return the rank in COMM_WORLD of each rank of `comm`."""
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
    """Open a team of one rank.

    Even this can wait: Open MPI makes no communicator while an earlier one still lacks a rank.
    """
    team.join()
    team.comm, request = comm.Idup()
    yield request.Test


def _from_all(team: Team, comm: Comm) -> Waits:
    """Open a team of every rank of `comm`, and make their monitor if they have none."""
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
    if can_create_in_steps():  # `Idup` is not safe there: see `subsets.py`
        yield from _from_monitor(team, monitor, range(team.size))
    else:
        team.join(monitor, range(team.size))
        team.comm = (yield from _duplicate(comm)) if first is None else first
    monitor.liveness.opened = team.id[1]


def _from_some(team: Team, comm: Comm, ranks: Sequence[int]) -> Waits:
    """Open a team of these ranks of `comm`, on any monitor that has all of them."""
    members = set(team.job_ranks)
    key = min(  # `min`, so that every member picks the same monitor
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
    """Open a team of these ranks of `comm`, which share no monitor.

    MPI has only a blocking call to make a communicator of some ranks. So a thread makes that call,
    while this one waits with a deadline.
    """
    if can_create_in_steps():
        subset = yield from create_in_steps(comm, ranks, None)
        yield from _from_all(team, subset)
        subset.Free()
        return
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
    """Open a team of these ranks of the monitor. Only they call this.

    The call that makes their communicator blocks, and has no deadline. So a handshake, which has
    one, first makes sure that all members are here:

        leader  -- ROLL -->  member
        leader  <-- HERE --  member
        leader  --- GO --->  member     and then all enter the blocking call

    It is the leader that begins. If the members did, it could take the message of a rank that has
    come and given up for that of one that is waiting.

    Under ULFM the communicator is made in steps, after which MADE and USE form a barrier.
    """
    if monitor is None or team.size == 1:
        yield from _alone(team, library.start().COMM_SELF)
        return
    team.join(monitor, ranks)
    comm, tag = monitor.comm, 2 + 2 * (hash(team.id) % _TAGS)
    leader, *others = ranks
    is_leader = team.rank == 0
    peers = others if is_leader else [leader]

    def exchange(kind: int) -> Callable[[], object]:
        """Send or await one message of the handshake, and return the test for that."""
        message = _HANDSHAKE.pack(hash(team.id), kind)
        if is_leader == (kind not in (_HERE, _MADE)):
            return _all_of([comm.Isend(message, peer, tag) for peer in peers])
        has_heard = _listen(comm, list(peers), tag, message)
        return opening.GoSignal(has_heard) if kind == _GO else has_heard

    yield exchange(_ROLL)
    yield exchange(_HERE)
    if is_leader:  # a member may have answered, and given up since
        monitor.take_news()
        yield lambda: team.quitter() is None
    yield exchange(_GO)
    if can_create_in_steps():
        # The tag of a failed attempt stays in use, so draw it from the upper half of all tags.
        mpi = library.start()
        highest = mpi.COMM_WORLD.Get_attr(mpi.TAG_UB)
        own_tag = highest - hash(team.id) % (highest // 2)
        team.comm = yield from create_in_steps(comm, ranks, own_tag)
        team.second_comm = yield from create_in_steps(comm, ranks, own_tag - 1)
        yield exchange(_MADE)
        yield exchange(_USE)
        return
    # Not on the parent's communicator: Open MPI would send messages there that receives can match.
    wait = registry.Wait(team.id, team.purpose, "Create_group", 0, team.job_ranks)
    with monitor_thread.watch_blocking_call(wait, team.timeout):
        team.comm = create_subset(comm, ranks, tag + 1)


def _all_of(requests: list[Request]) -> Callable[[], bool]:
    return functools.partial(library.start().Request.Testall, requests)


def _listen(comm: Comm, peers: list[int], tag: int, expected: bytes) -> Callable[[], bool]:
    """Return a test of whether all `peers` have sent the `expected` message of a handshake.

    Two teams can have the same tag. So this skips any message that a failed team has left behind.
    It also probes instead of posting a receive, which after a timeout would take a later team's
    message.
    """
    heard = bytearray(len(expected))

    def has_heard_all() -> bool:
        while peers and (message := comm.Improbe(peers[-1], tag)):
            message.Recv(heard)
            if heard == expected:
                peers.pop()
        return not peers

    return has_heard_all


def _abort_unless(made: Future[Comm], purpose: str) -> None:
    if not made.done():
        library.abort(1, f"MPI cannot be finalized, since some ranks never came to start {purpose}")


class _Duplication:
    """One `Idup`, which starts only when the earlier ones of the same communicator have ended.

    A rank that gave up waiting leaves its `Idup` running, and Open MPI hangs on two at a time.
    """

    comm: Comm

    def __init__(self, original: Comm) -> None:
        self._original = original
        self._request: Request | None = None
        self._queue = _duplications.setdefault(id(original), deque())
        self._queue.append(self)

    def is_made(self) -> bool:
        while self in self._queue:
            first = self._queue.popleft()  # so that it is dropped if MPI raises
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
) -> Generator[Callable[[], object], None, tuple[Monitor, Comm | None]]:
    """Make the monitor of these ranks. The generator returns it, and the team's communicator.

    The latter is None where communicators are made in steps.

    Only the first duplication uses `comm`. The program may go on to use `comm` if it gives up
    waiting, while a thread continues with the rest of this.
    """
    own = yield from _duplicate(comm)
    mine = pickle.dumps(tuple(Process.current())).ljust(_PROCESS_BYTES)
    joined = np.zeros((team.size, _PROCESS_BYTES), np.uint8)
    yield own.Iallgather(np.frombuffer(mine, np.uint8), joined).Test
    first = None if can_create_in_steps() else (yield from _duplicate(own))
    # In Open MPI, a collective that fails holds up all later messages on its communicator.
    for_barriers = (yield from _duplicate(own)) if library.tolerates_faults() else own
    monitor = Monitor(
        own, for_barriers, team.job_ranks, [Process(*pickle.loads(row.data)) for row in joined]
    )

    # MPI connects two ranks on first use, which needs both to poll. A resting rank does not poll,
    # so the connections for heartbeats are made now.
    greetings = [own.Isend(_NOTHING, rank, _GREETING_TAG) for rank in monitor.liveness.listeners]
    greetings += [own.Irecv(_NOTHING, rank, _GREETING_TAG) for rank in monitor.liveness.subjects]
    yield _all_of(greetings)
    monitor.see_to_watchdog()
    return monitor, first
