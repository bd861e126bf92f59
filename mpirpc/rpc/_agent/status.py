"""Says what this rank's RPC is waiting for: in `diagnose`, and in the log after a timeout."""

from __future__ import annotations

import threading
import time
from typing import TYPE_CHECKING

from mpirpc._mpi.health import diagnosis
from mpirpc.rpc._handles.failure import log
from mpirpc.rpc._handles.future import Call, name_of

if TYPE_CHECKING:
    from mpirpc.rpc._agent.agent import Agent

IN_SHUTDOWN = "is in shutdown"

_LINES = 12
_SECONDS_BETWEEN_REPORTS = 60.0
_ROLL_CALL_SECONDS = 0.3  # an uncaught timeout ends the job half a second later
_RANKS_FOLLOWED = 4


class Reports:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._next_at = 0.0
        self._thread: threading.Thread | None = None
        self._just_expired: Call | None = None

    def lines(self) -> list[str]:
        """Each reads well after the rank's name."""
        agent, now = self._agent, time.monotonic()
        calls = agent.pending.copy()
        if (expired := self._just_expired) is not None:
            calls[expired.id] = expired
        alike: dict[tuple[int, str], list[float]] = {}
        for call in calls.values():
            alike.setdefault((call.to, name_of(call.function)), []).append(now - call.started)
        lines = [
            f"waits for {agent.workers.label(to)} in {name} for {max(ages):.1f} s"
            + (f" ({len(ages)} calls)" if len(ages) > 1 else "")
            for (to, name), ages in sorted(alike.items(), key=lambda item: -max(item[1]))[:_LINES]
        ]
        scheduler = agent.scheduler
        for request, began in list(scheduler.requests.items())[:_LINES]:
            caller = agent.workers.label(request.source)
            lines.append(
                f"has run {name_of(request.function)} for {caller} for {now - began:.1f} s"
            )
        if queued := len(scheduler.nested) + len(scheduler.fresh):
            lines.append(f"has {queued} calls waiting for a thread")
        return [*lines, IN_SHUTDOWN] if agent.shutdown.has_begun else lines

    def timed_out(self, call: Call) -> None:
        """Log who waits for whom. On a thread, so that the error is not late; and not too often."""
        if time.monotonic() >= self._next_at and not self._agent.closed:
            self._next_at = time.monotonic() + _SECONDS_BETWEEN_REPORTS
            self._just_expired = Call(call.id, call.to, name_of(call.function), 0, call.started)
            thread = threading.Thread(target=self._log, name="mpirpc-report", daemon=True)
            thread.start()
            self._thread = thread

    def _log(self) -> None:
        agent, call = self._agent, self._just_expired
        assert call is not None
        team = agent.team
        # Follow the chain of waits from the callee.
        reports = team.roll_call([team.rank], _ROLL_CALL_SECONDS)
        self._just_expired = None
        silent: list[int] = []
        ahead = [agent.order[call.to]]
        while ahead and len(reports) + len(silent) <= _RANKS_FOLLOWED:
            rank = ahead.pop(0)
            if rank in reports or rank in silent:
                continue
            reports |= team.roll_call([rank], _ROLL_CALL_SECONDS)
            if rank not in reports:
                silent.append(rank)
                continue
            ahead += [
                agent.order[worker.id]
                for line in reports[rank].data or ()
                for worker in agent.workers.all
                if line.startswith(f"waits for {worker.name} ")
            ]
        excuses = {team.job_ranks[rank]: team.why_silent(rank) for rank in silent}
        report = diagnosis.render({r.rank: r for r in reports.values()}, excuses)
        log.warning("%s: a call timed out.\n%s", agent.workers.label(agent.rank), report)

    def join(self) -> None:
        if self._thread is not None:
            self._thread.join()
