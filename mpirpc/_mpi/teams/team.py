"""A team: a private communicator whose waits have deadlines. Every subsystem talks through one.

A wait first only polls, since most end within microseconds. One that lasts longer goes on in
`SlowWait`, which naps, looks out for lost ranks, and at the deadline holds a roll call to name the
ranks that never came.

There is no lock. One thread at a time may run a team's collectives, and any thread may `wait`.
Arguments and results number ranks as the team does, and messages to people as COMM_WORLD does.

The collectives here are critical sections (see `_process/interrupts.py`). A signal's handler runs
only while one naps, and if the handler raises, the buffers that MPI still holds are kept alive.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import pickle
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mpirpc._memory import quarantine
from mpirpc._mpi import library, registry
from mpirpc._mpi.health import diagnosis
from mpirpc._mpi.health.membership import Membership
from mpirpc._mpi.health.monitor_thread import ROLL_CALL_SECONDS
from mpirpc._mpi.waiting import SPIN_SECONDS, Check, checking, in_bursts, nap, pause, wait_until
from mpirpc._process import ending, launcher
from mpirpc._process.interrupts import uninterruptible
from mpirpc._text import log, name_ranks
from mpirpc.errors import DeadlineError, MpirpcError, WorkerLostError

if TYPE_CHECKING:
    from mpirpc._mpi.library import Comm, Request
    from mpirpc._mpi.registry import TeamId

DEFAULT_TIMEOUT = 1800.0

_LOOK_SECONDS = 0.1  # between two looks for lost ranks
# What a rank sent before it exited may arrive this long after the news of its exit.
_SECONDS_IN_FLIGHT = 2.0
_RANKS_ASKED_AT_ONCE = 8


class Team(Membership):
    """Some ranks of the job, on a communicator that nothing else uses.

    `timeout` bounds each wait, in seconds; None waits for ever. A team is made in `create.py`,
    and must be closed.
    """

    comm: Comm
    second_comm: Comm | None = None  # see `for_collectives`

    def __init__(
        self, job_ranks: Sequence[int], purpose: str, timeout: float | None, identity: TeamId
    ) -> None:
        mpi = library.start()
        super().__init__(identity, purpose, job_ranks, job_ranks.index(mpi.COMM_WORLD.rank))
        self.timeout = timeout
        self._clean = True
        self.subteams_made: Counter[int] = Counter()  # by a hash of their members
        self._test_all = mpi.Request.Testall

    @property
    def for_collectives(self) -> Comm:
        """The communicator for MPI's own collectives. It is `comm`, except under ULFM.

        In Open MPI, a collective that fails for a rank's death holds up all later messages on its
        communicator, also those between the survivors.
        """
        return self.comm if self.second_comm is None else self.second_comm

    @uninterruptible
    def close(self, clean: bool = True) -> None:
        """Close the team. Pass `clean=False` if messages may still be on their way.

        The communicator is freed only if `clean` is set and no wait has failed. Otherwise MPI could
        reuse it for a later team, which would receive the old messages. Closing the last team waits
        for the monitor's thread, and so for any `on_lost` callback that is running.
        """
        if ending.is_forked() or library.start().Is_finalized():
            return
        clean, self._clean = clean and self._clean, False
        if self.leave(clean) and clean:
            registry.retire(self.id, self.comm, self.second_comm)

    def enter(self, operation: str) -> None:
        """Note that this rank starts a collective, so that a timeout can name who did not."""
        self.collectives += 1

    def blame(
        self, error: BaseException, operation: str, peers: Sequence[int] | None = None
    ) -> WorkerLostError | None:
        """Return the error to raise in place of MPI's if a member's death caused it, or else None.

        After a death, any MPI call on the team may fail, with one of several classes of error.
        `peers` are the ranks to blame first.
        """
        mpi = library.start()
        if not isinstance(error, mpi.Exception) or not library.tolerates_faults():
            return None
        if error.Get_error_class() == mpi.ERR_TRUNCATE:
            return None
        # A transport may fail on a dead rank's memory before MPI has heard of the death.
        deadline = time.monotonic() + _SECONDS_IN_FLIGHT
        while not (dead := self.known_dead()) and time.monotonic() < deadline:
            time.sleep(0.02)
        if not dead:
            return None
        self._clean = False
        rank = next((each for each in dead if each in (peers or ())), min(dead))
        lost = self.lost_error(operation, rank, dead[rank])
        lost.__cause__ = error
        return lost

    @contextlib.contextmanager
    def blaming(self, operation: str, peers: Sequence[int] | None = None) -> Iterator[None]:
        """Have a block of MPI calls raise WorkerLostError if it fails for a member's death."""
        try:
            yield
        except Exception as error:
            if lost := self.blame(error, operation, peers):
                raise lost from error
            raise

    def known_dead(self) -> dict[int, str]:
        """Like `dead`, but also ask MPI: the monitor lags behind it, and may not exist yet."""
        failed = library.failed_ranks(library.start().COMM_WORLD)
        members = enumerate(self.job_ranks if failed else ())
        return {rank: "has died" for rank, name in members if name in failed} | self.dead()

    def check_alive(self, operation: str, peer: int | None = None) -> None:
        """Raise a WorkerLostError if this member, or by default any, is known to have died."""
        for rank, reason in self.known_dead().items():
            if peer in (None, rank):
                raise self.lost_error(operation, rank, reason)

    def wait(
        self,
        requests: Sequence[Request],
        operation: str,
        *,
        timeout: float | None = None,
        peers: Sequence[int] | None = None,
        keep: object = None,
    ) -> None:
        """Wait for the requests of the collective last entered, or for messages with `peers`.

        Args:
            requests: MPI's requests, all of which must complete.
            operation: Names the wait in errors and in roll calls.
            timeout: Overrides the team's.
            peers: None for a collective. For messages, either one rank for each request, or all
                the ranks that could complete them. An empty list means any rank.
            keep: The buffers. MPI cannot give them back if the wait fails, so they are leaked.

        Raises:
            DeadlineError, WorkerLostError: Time ran out, or an awaited rank is gone.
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
        """Like `wait`, but poll `done` until it returns a true value.

        Any one of `peers` could make that happen.
        """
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
            if lost := self.blame(error, operation, peers):
                raise lost from error
            # The others must not free a communicator that holds this collective's messages. Asking
            # for their counts tells them so. A timeout has asked already, and they learn of a loss
            # or of a quitter by themselves.
            is_news = not (isinstance(error, DeadlineError) or self.has_losses() or self.quitter())
            if peers is None and is_news:
                others = [rank for rank in range(self.size) if rank != self.rank]
                self.counts(others, ROLL_CALL_SECONDS if isinstance(error, Exception) else 0)
            raise

    @uninterruptible
    def barrier(self, operation: str) -> None:
        self.enter(operation)
        self.wait([self.for_collectives.Ibarrier()], operation)

    @uninterruptible
    def all_come_within(self, seconds: float) -> bool:
        """Enter a last barrier, which the others may never enter, and wait for at most `seconds`.

        True means that every rank has entered it. The team is of no further use either way.
        """
        if library.tolerates_faults():  # a barrier could then fail on only some of the ranks
            return False
        self._clean = False
        request = self.for_collectives.Ibarrier()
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
        wait(self.for_collectives.Iallgather(mine, sizes), sizes.nbytes, (mine, sizes))
        joined = bytearray(int(sizes.sum()))
        wait(
            self.for_collectives.Iallgatherv(data, [joined, sizes.tolist()]),
            len(joined),
            (data, joined),
        )
        return _unpickle_each(joined, sizes.tolist())

    @uninterruptible
    def gather(self, value: Any, operation: str, root: int = 0) -> list[Any] | None:
        """Return every rank's value on `root`, and None on the other ranks."""
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        mine = np.array([len(data)], np.int64)
        sizes = np.zeros(self.size if self.rank == root else 0, np.int64)
        self.enter(operation)
        self.wait([self.for_collectives.Igather(mine, sizes, root)], operation, keep=(mine, sizes))
        joined = bytearray(int(sizes.sum()))
        into = [joined, sizes.tolist()] if self.rank == root else None
        done = in_bursts(self.for_collectives.Igatherv(data, into, root).Test, len(joined or data))
        self.wait_for(done, operation, keep=(data, joined))
        return _unpickle_each(joined, sizes.tolist()) if self.rank == root else None

    @uninterruptible
    def broadcast(self, value: Any, operation: str, root: int = 0) -> Any:
        """Return the value of `root`, on every rank."""
        data = bytearray(pickle.dumps(value, pickle.HIGHEST_PROTOCOL) if self.rank == root else b"")
        size = np.array([len(data)], np.int64)
        self.enter(operation)
        self.wait([self.for_collectives.Ibcast(size, root)], operation, keep=size)
        if self.rank != root:
            data = bytearray(int(size[0]))
        self.wait_for(
            in_bursts(self.for_collectives.Ibcast(data, root).Test, len(data)), operation, keep=data
        )
        return value if self.rank == root else pickle.loads(data)


