"""Ends an agent: gracefully, once the whole job is quiet, or at once.

`_lock` guards the termination state, which the poller and the thread in `shutdown` both change.
"""

from __future__ import annotations

import marshal
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from mpirpc._mpi.health import diagnosis
from mpirpc._process import settings
from mpirpc._protocol import wire
from mpirpc._protocol.termination import Outgoing, Termination
from mpirpc.errors import DeadlineError, MpirpcError
from mpirpc.rpc._agent.status import IN_SHUTDOWN
from mpirpc.rpc._handles.failure import Failure, log
from mpirpc.rpc._threads.local import local

if TYPE_CHECKING:
    from mpirpc.rpc._agent.agent import Agent

_FLUSH_SECONDS = 1.0
_LONGEST_PAUSE = 0.05


class Shutdown:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._lock = threading.RLock()
        self._news = threading.Event()
        self._waves = Termination(agent.rank, len(agent.workers.all))
        self.has_begun = False
        self.leaked_rrefs = 0
        self.cancel_at_exit: Callable[[], object] = lambda: None

    @property
    def is_confirming(self) -> bool:
        return self._waves.confirming

    def hear(self, message: Any) -> None:
        with self._lock:
            self._send(self._waves.receive(message))
        self._news.set()

    def lose(self, rank: int) -> None:
        with self._lock:
            self._waves.lose(rank)
        self._news.set()

    def _send(self, outgoing: Outgoing) -> None:
        for rank, message in outgoing:
            self._agent.post(rank, wire.WAVE, 0, marshal.dumps(message))

    def run(self, graceful: bool, timeout: float, at_exit: bool = False) -> None:
        agent = self._agent
        if graceful and local.depth:
            raise MpirpcError(
                "a graceful shutdown waits for every handler and callback, so it cannot be called "
                "from one: signal the main thread, and call it there"
            )
        with self._lock:
            if self.has_begun:
                raise MpirpcError(f"rank {agent.rank}: shutdown has been called already")
            self.has_begun = True
        self.cancel_at_exit()
        is_quiet = False
        try:
            if graceful:
                self._await_quiet(timeout, at_exit)
                is_quiet = True
        finally:
            if not is_quiet:
                farewell = marshal.dumps("has shut down without waiting")
                for rank in range(len(agent.workers.all)):
                    if rank != agent.rank:
                        agent.post(rank, wire.LEAVE, 0, farewell)
            self._close(is_quiet)

    def _await_quiet(self, timeout: float, at_exit: bool) -> None:
        began = time.monotonic()
        deadline = began + timeout if timeout else float("inf")
        # A server waits here for the whole job, which is no news. A rank that ran off its end is.
        warn_at = began + settings.warn_after() if at_exit else float("inf")
        while True:
            self._news.clear()
            with self._lock:
                if self._waves.due and (counts := self._counts_if_idle()):
                    self._send(self._waves.report(*counts))
                    self._agent.scheduler.expect()
                if self._waves.done:
                    return
                is_due = self._waves.due
            now = time.monotonic()
            if now >= deadline:
                raise DeadlineError(f"shutdown timed out after {timeout:g} s: {self._holdup()}")
            if now >= warn_at:
                warn_at = float("inf")
                log.warning("the program ended without shutdown and serves on: %s", self._holdup())
            pause = min(0.0002 + (now - began) / 20, _LONGEST_PAUSE) if is_due else 3600
            self._news.wait(min(pause, deadline - now, warn_at - now))

    def _counts_if_idle(self) -> tuple[int, int] | None:
        agent = self._agent

        def totals() -> tuple[int, int]:
            lost = set(self._waves.lost)
            sent, received = (
                sum(count for rank, count in dict(counts).items() if rank not in lost)
                for counts in (agent.transport.sent, agent.received)
            )
            return sent, received

        before = totals()
        has_garbage = agent.references.has_garbage and not self._waves.confirming
        is_idle = not (agent.pending or has_garbage) and agent.scheduler.is_idle
        return before if is_idle and totals() == before else None

    def _holdup(self) -> str:
        agent = self._agent
        others = [w.id for w in agent.workers.all if w.id not in agent.lost]
        reports = agent.team.roll_call([agent.order[rank] for rank in others])
        absent, busy = [], []
        for rank in others:
            report = reports.get(agent.order[rank])
            if report is None:
                absent.append(rank)
            elif report.data is not None and not report.exited:  # else it has given up as well
                if IN_SHUTDOWN not in report.data:
                    absent.append(rank)
                elif len(report.data) > 1:
                    busy.append(rank)
        text = "; ".join(
            f"{', '.join(map(agent.workers.label, ranks))} {state}"
            for ranks, state in ((absent, "never arrived"), (busy, "had calls under way"))
            if ranks
        )
        details = diagnosis.describe(agent.team, [agent.order[rank] for rank in absent + busy], 0.5)
        return f"{agent.workers.label(agent.rank)} waits; {text or 'calls kept coming'}\n{details}"

    def _close(self, is_quiet: bool) -> None:
        agent = self._agent
        agent.flush(_FLUSH_SECONDS)
        agent.closed = True
        agent.scheduler.stop(_FLUSH_SECONDS if is_quiet else 0)
        is_clean = is_quiet and not agent.lost
        agent.transport.close(is_clean)
        for call_id in [*agent.pending.copy(), *agent.creating.copy()]:
            agent.abandon(call_id)
        while agent.scheduler.settled:
            agent.complete(agent.scheduler.settled.popleft())
        while agent.scheduler.urgent:
            function, argument = agent.scheduler.urgent.popleft()
            if function == agent.complete:
                function(argument)
        agent.wake_senders()
        for context_id in list(agent.contexts.live):
            agent.end_context(context_id)
        agent.contexts.sends.clear()
        agent.references.close(Failure.own(MpirpcError, "RPC has been shut down"))
        agent.references.collect()
        self.leaked_rrefs = agent.references.handles
        agent.pool.clear()
        agent.reports.join()
        agent.team.close(is_clean)
