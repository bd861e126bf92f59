"""Explains what this rank's RPC is doing or waiting for.

`records` is this rank's answer to a roll call, such as that of `diagnose`. The rest holds roll
calls of its own, to explain a call that has timed out or a shutdown that does not end.

There is no lock. `records` runs on any thread while the others go on, so it copies each
container before reading it. The result need not be one consistent moment.
"""

from __future__ import annotations

import contextlib
import threading
import time

from mpirpc._mpi.health import diagnosis
from mpirpc._protocol.status import (
    ActorStatus,
    GpuBusy,
    InShutdown,
    Queued,
    Record,
    Running,
    Waiting,
)
from mpirpc._text import log, name_of
from mpirpc.rpc._calls.callee import Callee
from mpirpc.rpc._calls.endpoint import Endpoint
from mpirpc.rpc._calls.pending import Pending
from mpirpc.rpc._calls.request import Request
from mpirpc.rpc._handles.future import Call

_RECORDS = 12  # the most of one kind in a report
_SECONDS_BETWEEN_REPORTS = 60.0
_ROLL_CALL_SECONDS = 0.3  # short, since an uncaught timeout ends the job half a second later
_RANKS_FOLLOWED = 4  # along a chain of calls that wait for each other
_ONLY_ABANDONED = (
    "shutdown waits only for handlers whose callers have gone. To end the job without waiting "
    "for them, have one worker call shutdown(abandon=True), for example as the last line of its "
    "`with init_rpc()` block. That must be its first call of shutdown, since one that has timed "
    "out cannot be repeated."
)
_NO_WORK = (Queued, GpuBusy, InShutdown)  # the records that stand for no running call


def _abandoned(records: list[Record]) -> list[Running]:
    """Return the handlers among these records that no caller waits for any more."""
    rows = [record.running if type(record) is ActorStatus else record for record in records]
    return [row for row in rows if type(row) is Running and row.is_abandoned]