def _unpickle_each(joined: bytearray, sizes: list[int]) -> list[Any]:
    view = memoryview(joined)
    ends = itertools.accumulate(sizes)
    return [pickle.loads(view[end - size : end]) for size, end in zip(sizes, ends, strict=True)]


class SlowWait:
    """The slow part of one wait, which looks out for lost ranks and explains a timeout.

    The wait is for the team's last collective if `peers` is None, and otherwise for messages.
    """

    def __init__(
        self,
        team: Membership,
        operation: str,
        peers: Sequence[int] | None,
        requests: Sequence[Request],
    ) -> None:
        self._team = team
        self._requests = requests
        self._operation = operation
        self._peers = None if peers is None else peers or range(team.size)
        self._collective = team.collectives if peers is None else None
        # If each request has its own peer, we can tell exactly which peers are still awaited.
        self._is_paired = peers is not None and len(peers) == len(requests) > 0
        self._did_their_part: set[int] = set()  # ranks that exited after entering the collective
        self._deserted_since: float | None = None  # when an awaited peer was first seen to be gone
        self._me = f"rank {team.job_ranks[team.rank]}"

    @uninterruptible
    def wait(self, done: Callable[[], object], began: float, timeout: float | None) -> None:
        """Nap until `done` returns a true value. Raise at the deadline, or if a rank is lost."""
        team, thread = self._team, threading.get_ident()
        deadline = math.inf if timeout is None else began + timeout
        # Only the opening of a team, which is its collective number 0, warns while it waits.
        reminder = began + launcher.warn_after() if self._collective == 0 else math.inf
        look = began
        wait = registry.Wait(
            team.id, team.purpose, self._operation, self._collective, team.job_ranks
        )
        try:
            while not done():
                now = time.monotonic()
                if now >= look or now >= deadline:
                    look = now + _LOOK_SECONDS
                    if self._peers is not None:
                        wait = wait._replace(ranks=[team.job_ranks[r] for r in self._awaited()])
                    registry.waits[thread] = (wait, began)
                    self._check_for_losses(now, deadline - now < _SECONDS_IN_FLIGHT)
                    if now >= deadline:
                        raise DeadlineError(self._explain(deadline - began))
                    if now >= reminder:
                        reminder += now - began
                        log.warning(
                            "mpirpc: %s: has waited %.0f s for every rank to arrive at %s. If only "
                            "some ranks make this call, name them with comm=. If a driver alone "
                            "saves or loads a checkpoint, pass collective=False.",
                            self._me,
                            now - began,
                            self._operation,
                        )
                nap(now - began)
        finally:
            registry.waits.pop(thread, None)

    def _awaited(self) -> list[int]:
        """Return the other ranks that this wait may still depend on."""
        team = self._team
        if self._peers is None:
            ranks: Sequence[int] = range(team.size)
        elif self._is_paired:
            pairs = zip(self._peers, self._requests, strict=True)
            ranks = [peer for peer, request in pairs if not request.Get_status()]
        else:
            ranks = self._peers
        return [rank for rank in dict.fromkeys(ranks) if rank != team.rank]

    def _check_for_losses(self, now: float, near_deadline: bool) -> None:
        """Raise if a rank that this wait needs has given up, died or exited."""
        team = self._team
        if (quitter := team.quitter()) is not None:
            timed_out = quitter[1]
            # If both ranks have been waiting for a third, this one's own timeout is about to name
            # it, which is the more useful error.
            if not (timed_out and near_deadline):
                raise (DeadlineError if timed_out else MpirpcError)(
                    f"{self._me}: {self._operation} cannot finish: {self._gave_up(*quitter)}"
                )
        if not team.has_losses():
            return
        awaited, dead = self._awaited(), team.dead()
        for rank in awaited:
            if rank in dead:
                raise team.lost_error(self._operation, rank, dead[rank])
        exited = [
            rank for rank in awaited if team.has_exited(rank) and rank not in self._did_their_part
        ]
        if self._collective is not None:
            counts = team.counts(exited[:_RANKS_ASKED_AT_ONCE])
            for rank, count in counts.items():
                if self._is_behind(count):
                    raise team.lost_error(self._operation, rank, "has exited without entering it")
            self._did_their_part.update(counts)
        elif exited and (self._is_paired or exited == awaited):
            if self._deserted_since is None:
                self._deserted_since = now
            elif now - self._deserted_since >= _SECONDS_IN_FLIGHT:
                raise team.lost_error(self._operation, exited[0], "has exited")
        else:
            self._deserted_since = None

    def _gave_up(self, rank: int, timed_out: bool) -> str:
        return (
            f"rank {rank} {'timed out' if timed_out else 'was interrupted'} while it waited for "
            f"every rank to arrive at the start of {self._team.purpose}"
        )

    def _is_behind(self, count: int | None) -> bool:
        """Return whether a rank that has entered `count` collectives has yet to enter this one."""
        # A rank that does not know the team has not arrived to make it, or closed it long ago.
        return self._collective == 0 if count is None else count < (self._collective or 0)

    def _explain(self, timeout: float) -> str:
        """Return the message of a timeout. If the team is monitored, this holds a roll call."""
        team, awaited = self._team, self._awaited()
        text = f"{self._me}: {self._operation} timed out after {timeout:g} s"

        def names(ranks: Sequence[int]) -> str:
            return name_ranks(team.job_ranks[rank] for rank in ranks)

        if not awaited:
            return text
        if not team.is_monitored:
            some_of = "one or more of " if len(awaited) > 1 else ""
            return f"{text}, waiting for {some_of}{names(awaited)}"
        if self._collective is None:
            return f"{text}, waiting for {names(awaited)}\n{diagnosis.describe(team, awaited)}"
        counts = team.counts(awaited)
        absent = [rank for rank in awaited if rank in counts and self._is_behind(counts[rank])]
        mute = [rank for rank in awaited if rank not in counts]
        findings = [f"{names(absent)} never entered it"] if absent else []
        if not absent and (quitter := team.quitter()) is not None:
            findings.append(self._gave_up(*quitter))
        if mute:
            findings.append(f"no answer from {names(mute)}")
        if self._collective == 0 and (resting := [*filter(team.is_resting, mute)]):
            findings.append(f"{names(resting)} never entered it")
        if not findings:
            findings = [
                (
                    "every rank entered it, so either a rank is stuck inside it or the timeout is "
                    "too short"
                )
            ]
        details = [f"rank {team.job_ranks[rank]} {team.why_silent(rank)}" for rank in mute[:4]]
        if absent or not mute:
            details.append(diagnosis.describe(team, absent or awaited))
        return "\n".join([f"{text}: {'; '.join(findings)}", *details])
