"""Decides which thread polls, and which runs a handler. Hand-offs are most of a small call's cost.

One pool thread at a time is the poller: it polls, and runs what arrives on its own stack. When a
task holds it up, another takes over: at once if the task waits in one of our calls, and otherwise
after a tick of the supervisor. A thread that waits for an answer polls for it for a short while,
and so does one that is making call after call; the poller then stands back, since two threads that
both use MPI fight for the GIL. A caller runs nobody else's task: it may hold the user's locks.

`_lock` guards admission and who is the poller. `_poll_lock` is held while bytes move, never while
users' code runs. A thread sleeps on a `Wakeup`, and rechecks when it rings. The user's own threads
come here only inside a step, which holds signals back; `wait` is one.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from mpirpc._memory.gpu.streams import is_started as uses_gpu
from mpirpc._memory.gpu.streams import reset_thread
from mpirpc._mpi import library
from mpirpc._process.interrupts import atomic_or_fatal, held, is_due
from mpirpc._protocol import pacing
from mpirpc._protocol.admission import Admission, Handler
from mpirpc._protocol.pacing import LONGEST_TICK, NEXT_CALL, SPIN, TICK
from mpirpc._text import log
from mpirpc.rpc._threads.events import Latch, Wakeup
from mpirpc.rpc._threads.lifetime import Lifetime
from mpirpc.rpc._threads.thread_state import local, run_as_callback

_T = TypeVar("_T")

_DRAINED = 256
_LOOKS, _EAGER_LOOKS = 2, 32  # for a message, in one poll; the more on a core of our own
_LONGEST_SLEEP = 1.0  # the supervisor's, since a thread that is out of stack cannot ring

_now = time.monotonic
_yield_core = ctypes.CDLL(None).sched_yield  # unlike os.sched_yield, always gives up the GIL too

_SHORT_INTERVAL = 0.0001
_usual_interval: list[float] = []


class Settled(Protocol):
    @property
    def future(self) -> object:
        """None once a thread has begun to complete it."""


class Pollable(Protocol):
    handle: Callable[..., None]  # runs a request
    complete: Callable[..., None]  # completes a settled call's future
    wants_polling: Callable[[float], bool]  # given the time, says whether to poll without naps

    def poll(self, looks: int) -> bool:
        """Move bytes, and route at most one message or batch. True if one arrived."""

    def needs_housekeeping(self, now: float) -> bool: ...

    def keep_house(self, _: None) -> None: ...

    def on_failure(self) -> None:
        """Close, since a step has broken."""


class Scheduler:
    _work: Pollable

    def __init__(self, lifetime: Lifetime, slots: int, max_waiting: int, label: str) -> None:
        self.on_broken = lifetime.on_broken
        self._lifetime, self._label = lifetime, label
        self._lock = threading.RLock()
        self._poll_lock = threading.Lock()
        self.admission = Admission(slots, max_waiting)
        self.nested, self.fresh = self.admission.nested, self.admission.fresh
        self.urgent: deque[tuple[Callable[[Any], object], Any]] = deque()  # these need no slot
        self.settled: deque[Settled] = deque()  # calls that a polling caller will likely complete
        self.handlers: dict[Handler, float] = {}  # those admitted, with the time when each began
        self._active = 0  # tasks of any kind that have started
        self._threads: dict[Wakeup, threading.Thread] = {}
        self._idle: dict[Wakeup, None] = {}
        self._sleeping_waiters: set[Wakeup] = set()
        self._poller: Wakeup | None = None
        self._poller_task: object = None
        self._poller_began = 0.0
        self._spinner: Latch | None = None
        self._is_slow = False  # tasks have been taking long, so waiting ones get threads at once
        self._is_napping = self._supervisor_sleeps = self._has_held_back = False
        self._active_at = _now()
        self._spin_until = self._caller_polls_until = self._drain_at = self._calling_since = 0.0
        self._shared_until = self._crowded_until = 0.0
        self._next_is_soon_until = 0.0  # a message that comes by then starts the poller spinning
        self._supervisor = threading.Thread(
            target=self._supervise, name="mpirpc-supervisor", daemon=True
        )

    def start(self, work: Pollable) -> None:
        self._work = work
        self._supervisor.start()
        with self._lock:
            self._poller = self._wake_thread()

    def stop(self, wait: float) -> None:
        """Once the lifetime is over. Threads are joined, except those in a task after `wait`."""
        with self._lock:
            threads = {self._lifetime.supervisor: self._supervisor, **self._threads}
            self.nested.clear()
            self.fresh.clear()
        # A broken step may have left it locked.
        if self._poll_lock.acquire(True, -1 if self._lifetime.failure is None else 0.2):
            self._poll_lock.release()
        for wakeup in [*threads, *self._sleeping_waiters.copy()]:
            wakeup.ring()
        end = _now() + wait
        for thread in threads.values():
            if thread is not threading.current_thread() and thread.is_alive():
                thread.join(max(end - _now(), 0.01 if len(threads) < 100 else 0))
        _restore_switch_interval()

    @property
    def is_idle(self) -> bool:
        with self._lock:
            return not (self._active or self.urgent or self.settled or self.nested or self.fresh)

    def submit(self, function: Callable[[_T], object], argument: _T) -> None:
        """Queue a task that needs no slot, from any thread."""
        self.urgent.append((function, argument))
        self.wake_poller()

    def defer(self, function: Callable[[Any], object], argument: object) -> None:
        """Queue a task that the pool runs as it runs a future's callback. This wakes no thread."""
        self.urgent.append((functools.partial(run_as_callback, function), argument))

    def end_nap(self) -> None:
        """A message is on its way out or back."""
        self._active_at = _now()
        if self._is_napping and (poller := self._poller) is not None:
            self._is_napping = False
            poller.ring()

    def caller_polls(self) -> None:
        """A caller is at work on its futures, so it polls in place of the poller."""
        now = _now()
        self._caller_polls_until = now + NEXT_CALL
        if self._is_napping:
            self.end_nap()
        if now > self._drain_at:  # a poll at every call would add a quarter to its time
            self._caller_polls_until = now + LONGEST_TICK
            if now > self._drain_at + TICK:
                self._calling_since = now
            self.drain()
            now = _now()
            self._drain_at = now + pacing.batch(now - self._calling_since)
            self._caller_polls_until = now + NEXT_CALL
            if self.urgent or self.nested or self.fresh:
                self.wake_poller()

    def wake_poller(self) -> None:
        """See that a thread polls and runs tasks now."""
        with self._lock:
            self._active_at, self._caller_polls_until = _now(), 0.0
            if self._poller_task is not None:
                self._replace_poller()
            elif self._poller is not None:
                self._poller.ring()

    def lend_slot(self, handler: Handler) -> None:
        """A handler begins to wait for something, and holds no slot until `reclaim_slot`."""
        with self._lock:
            if self.admission.lend(handler) and (self.nested or self.fresh):
                self.wake_poller()

    def reclaim_slot(self, handler: Handler) -> None:
        with self._lock:
            self.admission.reclaim(handler)

    def wait_in_critical_section(
        self, latch: Latch, deadline: float | None, began: float | None = None
    ) -> bool:
        """Wait on any thread. False if the deadline came first. A call gives when it `began`."""
        handler = local.handler
        if handler is not None:
            self.lend_slot(handler)
        try:
            if self._spinner is None:
                self._spinner = latch
                self._spin(latch, deadline, began)
            return latch.done or self._sleep_on(latch, deadline)
        finally:
            if self._spinner is latch:
                self._spinner = None
            if handler is not None:
                self.reclaim_slot(handler)
            elif not local.depth:
                self._caller_polls_until = _now() + NEXT_CALL
            if self.urgent or self.nested or self.fresh:
                self.wake_poller()

    wait = atomic_or_fatal(wait_in_critical_section)

    def _spin(self, latch: Latch, deadline: float | None, packed_from: float | None) -> None:
        began = _now()
        while not (latch.done or (held and is_due())):
            if self.poll(_EAGER_LOOKS if began > self._shared_until else _LOOKS):
                if not latch.done and (self.urgent or self.nested or self.fresh):
                    return
                continue
            now = _now()
            if self._work.wants_polling(now) and (deadline is None or now < deadline):
                _yield_core()
            elif now - began < SPIN or (
                packed_from and now - began < pacing.spin(began - packed_from)
            ):
                self._pause(now, began)
            else:
                return

    def _pause(self, now: float, since: float) -> None:
        """Let others run between two polls, unless the wait is young and nobody wants the core.

        Yielding to a process that computes loses a whole time slice, while a sleeper that wakes
        gets its core back at once. So after such a loss, sleep for a while instead.
        """
        if now < self._crowded_until:
            time.sleep(pacing.SHORTEST_SLEEP)
        elif now - since > pacing.BEFORE_YIELDING or now < self._shared_until:
            _yield_core()
            lost = _now() - now
            if lost > TICK:
                self._crowded_until = now + pacing.CROWDED
            if lost > pacing.CONTEXT_SWITCH:
                self._shared_until = now + lost + TICK

    def _sleep_on(self, latch: Latch, deadline: float | None) -> bool:
        if self._spinner is latch:
            self._spinner = None
        wakeup = Wakeup()
        with self._lock:
            latch.sleepers += (wakeup,)
        self._sleeping_waiters.add(wakeup)
        self.wake_poller()
        try:
            while not latch.done:
                if self._lifetime.failure is not None:
                    raise self._lifetime.error()
                left = threading.TIMEOUT_MAX if deadline is None else deadline - _now()
                if left <= 0:
                    return False
                wakeup.sleep(min(left, 3600))
            return True
        finally:
            self._sleeping_waiters.discard(wakeup)
            with self._lock:
                latch.sleepers = tuple(other for other in latch.sleepers if other is not wakeup)

    def poll(self, looks: int = _LOOKS) -> bool:
        if not self._poll_lock.acquire(False):
            return False
        try:
            return not self._lifetime.is_over and self._work.poll(looks)
        except BaseException as error:
            self.on_broken(error)  # before another thread can poll
            raise
        finally:
            self._poll_lock.release()

    def drain(self) -> None:
        for _ in range(_DRAINED):
            if not self.poll():
                return

    def _wake_thread(self) -> Wakeup | None:
        if self._lifetime.is_over:
            return None
        if self._idle:
            me, _ = self._idle.popitem()
            me.ring()
            return me
        me = Wakeup()
        thread = threading.Thread(target=self._run, args=(me,), name="mpirpc-rpc", daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            library.abort(
                1,
                f"cannot start a thread beside {len(self._threads)} others ({error}); each waiting "
                "handler keeps one, so lower max_waiting_handlers in Options or raise `ulimit -u`",
            )
        self._threads[me] = thread
        return me

    def _replace_poller(self) -> None:
        self._poller_task = None
        self._is_slow = True
        self._poller = self._wake_thread()

    def _run(self, me: Wakeup) -> None:
        try:
            with self._lock:  # until whoever started this thread has said what it is for
                pass
            while not self._lifetime.is_over:
                if self._poller is me:
                    self._be_poller(me)
                    continue
                # Quick tasks are best left to one thread.
                is_needed = self._is_slow or self._poller_task is None
                if not (is_needed and self._run_task(me)) and not self._idle_until_needed(me):
                    return
        except SystemExit:  # from `stragglers`
            pass
        except BaseException:
            traceback.print_exc()
            library.abort(1, "the thread that serves RPC failed")

    def _idle_until_needed(self, me: Wakeup) -> bool:
        with self._lock:
            if self._poller is me or self._lifetime.is_over:
                return True
            if len(self._idle) > self.admission.slots:
                del self._threads[me]
                return False
            self._idle[me] = None
        while me in self._idle and not self._lifetime.is_over:
            me.sleep(None)
        return True

    def _be_poller(self, me: Wakeup) -> None:
        work, lifetime, tick_at = self._work, self._lifetime, 0.0
        free_at = busy_since = _now()
        while self._poller is me and not lifetime.is_over:
            now = _now()
            if now > tick_at:
                tick_at = now + TICK
                self._tick(now)
            if (self.urgent or self.nested or self.fresh) and self._run_task(me):
                continue
            if self._spinner is not None or now < self._caller_polls_until:
                self._active_at = now
                if now - free_at > pacing.LONGEST_DEFERRAL and self._complete_next(me):
                    continue
                if not self.settled:
                    free_at = now
                _restore_switch_interval()
                me.sleep(pacing.stand_back(now - busy_since))
                continue
            free_at = now
            if now > self._caller_polls_until + TICK:  # a short gap does not end a run of calls
                busy_since = now
            if self.settled and self._complete_next(me):
                continue
            if self.poll(_EAGER_LOOKS if self._shared_until < now < self._spin_until else _LOOKS):
                # Spinning takes the GIL from the rank's own work, so it must be paying its way.
                self._spin_until = now + SPIN if now < self._next_is_soon_until else 0.0
                self._active_at, self._next_is_soon_until = now, now + SPIN
                if self._is_slow:
                    self.drain()
                self._run_task(me)
            elif work.wants_polling(now):
                _yield_core()
            elif now < self._spin_until:
                self._pause(now, self._active_at)
            else:
                self._nap(me, pacing.nap(now - self._active_at))

    def _tick(self, now: float) -> None:
        if self.nested or self.fresh:
            self.drain()  # answers must leave, and releases arrive, while a long queue is run
            if self.admission.is_holding_back:
                self._on_holding_back(now)
        if self._work.needs_housekeeping(now):
            self.urgent.append((self._work.keep_house, None))

    def _on_holding_back(self, now: float) -> None:
        with self._lock:
            self.admission.raise_limit_if_stuck(now)
            is_news, self._has_held_back = not self._has_held_back, True
        if is_news:
            log.warning(
                "%s: %d handlers are waiting, and max_waiting_handlers in Options is %d. Further "
                "calls start as those end, or slowly if none does.",
                *(self._label, self.admission.waiting, self.admission.max_waiting),
            )

    def _complete_next(self, me: Wakeup) -> bool:
        with self._lock:
            while self.settled and self.settled[0].future is None:
                self.settled.popleft()
            if not self.settled:
                return False
            self.urgent.append((self._work.complete, self.settled[0]))
            self.settled.popleft()
        return self._run_task(me)

    def _nap(self, me: Wakeup, seconds: float) -> None:
        _restore_switch_interval()
        self._is_napping, due = seconds > NEXT_CALL, _now() + seconds
        me.sleep(seconds)
        self._is_napping = False
        if _now() - due > TICK:  # another thread kept the GIL
            _shorten_switch_interval()

    def _run_task(self, me: Wakeup) -> bool:
        handler, handle, began = None, self._work.handle, _now()
        with self._lock:
            if self.urgent:
                task = self.urgent.popleft()
            elif (handler := self.admission.start_next()) is not None:
                self.handlers[handler] = began
                task = (handle, handler)
            else:
                return False
            self._active += 1
            if self._poller is me:
                self._poller_task, self._poller_began = task, began
                if self._supervisor_sleeps:
                    self._supervisor_sleeps = False
                    self._lifetime.supervisor.ring()
            is_request = task[0] is handle  # with or without a slot
            if self._is_slow and is_request and (self.urgent or self.admission.can_start()):
                self._wake_thread()
        try:
            task[0](task[1])
            if uses_gpu():
                reset_thread()
        except Exception:
            log.exception("an RPC task failed")
        ended = _now()
        # Not a request's whole time: threads that queue for the GIL would keep each other busy.
        seconds = task[1].seconds if is_request else ended - began
        del task
        with self._lock:
            self._active -= 1
            if handler is not None:
                del self.handlers[handler]
                self.admission.finish(handler)
            self._is_slow = seconds > pacing.SLOW_TASK
            if self._poller is me:
                self._poller_task = None
            elif self._poller_task is None:
                self._poller = me  # awake, unlike the thread that took over
            if is_request:
                self._active_at = ended
                self._next_is_soon_until = ended + pacing.spin(ended - began - seconds)
                if self._spin_until:
                    self._spin_until = self._next_is_soon_until
        return True

    def _supervise(self) -> None:
        lifetime, quick_since = self._lifetime, _now()
        while not lifetime.is_over:
            with self._lock:
                now, is_in_task = _now(), self._poller_task is not None
                if is_in_task and now - self._poller_began > TICK:
                    self._replace_poller()
                self._supervisor_sleeps = sleeps = not is_in_task and now > self._spin_until
            if sleeps:
                lifetime.supervisor.sleep(_LONGEST_SLEEP)
            if sleeps or self._is_slow:
                quick_since = _now()
            time.sleep(pacing.tick(_now() - quick_since))
        if lifetime.failure is not None:
            self._work.on_failure()


def _shorten_switch_interval() -> None:
    interval = sys.getswitchinterval()
    if interval > 2 * _SHORT_INTERVAL:
        _usual_interval[:] = [interval]
        sys.setswitchinterval(_SHORT_INTERVAL)


def _restore_switch_interval() -> None:
    usual, _usual_interval[:] = _usual_interval[:], []
    if usual and sys.getswitchinterval() <= _SHORT_INTERVAL:  # unless the user has set another
        sys.setswitchinterval(usual[0] + 1e-9)  # it is rounded down to microseconds
