"""Ends an agent: gracefully, once the whole job is quiet, or at once.

A graceful shutdown has two phases. In `_await_quiet` the rank goes on serving calls, and takes part
in the waves of `_protocol/termination.py` until they find that no call is left anywhere. Then
`close` stops the threads, fails whatever still waits, and frees everything. An abrupt shutdown, or
a failure, goes straight to `close`, which then tells the other ranks that this one has left.

With `abandon=True`, an ABANDON message spreads to all ranks, and the waves wait only for every rank
to call `shutdown`. Handlers may then outlive RPC, and are unwound as the process exits.

`_lock` guards the waves, which both the polling thread and the thread in `shutdown` advance.
`_closing` is held by the thread that closes. After a failure, that is the supervisor.
"""

from __future__ import annotations

import ctypes
import marshal
import threading
import time
from collections.abc import Callable, Mapping

from mpirpc._mpi.waiting import backoff
from mpirpc._process import ending, launcher
from mpirpc._process.interrupts import came_from_handler, uninterruptible
from mpirpc._protocol import wire
from mpirpc._protocol.termination import Outgoing, Termination
from mpirpc._protocol.wire import Message
from mpirpc._text import log
from mpirpc.errors import DeadlineError, MpirpcError
from mpirpc.rpc._agent.status import Status
from mpirpc.rpc._calls.caller import Caller
from mpirpc.rpc._calls.endpoint import Endpoint
from mpirpc.rpc._calls.pending import Pending
from mpirpc.rpc._handles.failure import Failure
from mpirpc.rpc._threads.events import Wakeup
from mpirpc.rpc._threads.thread_state import local

_FLUSH_SECONDS = 1.0  # for unfinished sends to leave, and again for the pool's threads to end
_SECONDS_TO_LEAVE, _LONGEST_TO_LEAVE = 0.2, 2.0  # how long to wait for the others to leave as well
_LONGEST_PAUSE = 0.05  # between checks of whether this rank has become idle
_BETWEEN_BUSY_REPORTS = 0.05  # so that waves do not spin while a rank works for a stream
_CLEARING_SECONDS = 10.0  # for cancelled tasks and closed generators to end
_FIRST_LOOK, _LONGEST_LOOK = 2.0, 30.0  # the seconds between looks for abandoned handlers
_ABANDON_COUNT = 1 << 48  # larger than any true count of messages; see `_counts_if_idle`

_HANDLER_THREADS = ("mpirpc-rpc", "mpirpc-actor", "mpirpc-async", "mpirpc-task")
_UNWIND_SECONDS = 0.5  # do not wait longer, since a thread that never wakes does no harm


