"""The side of a team that faces its monitor: lost members, and roll calls."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from mpirpc._mpi import registry
from mpirpc._mpi.health import monitor_thread
from mpirpc._mpi.health.monitor_thread import ROLL_CALL_SECONDS
from mpirpc._process.interrupts import uninterruptible

if TYPE_CHECKING:
    from mpirpc._mpi.health.monitor import Monitor
    from mpirpc._mpi.registry import Report, TeamId

_lock = threading.Lock()  # guards every member's callbacks, and whether it is listed


class Membership:
    def __init__(self, identity: TeamId, purpose: str, job_ranks: Sequence[int], rank: int) -> None:
        self.id = identity
        self.purpose = purpose
        self.job_ranks = job_ranks  # each member's rank in COMM_WORLD
        self.rank = rank
        self.size = len(job_ranks)
        self.collectives = 0  # how many this rank has entered; making the team is number 0
        # Called on the monitor's thread. It returns lines that read well after "rank 3 ".
        self.reporter: Callable[[], Any] | None = None
        self.monitor: Monitor | None = None
        self.monitored_ranks: Sequence[int] = ()  # each member's rank in the monitor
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
        """Undo `join`. False if there was nothing to undo."""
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
        """Have `callback(rank, reason)` called once for each member that dies, or that exits
        without closing its team cleanly. It runs on the monitor thread, or now for earlier losses.

        The reason reads well after the rank's name: "has died".
        """
        with _lock:
            self._callbacks = [*self._callbacks, (callback, set())]
        self.tell_lost()

    def tell_lost(self) -> None:
        if self.monitor is None or not self._callbacks:
            return
        deserted = self.monitor.liveness.news.deserted.get(registry.root_of(self.id), 0)
        lost = {r: "has exited" for r, w in enumerate(self.monitored_ranks) if deserted >> w & 1}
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
        """What each of `ranks`, by default all, is doing. Those that do not answer are left out."""
        ranks = range(self.size) if ranks is None else ranks
        reports = self._ask([rank for rank in ranks if rank != self.rank], timeout, full=True)
        if self.rank in ranks:
            reports[self.rank] = registry.report(self.job_ranks[self.rank], self.id, full=True)
        return dict(sorted(reports.items()))

    def counts(
        self, ranks: Sequence[int], timeout: float = ROLL_CALL_SECONDS
    ) -> dict[int, int | None]:
        """How many collectives each of `ranks` has entered, for those that can be found out.

        None stands for a rank that does not know this team.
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
        """Whether any rank of the monitor is gone: a quick test before the two below."""
        if self.monitor is None or monitor_thread.has_left:
            return False
        return bool(self.monitor.liveness.news.exited or self.monitor.liveness.news.died)

    def tell_gave_up(self, timed_out: bool) -> None:
        """Tell the members, also those yet to come, that this rank will not open the team."""
        if self.is_monitored and self.monitor is not None:
            self.monitor.tell_gave_up(self.monitored_ranks, self.id, timed_out)

    def quitter(self) -> tuple[int, bool] | None:
        """The job's rank of a member that has said so, and whether that was for a timeout."""
        return None if self.monitor is None else self.monitor.quitters.get(self.id)

    def has_exited(self, rank: int) -> bool:
        return self.monitor is not None and self.monitor.liveness.has_exited(
            self.monitored_ranks[rank]
        )

    def dead(self) -> dict[int, str]:
        """The members that have died, each with the reason."""
        died = {} if self.monitor is None else self.monitor.liveness.news.died
        if not died:
            return {}
        members = enumerate(self.monitored_ranks)
        return {rank: died[monitored].reason for rank, monitored in members if monitored in died}

    def is_resting(self, rank: int) -> bool:
        """Whether a member has no team of this one's monitor open, and so answers nothing."""
        monitor = self.monitor
        return monitor is not None and monitor.liveness.is_resting(self.monitored_ranks[rank])

    def why_silent(self, rank: int) -> str:
        """Why a member has not answered a roll call."""
        if self.monitor is None:
            return "cannot be asked"
        return self.monitor.why_silent(self.monitored_ranks[rank])

    def _ask(self, ranks: Sequence[int], timeout: float, full: bool) -> dict[int, Report]:
        if self.monitor is None:
            return {}
        asked = {self.monitored_ranks[rank]: rank for rank in ranks}
        answers = monitor_thread.roll_call(self.monitor, list(asked), self.id, timeout, full)
        return {asked[rank]: report for rank, report in answers.items()}
