"""Decides which thread polls, and which runs a handler. Hand-offs are most of a small call's cost.

One pool thread at a time is the server: it polls, and runs what arrives on its own stack. When a
task holds it up, another takes over: at once if the task waits in one of our calls, and otherwise
after a tick of the stand-by thread. A thread that waits for an answer polls for it for a short
while, and so does one that is making call after call; the server then stands back, since two
threads that both use MPI fight for the GIL. A caller runs nobody else's task: it may hold the
user's locks.

`_lock` guards the queues of requests, the counts and who is the server. `poll_lock` is held while
bytes move, never while users' code runs. A thread sleeps on a bell, and rechecks when it rings.
"""

from __future__ import annotations

import ctypes
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from mpirpc._mpi import library
from mpirpc.rpc._handles.failure import log
from mpirpc.rpc._threads import gil
from mpirpc.rpc._threads.events import Bell, Latch
from mpirpc.rpc._threads.local import local

_TICK = 0.001
_LONGEST_TICK = 0.003  # in a long run of quick calls, which every other thread's wake-up slows
_SPIN = 0.001  # how long polling goes on without a nap, while messages come at least that often
_SLOW_TASK = 0.0003  # worth another thread's wake-up
_SHORTEST_NAP, _NAP, _LONGEST_NAP = 0.0001, 0.0008, 0.008
_SHORTEST_SLEEP, _CROWDED_SECONDS = 0.00001, 0.05
_BEFORE_YIELDING = 0.0001  # a small call is answered within this; yielding adds a sixth to it
_CONTEXT_SWITCH = 0.00002  # a yield that takes this long has let another thread or process run
_MAX_BLOCKED = 512  # handlers; past this only nested calls start, so that a flood waits
_DRAINED = 256
_ENGAGED = 0.0002  # a caller that comes back within this is making call after call
_BATCH_SECONDS = 0.0005  # how often such a caller polls
_LONGEST_DEFERRAL = 0.1

_now = time.monotonic
_yield_core = ctypes.CDLL(None).sched_yield  # unlike os.sched_yield, always gives up the GIL too


class Work(Protocol):
    handle: Any  # runs a request
    hurried: Any  # given the time, says whether to poll without naps

    def poll(self) -> bool:
        """Move bytes, and queue at most one task. True if a message arrived."""

    def has_chores(self, now: float) -> bool: ...

    def do_chores(self, _: None) -> None: ...

    def complete(self, call: Any) -> None:
        """Complete a settled call's future."""