class Shutdown:
    def __init__(
        self,
        endpoint: Endpoint,
        pending: Pending,
        caller: Caller,
        status: Status,
        received: Mapping[int, int],
        on_lost: Callable[[tuple[int, str]], object],
    ) -> None:
        self._endpoint, self._pending, self._caller = endpoint, pending, caller
        self._status, self._received, self._on_lost = status, received, on_lost
        self._lifetime = endpoint.lifetime
        self._peers = [worker.id for worker in endpoint.workers.all if worker.id != endpoint.rank]
        self._lock, self._closing = threading.RLock(), threading.RLock()
        self._wakeup = Wakeup()  # rung when the waves may have moved on
        self._waves = Termination(endpoint.rank, len(endpoint.workers.all))
        self._is_channel_closed = self._is_abandoning = False
        self.is_closed = False
        self.was_interrupted = False  # a signal's exception has ended a graceful wait
        # A signal's exception came out of a `shutdown` that had in fact finished. The program
        # cannot know that, so it may call `shutdown` once more without an error.
        self.may_be_repeated = False
        self._may_all_leave = False  # the other ranks are probably leaving at the same time
        self.leaked_rrefs = 0
        self.dependents: set[Callable[[], object]] = set()  # from `Runtime.at_shutdown`
        self.cancel_at_exit: Callable[[], object] = lambda: None

    @property
    def is_confirming(self) -> bool:
        """Whether the current wave may be the last, so that any further message would prolong
        it."""
        return self._waves.confirming and self._status.is_in_shutdown

    def on_wave(self, message: Message) -> None:
        with self._lock:
            self._send(self._waves.receive(marshal.loads(message.body)))
            self._check_left_behind()
        self._wakeup.ring()

    def on_abandon(self, _: Message | None) -> None:
        with self._lock:
            if not self._is_abandoning:
                self._is_abandoning = True
                self._pass_abandon_on()
        self._wakeup.ring()

    def _pass_abandon_on(self) -> None:
        """Send ABANDON to the live ranks 1, 2, 4, ... places after this one, which do the same."""
        me = self._endpoint.rank
        ring = sorted(set(self._peers) - set(self._waves.lost), key=lambda rank: (rank < me, rank))
        for power in range(len(ring).bit_length()):
            self._endpoint.post(ring[2**power - 1], wire.ABANDON)

    def _check_left_behind(self) -> None:
        """Treat all other ranks as lost, if they have ended the job without this one.

        That happens when a signal takes this rank out of `shutdown` just after its last report.
        """
        if self._waves.done and not self._status.is_in_shutdown:
            for rank in self._peers:
                self._on_lost((rank, "has shut down"))

    def lose(self, rank: int) -> None:
        with self._lock:
            self._waves.lose(rank)
            if self._is_abandoning:
                self._pass_abandon_on()
        self._wakeup.ring()

    def _send(self, outgoing: Outgoing) -> None:
        for rank, message in outgoing:
            self._endpoint.post(rank, wire.WAVE, 0, marshal.dumps(message))

    @uninterruptible
    def run(
        self, graceful: bool, timeout: float, at_exit: bool = False, abandon: bool = False
    ) -> None:
        """Shut down. A timeout of 0 means no limit.

        If a signal's exception ends the graceful wait, RPC goes on, and this may be called again.
        Any other exception closes RPC.
        """
        if graceful and local.depth:
            raise MpirpcError(
                "a graceful shutdown waits for every handler and callback, so it cannot be called "
                "from one: signal the main thread, and call it there"
            )
        with self._lock:
            if self._status.is_in_shutdown:
                raise MpirpcError(f"rank {self._endpoint.rank}: shutdown has been called already")
            self._status.is_in_shutdown = True
        try:
            if graceful and abandon:
                self.on_abandon(None)
            if graceful:
                self._await_quiet(timeout, at_exit)
        except BaseException as error:
            if came_from_handler(error):
                with self._lock:
                    self._status.is_in_shutdown, self.was_interrupted = False, True
                    self._check_left_behind()
            else:
                self.close(is_quiet=False)
            raise
        self._may_all_leave = not graceful or self._is_abandoning
        self.close(is_quiet=graceful)

    def at_exit(self) -> None:
        """End RPC for a program that has reached its end without doing so."""
        if self.was_interrupted or self._lifetime.is_over:
            self._may_all_leave = not self._lifetime.is_over
            self.close(is_quiet=False)
        elif not self._status.is_in_shutdown:  # otherwise a daemon thread is in `shutdown` already
            self.run(True, 0, at_exit=True)

    def _await_quiet(self, timeout: float, at_exit: bool) -> None:
        """Take part in the waves until they end the job."""
        began, holdup = time.monotonic(), self._status.holdup
        deadline = began + timeout if timeout else float("inf")
        # A server that calls `shutdown` waits here for the whole job, which is normal. A rank that
        # waits because its program has simply ended is worth a warning.
        warn_at = began + launcher.warn_after() if at_exit else float("inf")
        look_at = began + _FIRST_LOOK
        self._waves.must_close_streams, reported_at = False, began
        while not self._lifetime.is_over:
            with self._lock:
                if self._waves.must_close_streams:
                    self._waves.must_close_streams = False
                    for work in self._endpoint.background_work.copy():
                        work.close_stream()
                may_be_busy = time.monotonic() > reported_at + _BETWEEN_BUSY_REPORTS
                if self._waves.due and self._report(may_be_busy):
                    reported_at = time.monotonic()
                    self._endpoint.scheduler.end_nap()
                if self._waves.done:
                    return
                is_due = self._waves.due
            now = time.monotonic()
            if now >= deadline:
                raise DeadlineError(f"shutdown timed out after {timeout:g} s: {holdup()}")
            if now >= warn_at:
                warn_at = float("inf")
                log.warning(
                    "the program ended without calling shutdown, so this rank serves calls until "
                    "the others end: %s",
                    holdup(),
                )
            if now >= look_at:
                look_at = now + min(_FIRST_LOOK + (now - began) / 8, _LONGEST_LOOK)
                if warning := self._status.only_abandoned():
                    look_at = float("inf")
                    log.warning("%s", warning)
            # Nothing rings when this rank becomes idle, so check often while the wave waits for it.
            pause = backoff(now - began, _LONGEST_PAUSE) if is_due else 3600
            self._wakeup.sleep(min(pause, deadline - now, warn_at - now, look_at - now))
        raise self._lifetime.error()

    def _report(self, may_be_busy: bool) -> bool:
        """Report to the wave if this rank is idle, or else `may_be_busy` for streams alone.

        Return whether it has reported.
        """
        mark, counts = self._caller.latest_nested_call, self._counts_if_idle()
        if counts is None and not (may_be_busy and self._works_only_for_streams()):
            return False
        if mark != self._caller.latest_nested_call and not self._is_abandoning:
            return False
        has_stream = any(work.is_open_stream for work in self._endpoint.background_work.copy())
        is_unfinished = counts is None or (has_stream and not self._is_abandoning)
        self._send(self._waves.report(*(counts or (0, 0)), is_unfinished, mark))
        return True

    def _works_only_for_streams(self) -> bool:
        """Return whether nothing here could still read a stream, except the generators of others.

        A call counts on its caller, which knows whether a generator has made it. It counts on its
        callee only if the caller has given up on it.
        """
        endpoint = self._endpoint
        return not (
            any(not call.is_for_stream for call in self._pending.calls.copy().values())
            or endpoint.scheduler.has_task_without_slot
            or self._status.has_abandoned_handler
            or any(work.may_read_streams for work in endpoint.background_work.copy())
        )

    def _counts_if_idle(self) -> tuple[int, int] | None:
        """Return the messages sent and received, or None if this rank still has work.

        The totals are read before and after the test for idleness, and must not have changed. That
        makes up for the lack of one lock over all the state involved.
        """
        endpoint = self._endpoint

        def totals() -> tuple[int, int]:
            lost = set(self._waves.lost)
            sent, received = (
                sum(count for rank, count in counts.items() if rank not in lost)
                for counts in (endpoint.channel.counts(), dict(self._received))
            )
            return sent, received

        if self._is_abandoning:
            # Report made-up counts, whether idle or not. Each rank has "received" one huge unit,
            # and the first has "sent" one to each. So the sums balance exactly when every live
            # rank has got the ABANDON and reports this way.
            alive = [rank for rank in (endpoint.rank, *self._peers) if rank not in self._waves.lost]
            sent = _ABANDON_COUNT * len(alive) if endpoint.rank == min(alive) else 0
            return sent, _ABANDON_COUNT
        before = totals()
        has_garbage = endpoint.rrefs.has_garbage and not self._waves.confirming
        is_idle = not (self._pending.calls or has_garbage) and endpoint.scheduler.is_idle
        # The scheduler and background work hand tasks to each other, so ask the scheduler both
        # before and after.
        is_idle = is_idle and all(work.is_idle for work in endpoint.background_work.copy())
        is_idle = is_idle and endpoint.scheduler.is_idle
        return before if is_idle and totals() == before else None

    @uninterruptible
    def close(self, is_quiet: bool) -> None:
        """Stop RPC on this rank now. Unless the job `is_quiet`, tell the others that it has
        left."""
        if self.is_closed:
            return
        with self._closing:
            try:
                self._close(is_quiet)
            except BaseException:
                # A signal's handler may raise while a future's result is being unpickled. Every
                # part of `_close` can be repeated, so finish the job first.
                self._close(is_quiet)
                raise

    def _close(self, is_quiet: bool) -> None:
        endpoint, lifetime = self._endpoint, self._lifetime
        if self.is_closed:
            return
        endpoint.flush(_FLUSH_SECONDS)
        lifetime.is_over = True
        self._wakeup.ring()
        for work in endpoint.background_work.copy():
            work.stop()
        is_idle = is_quiet and not self._is_abandoning
        if self._is_abandoning:
            ending.before_finalize(unwind_abandoned_threads)
        endpoint.scheduler.stop(_FLUSH_SECONDS if is_idle else 0)
        is_clean = is_idle and not self._pending.lost and lifetime.failure is None
        if not self._is_channel_closed:
            have_all_left = self._have_all_left()
            self._is_channel_closed = True
            # This includes a shutdown that abandons calls: its last WAVE may be stuck behind their
            # data, and the other ranks must not wait for that.
            if not (is_idle or have_all_left):
                self._send_leave()
            endpoint.channel.close(is_clean)
        self._pending.close()
        self._caller.stop_calling(range(len(endpoint.workers.all)))
        self._pending.listeners.clear()
        end = time.monotonic() + (_CLEARING_SECONDS if is_idle else _LONGEST_PAUSE)
        for work in endpoint.background_work.copy():
            work.join(max(end - time.monotonic(), 0))
        endpoint.background_work.clear()
        for context_id in list(endpoint.contexts.live):
            endpoint.end_context(context_id)
        endpoint.contexts.sends.clear()
        endpoint.rrefs.close(Failure.own(MpirpcError, f"RPC {lifetime.ending}"))
        endpoint.rrefs.collect()
        self.leaked_rrefs = endpoint.rrefs.handles
        endpoint.pool.clear()
        self._status.join()
        while self.dependents:
            self.dependents.pop()()
        endpoint.team.close(is_clean)
        self.is_closed = True
        self.cancel_at_exit()

    def _have_all_left(self) -> bool:
        """Wait briefly, and return whether all other ranks are leaving too.

        If so, none needs a LEAVE, which saves a message for every pair of ranks.
        """
        may_all_leave, self._may_all_leave = self._may_all_leave, False
        if not may_all_leave or self._pending.lost or self._lifetime.failure is not None:
            return False
        team = self._endpoint.team
        return team.all_come_within(min(_SECONDS_TO_LEAVE + team.size / 100, _LONGEST_TO_LEAVE))

    def _send_leave(self) -> None:
        reason, failure = "has shut down without waiting", self._lifetime.failure
        if failure is not None:
            reason = f"has left: its RPC {self._lifetime.ending}"
            log.error("%s: RPC %s", self._endpoint.label, self._lifetime.ending, exc_info=failure)
        head = wire.HEADER.pack(wire.LEAVE, 0, 0, 0, 0)
        self._endpoint.channel.send_last(self._peers, head + marshal.dumps(reason[:500]))


def unwind_abandoned_threads() -> None:
    """Raise SystemExit in the handlers that are still running, just before the process exits.

    Left alone, such a daemon thread is ended by Python when it next asks for the GIL. If that
    happens inside torch, the C++ runtime aborts the process, and the job's exit status is a
    failure.
    """
    threads = [
        thread for thread in threading.enumerate() if thread.name.startswith(_HANDLER_THREADS)
    ]
    for thread in threads:
        ident = ctypes.c_ulong(thread.ident or 0)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(SystemExit))
    end = time.monotonic() + _UNWIND_SECONDS
    for thread in threads:
        thread.join(max(end - time.monotonic(), 0))
