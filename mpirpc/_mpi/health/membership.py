"""The side of a team that faces its monitor: which members are lost, and roll calls.

A rank has three numbers here: in the team, which all arguments and results use; in the monitor
(`monitored_ranks`); and in COMM_WORLD (`job_ranks`), which messages to people use.

`_lock` guards every team's callbacks, and whether the team is listed in the registry.
"""

from __future__ import annotations

import threading
import traceback
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from mpirpc._mpi import registry
from mpirpc._mpi.health import monitor_thread
from mpirpc._mpi.health.monitor_thread import ROLL_CALL_SECONDS
from mpirpc._process.interrupts import uninterruptible
from mpirpc.errors import WorkerLostError

if TYPE_CHECKING:
    from mpirpc._mpi.health.monitor import Monitor
    from mpirpc._mpi.registry import Report, TeamId

_lock = threading.Lock()


class Membership:
    """The base class of `Team`. `monitor` is None until `join`, and in a team of one rank."""

    def __init__(self, identity: TeamId, purpose: str, job_ranks: Sequence[int], rank: int) -> None:
        self.id = identity
        self.purpose = purpose  # names the team in messages, such as "a process group"
        self.job_ranks = job_ranks  # each member's rank in COMM_WORLD
        self.rank = rank
        self.size = len(job_ranks)
        self.collectives = 0  # how many this rank has entered; making the team is number 0
        # Answers a roll call with what the team's owner is doing, on the monitor's thread. It
        # returns a list of records, whose text reads well after "rank 3 ".
        self.reporter: Callable[[], Any] | None = None
        self.monitor: Monitor | None = None
        self.monitored_ranks: Sequence[int] = ()  # each member's rank in the monitor
        # Each callback of `on_lost`, with the ranks that it has been told of.
        self._callbacks: list[tuple[Callable[[int, str], None], set[int]]] = []
        self._is_listed = False

    def join(self, monitor: Monitor | None = None, monitored_ranks: Sequence[int] = ()) -> None:
        """List this team in the registry, and have it monitored."""
        self._is_listed = True
        registry.teams[self.id] = self
        if monitor is not None:
            self.monitor, self.monitored_ranks = monitor, monitored_ranks
            monitor_thread.add(monitor, self)

    @uninterruptible
    def leave(self, clean: bool) -> bool:
        """Undo `join`, and return False if there was nothing to undo.

        Unless the end is `clean`, the other members will count this rank as lost when it exits.
        """
        with _lock:
            was_listed, self._is_listed = self._is_listed, False
            self._callbacks = []
        if was_listed:
            registry.remove(self)
            self.reporter = None
            if self.monitor is not None:
                if not clean:
                    self.monitor.unclean.append(registry.root_of(self.id))
                monitor_thread.remove(self.monitor, self)
        return was_listed

    @uninterruptible
    def on_lost(self, callback: Callable[[int, str], None]) -> None:
        """Have `callback(rank, reason)` called once for each member that is lost.

        A member is lost if it dies, or exits without closing its team cleanly. The callback runs on
        the monitor's thread, or at once for earlier losses. The reason reads well after the rank's
        name, as "has died" does.
        """
        with _lock:
            self._callbacks = [*self._callbacks, (callback, set())]
        self.tell_lost()

    def tell_lost(self) -> None:
        """Call each callback for the lost members that it has not yet been told of."""
        if self.monitor is None or not self._callbacks:
            return
        deserted = self.monitor.liveness.news.deserted.get(registry.root_of(self.id), 0)
        members = enumerate(self.monitored_ranks)
        lost = {rank: "has exited" for rank, monitored in members if deserted >> monitored & 1}
        for rank, reason in (lost | self.dead()).items():
            for callback, told in self._callbacks:
                with _lock:
                    is_news = rank not in told
                    told.add(rank)
                try:
                    if is_news:
                        callback(rank, reason)
                except Exception:
                    traceback.print_exc()

    @uninterruptible
    def roll_call(
        self, ranks: Sequence[int] | None = None, timeout: float = ROLL_CALL_SECONDS
    ) -> dict[int, Report]:
        """Return the report of each of `ranks`, by default all. Silent ranks are left out."""
        ranks = range(self.size) if ranks is None else ranks
        reports = self._ask([rank for rank in ranks if rank != self.rank], timeout, full=True)
        if self.rank in ranks:
            reports[self.rank] = registry.report(self.job_ranks[self.rank], self.id, full=True)
        return dict(sorted(reports.items()))

    def counts(
        self, ranks: Sequence[int], timeout: float = ROLL_CALL_SECONDS
    ) -> dict[int, int | None]:
        """Return how many collectives each of `ranks` has entered. Silent ranks are left out.

        The count is None for a rank that does not know this team. Being asked this also tells a
        rank that a collective has failed, so that it never frees the team's communicator.
        """
        reports = self._ask(ranks, timeout, full=False)
        counts = {rank: report.collectives for rank, report in reports.items()}
        if self.monitor is not None:
            for rank in ranks:
                count = self.monitor.last_count(self.monitored_ranks[rank], self.id)
                if count is not None:
                    counts[rank] = count
        return counts

    @property
    def is_monitored(self) -> bool:
        return self.monitor is not None and not monitor_thread.has_left

    def has_losses(self) -> bool:
        """Return whether any rank of the monitor has exited or died, member or not.

        This is a cheap test to make before `dead` and `has_exited`.
        """
        if self.monitor is None or monitor_thread.has_left:
            return False
        news = self.monitor.liveness.news
        return bool(news.exited or news.died or self.monitor.leavers)

    def tell_gave_up(self, timed_out: bool) -> None:
        """Tell the members, also those yet to come, that this rank will not open the team."""
        if self.is_monitored and self.monitor is not None:
            self.monitor.tell_gave_up(self.monitored_ranks, self.id, timed_out)

    def tell_left(self) -> None:
        """Have the members count this rank as lost, since it cannot start what the team is for."""
        if self.is_monitored and self.monitor is not None:
            self.monitor.tell_left(self.monitored_ranks, self.id)

    def quitter(self) -> tuple[int, bool] | None:
        """Return a member that has given up on opening this team, or None if none has said so.

        The result is the member's rank in the job, and whether it gave up because of a timeout.
        """
        return None if self.monitor is None else self.monitor.quitters.get(self.id)

    def has_exited(self, rank: int) -> bool:
        return self.monitor is not None and self.monitor.liveness.has_exited(
            self.monitored_ranks[rank]
        )

    def dead(self) -> dict[int, str]:
        """Return the members that have died, or that `tell_left`, each with the reason."""
        monitor = self.monitor
        if monitor is None or not (monitor.liveness.news.died or monitor.leavers):
            return {}
        why = {rank: death.reason for rank, death in monitor.liveness.news.died.items()}
        places = {monitored: rank for rank, monitored in enumerate(self.monitored_ranks)}
        left = sorted(monitor.leavers.get(self.id, set()) - why.keys())
        dead = {rank: why[monitored] for monitored, rank in places.items() if monitored in why}
        return dead | {places[monitored]: "could not start" for monitored in left}

    def lost_error(self, operation: str, rank: int, reason: str) -> WorkerLostError:
        me, other = self.job_ranks[self.rank], self.job_ranks[rank]
        return WorkerLostError(f"rank {me}: {operation} cannot finish: rank {other} {reason}")

    def is_resting(self, rank: int) -> bool:
        """Return whether a member has closed all teams of this monitor, and so answers nothing."""
        monitor = self.monitor
        return monitor is not None and monitor.liveness.is_resting(self.monitored_ranks[rank])

    def why_silent(self, rank: int) -> str:
        """Return why a member has not answered a roll call, in words to follow its name."""
        if self.monitor is None:
            return "cannot be asked"
        return self.monitor.why_silent(self.monitored_ranks[rank])

    def _ask(self, ranks: Sequence[int], timeout: float, full: bool) -> dict[int, Report]:
        if self.monitor is None:
            return {}
        asked = {self.monitored_ranks[rank]: rank for rank in ranks}
        answers = monitor_thread.roll_call(self.monitor, list(asked), self.id, timeout, full)
        return {asked[rank]: report for rank, report in answers.items()}