class Scheduler:
    def __init__(self, work: Work, slots: int) -> None:
        self._work = work
        self._slots = slots
        self._lock = threading.RLock()
        self.poll_lock = threading.Lock()
        self.urgent: deque[tuple[Callable[[Any], object], Any]] = deque()  # these need no slot
        self.settled: deque[Any] = deque()  # calls that an engaged caller will likely complete
        self.nested: deque[Any] = deque()
        self.fresh: deque[Any] = deque()
        self.running = 0  # handlers that hold a slot
        self.blocked = 0  # handlers that have lent theirs
        self.requests: dict[Any, float] = {}  # both kinds, with the time when each began
        self.active = 0  # tasks of any kind that have started
        self._threads: dict[Bell, threading.Thread] = {}
        self._idle: dict[Bell, None] = {}
        self._server: Bell | None = None
        self._server_task: object = None
        self._server_began = 0.0
        self._spinner: Latch | None = None
        self._is_slow = False  # tasks have been taking long, so waiting ones get threads at once
        self._is_dozing = False
        self._active_at = _now()
        self._spin_until = 0.0
        self._engaged_until = 0.0
        self._drain_at = 0.0
        self._shared_until = 0.0
        self._crowded_until = 0.0
        self._stand_by_bell = Bell()
        self._stand_by_sleeps = False
        self._stand_by = threading.Thread(target=self._watch, name="mpirpc-stand-by", daemon=True)
        self._stopped = False

    def start(self) -> None:
        self._stand_by.start()
        with self._lock:
            self._server = self._wake_thread()

    def stop(self, wait: float) -> None:
        """No thread polls after this. Threads are joined, except those in a task after `wait`."""
        with self._lock:
            self._stopped = True
            threads = dict(self._threads)
            self.nested.clear()
            self.fresh.clear()
        with self.poll_lock:
            pass
        end = _now() + wait
        for bell, thread in {self._stand_by_bell: self._stand_by, **threads}.items():
            bell.ring()
            if thread is not threading.current_thread():
                thread.join(max(end - _now(), 0.01))
        gil.relax()

    @property
    def is_idle(self) -> bool:
        with self._lock:
            return not (self.active or self.urgent or self.settled or self.nested or self.fresh)

    def submit(self, function: Callable[[Any], object], argument: Any) -> None:
        """Queue a task that needs no slot, from any thread."""
        self.urgent.append((function, argument))
        self.rouse()

    def expect(self) -> None:
        """A message is on its way out or back, so end a long nap."""
        self._active_at = _now()
        if self._is_dozing and self._server is not None:
            self._is_dozing = False
            self._server.ring()

    def engage(self) -> None:
        """A caller is at work on its futures, so it polls in place of the server."""
        now = _now()
        self._engaged_until = now + _ENGAGED
        if self._is_dozing:
            self.expect()
        if now > self._drain_at:  # a poll at every call would add a quarter to its time
            self._engaged_until = now + _LONGEST_TICK
            self.drain()
            now = _now()
            self._drain_at, self._engaged_until = now + _BATCH_SECONDS, now + _ENGAGED
            if self.urgent or self.nested or self.fresh:
                self.rouse()

    def rouse(self) -> None:
        """See that a thread polls and runs tasks now."""
        with self._lock:
            self._active_at, self._engaged_until = _now(), 0.0
            if self._server_task is not None:
                self._replace_server()
            elif self._server is not None:
                self._server.ring()

    def lend_slot(self, handler: Any) -> None:
        """A handler begins to wait for something, and holds no slot until `reclaim_slot`."""
        with self._lock:
            handler.waits += 1
            if handler.waits == 1 and handler.is_running:
                self.running -= 1
                self.blocked += 1
                if self.nested or self.fresh:
                    self.rouse()

    def reclaim_slot(self, handler: Any) -> None:
        with self._lock:
            handler.waits -= 1
            if not handler.waits and handler.is_running:
                self.running += 1
                self.blocked -= 1

    def wait(self, latch: Latch, deadline: float | None) -> bool:
        """Wait on any thread. False if the deadline came first."""
        handler = local.handler
        if handler is not None:
            self.lend_slot(handler)
        try:
            if self._spinner is None:
                self._spinner = latch
                self._spin(latch, deadline)
            return latch.done or self._rest(latch, deadline)
        finally:
            if self._spinner is latch:
                self._spinner = None
            if handler is not None:
                self.reclaim_slot(handler)
            elif not local.depth:
                self._engaged_until = _now() + _ENGAGED
            if self.urgent or self.nested or self.fresh:
                self.rouse()

    def _spin(self, latch: Latch, deadline: float | None) -> None:
        began = _now()
        while not latch.done:
            if self.poll():
                if not latch.done and (self.urgent or self.nested or self.fresh):
                    return
                continue
            now = _now()
            if self._work.hurried(now) and (deadline is None or now < deadline):
                _yield_core()
            elif now - began < _SPIN:
                self._pause(now, began)
            else:
                return

    def _pause(self, now: float, since: float) -> None:
        """Let others run between two polls, unless the wait is young and nobody wants the core.

        Yielding to a process that computes loses a whole time slice, while a sleeper that wakes
        gets its core back at once. So after such a loss, sleep for a while instead.
        """
        if now < self._crowded_until:
            time.sleep(_SHORTEST_SLEEP)
        elif now - since > _BEFORE_YIELDING or now < self._shared_until:
            _yield_core()
            lost = _now() - now
            if lost > _TICK:
                self._crowded_until = now + _CROWDED_SECONDS
            if lost > _CONTEXT_SWITCH:
                self._shared_until = now + lost + _TICK

    def _rest(self, latch: Latch, deadline: float | None) -> bool:
        if self._spinner is latch:
            self._spinner = None
        bell = Bell()
        with self._lock:
            latch.bells += (bell,)
        self.rouse()
        try:
            while not latch.done:
                left = threading.TIMEOUT_MAX if deadline is None else deadline - _now()
                if left <= 0:
                    return False
                bell.sleep(min(left, 3600))
            return True
        finally:
            with self._lock:
                latch.bells = tuple(other for other in latch.bells if other is not bell)

    def poll(self) -> bool:
        if not self.poll_lock.acquire(False):
            return False
        try:
            return not self._stopped and self._work.poll()
        finally:
            self.poll_lock.release()

    def _wake_thread(self) -> Bell | None:
        if self._stopped:
            return None
        if self._idle:
            bell, _ = self._idle.popitem()
            bell.ring()
            return bell
        bell = Bell()
        thread = threading.Thread(target=self._run, args=(bell,), name="mpirpc-rpc", daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            library.abort(1, f"cannot start a thread beside {len(self._threads)} others: {error}")
        self._threads[bell] = thread
        return bell

    def _replace_server(self) -> None:
        self._server_task = None
        self._is_slow = True
        self._server = self._wake_thread()

    def _run(self, bell: Bell) -> None:
        try:
            with self._lock:  # until whoever started this thread has said what it is for
                pass
            while not self._stopped:
                if self._server is bell:
                    self._serve(bell)
                    continue
                # Quick tasks are best left to one thread.
                is_needed = self._is_slow or self._server_task is None
                if not (is_needed and self._run_task(bell)) and not self._idle_along(bell):
                    return
        except BaseException:
            traceback.print_exc()
            library.abort(1, "the thread that serves RPC failed")

    def _idle_along(self, bell: Bell) -> bool:
        with self._lock:
            if self._server is bell or self._stopped:
                return True
            if len(self._idle) > self._slots:
                del self._threads[bell]
                return False
            self._idle[bell] = None
        while bell in self._idle and not self._stopped:
            bell.sleep(None)
        return True

    def _serve(self, bell: Bell) -> None:
        work, chores_at = self._work, 0.0
        free_at = busy_since = _now()
        while self._server is bell and not self._stopped:
            now = _now()
            if now > chores_at:
                chores_at = now + _TICK
                if work.has_chores(now):
                    self.urgent.append((work.do_chores, None))
            if (self.urgent or self.nested or self.fresh) and self._run_task(bell):
                continue
            if self._spinner is not None or now < self._engaged_until:
                self._active_at = now
                if now - free_at > _LONGEST_DEFERRAL and self._complete_next(bell):
                    continue
                if not self.settled:
                    free_at = now
                gil.relax()
                # Each wake-up interrupts the caller, so the longer it goes on the fewer they are.
                bell.sleep(min(max((now - busy_since) / 4, _ENGAGED), _LONGEST_TICK))
                continue
            free_at = busy_since = now
            if self.settled and self._complete_next(bell):
                continue
            if self.poll():
                # Spinning takes the GIL from the rank's own work, so it must be paying its way.
                is_busy = now - self._active_at < _SPIN
                self._active_at, self._spin_until = now, now + _SPIN if is_busy else 0.0
                if self._is_slow:
                    self.drain()
                self._run_task(bell)
            elif work.hurried(now):
                _yield_core()
            elif now < self._spin_until:
                self._pause(now, self._active_at)
            else:
                self._nap(bell, now - self._active_at)

    def _complete_next(self, bell: Bell) -> bool:
        with self._lock:
            while self.settled and self.settled[0].future is None:
                self.settled.popleft()
            if not self.settled:
                return False
            self.urgent.append((self._work.complete, self.settled[0]))
            self.settled.popleft()
        return self._run_task(bell)

    def _nap(self, bell: Bell, quiet: float) -> None:
        """After a long quiet, a nap adds only a small share to the time between two messages."""
        seconds = min(max(min(quiet / 2, _NAP), quiet / 64, _SHORTEST_NAP), _LONGEST_NAP)
        gil.relax()
        self._is_dozing, due = seconds > _ENGAGED, _now() + seconds
        bell.sleep(seconds)
        self._is_dozing = False
        if _now() - due > _TICK:  # another thread kept the GIL
            gil.hurry()

    def drain(self) -> None:
        for _ in range(_DRAINED):
            if not self.poll():
                return

    def _startable(self) -> deque[Any] | None:
        if self.running < self._slots:
            if self.nested:
                return self.nested
            if self.fresh and self.blocked < _MAX_BLOCKED:
                return self.fresh
        return None

    def _run_task(self, bell: Bell) -> bool:
        request, began = None, _now()
        with self._lock:
            if self.urgent:
                task = self.urgent.popleft()
            elif queue := self._startable():
                request = queue.popleft()
                request.is_running = True
                self.running += 1
                self.requests[request] = began
                task = (self._work.handle, request)
            else:
                return False
            self.active += 1
            if self._server is bell:
                self._server_task, self._server_began = task, began
                if self._stand_by_sleeps:
                    self._stand_by_sleeps = False
                    self._stand_by_bell.ring()
            is_request = task[0] is self._work.handle  # with or without a slot
            if self._is_slow and is_request and (self.urgent or self._startable()):
                self._wake_thread()
        try:
            task[0](task[1])
        except Exception:
            log.exception("an RPC task failed")
        ended = _now()
        # Not a request's whole time: threads that queue for the GIL would keep each other busy.
        seconds = task[1].seconds if is_request else ended - began
        del task
        with self._lock:
            self.active -= 1
            if request is not None:
                request.is_running = False
                del self.requests[request]
                if request.waits:
                    self.blocked -= 1
                else:
                    self.running -= 1
            self._is_slow = seconds > _SLOW_TASK
            if self._server is bell:
                self._server_task = None
            elif self._server_task is None:
                self._server = bell  # awake, unlike the thread that took over
            if is_request:
                self._active_at = ended
                if self._spin_until:
                    self._spin_until = ended + _SPIN
        return True

    def _watch(self) -> None:
        quick_since = _now()
        while not self._stopped:
            with self._lock:
                now, is_serving = _now(), self._server_task is not None
                if is_serving and now - self._server_began > _TICK:
                    self._replace_server()
                self._stand_by_sleeps = sleeps = not is_serving and now > self._spin_until
            if sleeps:
                self._stand_by_bell.sleep(None)
            if sleeps or self._is_slow:
                quick_since = _now()
            time.sleep(min(_TICK + (_now() - quick_since) / 8, _LONGEST_TICK))