class Status:
    def __init__(self, endpoint: Endpoint, pending: Pending, callee: Callee) -> None:
        self.is_in_shutdown = False
        self._endpoint, self._pending, self._callee = endpoint, pending, callee
        self._next_at = 0.0  # no timeout is reported before then
        self._thread: threading.Thread | None = None
        self._just_expired: Call | None = None  # still listed as waiting, for the report about it

    def records(self) -> list[Record]:
        label, now = self._endpoint.workers.label, time.monotonic()
        calls = self._pending.calls.copy()
        if (expired := self._just_expired) is not None:
            calls[expired.id] = expired
        alike: dict[tuple[int, str], list[float]] = {}
        for call in calls.values():
            alike.setdefault((call.to, name_of(call.function)), []).append(now - call.started)
        records: list[Record] = [
            Waiting(to, label(to), name, max(ages), len(ages))
            for (to, name), ages in sorted(alike.items(), key=lambda it: -max(it[1]))[:_RECORDS]
        ]
        scheduler = self._endpoint.scheduler
        records += self._handlers()[:_RECORDS]
        records += [row for it in self._endpoint.background_work.copy() for row in it.records()][
            :_RECORDS
        ]
        if queued := scheduler.admission.queued:
            is_full = scheduler.admission.is_holding_back
            limit = "max_waiting_handlers" if is_full else "num_worker_threads"
            records.append(Queued(queued, limit))
        return [*records, InShutdown()] if self.is_in_shutdown else records

    def _handlers(self) -> list[Running]:
        rows = [
            self.running(request, request.function, began)
            for request, began in self._endpoint.scheduler.handlers.copy().items()
            if isinstance(request, Request)
        ]
        awaited = self._callee.awaited.copy().values()
        return rows + [self.running(it.request, it.name, it.request.began) for it in awaited]

    def running(self, request: Request, function: object, began: float) -> Running:
        """Return the record of a handler that has been in `function` since `began`."""
        # The turn of a stream is a request of its own, and the flags are on the original one.
        call = self._callee.unanswered.get(request.key, request)
        is_abandoned = call.is_abandoned or (call.is_cancelled and call.stream_listener is not None)
        caller = self._endpoint.workers.label(request.source)
        return Running(caller, name_of(function), time.monotonic() - began, is_abandoned)

    @property
    def has_abandoned_handler(self) -> bool:
        """Whether a handler runs, other than a generator, for a caller that waits no longer."""
        return any(
            request.is_abandoned and not request.unread and request.stream_listener is None
            for request in self._callee.unanswered.copy().values()
        )

    def only_abandoned(self) -> str:
        """Return a warning if a graceful shutdown waits only for handlers whose callers have gone.

        Otherwise return "". So that the job warns only once, all but the first rank that has such a
        handler get "" too.
        """
        if not _abandoned(self.records()):
            return ""
        team, order, workers = self._endpoint.team, self._endpoint.order, self._endpoint.workers
        alive = [worker.id for worker in workers.all if worker.id not in self._pending.lost]
        reports = team.roll_call([order[rank] for rank in alive])
        found: dict[int, list[Running]] = {}
        for rank in alive:
            records = (reports[order[rank]].data or []) if order[rank] in reports else []
            rows = _abandoned(records)
            at_work = sum(type(record) not in _NO_WORK for record in records)
            if InShutdown() not in records or at_work > len(rows):
                return ""
            if rows:
                found[rank] = rows
        lines = [f"{workers.label(rank)} {row}" for rank, rows in found.items() for row in rows]
        if min(found, default=None) != self._endpoint.rank:
            return ""
        return "\n".join([_ONLY_ABANDONED, *lines[:_RECORDS]])

    def timed_out(self, call: Call) -> None:
        """Log who waits for whom, at most once a minute.

        That takes roll calls, so it happens on a thread of its own and does not delay the error.
        """
        if time.monotonic() >= self._next_at and not self._endpoint.lifetime.is_over:
            self._next_at = time.monotonic() + _SECONDS_BETWEEN_REPORTS
            name = name_of(call.function)
            self._just_expired = Call(
                call.id, call.to, call.kind, name, timeout=0, now=call.started
            )
            thread = threading.Thread(
                target=self._log, args=(call.to,), name="mpirpc-report", daemon=True
            )
            # No thread can be started, so go without the report.
            with contextlib.suppress(RuntimeError):
                thread.start()
                self._thread = thread

    def _log(self, callee: int) -> None:
        """Ask the callee what it waits for, then the ranks that it waits for, and log the chain."""
        team, order = self._endpoint.team, self._endpoint.order
        reports = team.roll_call([team.rank], _ROLL_CALL_SECONDS)
        self._just_expired = None
        silent: list[int] = []
        ahead = [order[callee]]
        while ahead and len(reports) + len(silent) <= _RANKS_FOLLOWED:
            rank = ahead.pop(0)
            if rank in reports or rank in silent:
                continue
            reports |= team.roll_call([rank], _ROLL_CALL_SECONDS)
            if rank in reports:
                ahead += [
                    order[it.callee] for it in reports[rank].data or () if type(it) is Waiting
                ]
            else:
                silent.append(rank)
        why_silent = {team.job_ranks[rank]: team.why_silent(rank) for rank in silent}
        report = diagnosis.render({r.rank: r for r in reports.values()}, why_silent)
        log.warning("%s: a call timed out.\n%s", self._endpoint.label, report)

    def holdup(self) -> str:
        """Return text that says which ranks keep a graceful shutdown waiting, and why."""
        team, order, workers = self._endpoint.team, self._endpoint.order, self._endpoint.workers
        others = [worker.id for worker in workers.all if worker.id not in self._pending.lost]
        reports = team.roll_call([order[rank] for rank in others])
        absent, busy = [], []
        for rank in others:
            report = reports.get(order[rank])
            if report is None:
                absent.append(rank)
            elif report.data is not None and not report.exited:  # otherwise its RPC has ended too
                if InShutdown() not in report.data:
                    absent.append(rank)
                elif len(report.data) > 1:
                    busy.append(rank)
        text = "; ".join(
            f"{', '.join(map(workers.label, ranks))} {state}"
            for ranks, state in ((absent, "never arrived"), (busy, "had calls under way"))
            if ranks
        )
        details = diagnosis.describe(team, [order[rank] for rank in absent + busy], 0.5)
        rows = [row for rank in busy for row in reports[order[rank]].data]
        others_at_work = sum(type(row) not in _NO_WORK for row in rows)
        if not absent and 0 < len(_abandoned(rows)) == others_at_work:
            text += f"; {_ONLY_ABANDONED}"
        return f"{self._endpoint.label} waits; {text or 'calls kept coming'}\n{details}"

    def join(self) -> None:
        if self._thread is not None:
            self._thread.join()
