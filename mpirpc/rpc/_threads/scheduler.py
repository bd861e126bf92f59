"""Decides which thread polls MPI, and which thread runs each handler.

The obvious design has one thread that polls, and that hands each message to a worker thread or to
the caller that waits for it. But such hand-offs between threads, and not MPI, would be most of the
cost of a small call. So here the thread that receives a message also acts on it, if that is safe.

    who polls?                  what arrives goes to        who takes it from there?

    the poller -----+      +--> urgent  (needs no slot) --+--> the poller, on its own stack,
                    |      +--> nested  (needs a slot) ---+    or other threads of the pool
                    +-poll-+--> fresh   (needs a slot) ---+    while tasks are slow
                    |      |
    a caller that --+      +--> settled (answered calls) ----> the caller that waits for one,
    waits                                                      or else the poller

    the supervisor ---> appoints a new poller, when a task has held the old one for a tick

A *task* is anything that the pool runs. A user's call also needs a *slot*, of which there are
`num_worker_threads`. Calls that a handler has made are *nested*, and start before all others, which
are *fresh*. `_protocol/admission.py` has those rules.

One thread of the pool at a time is the *poller*. It polls, and runs each task that arrives on its
own stack. If the task takes long, another thread must take over the polling. That happens at once
if the task waits in one of our calls. If it computes, or blocks elsewhere, the *supervisor* thread
notices after a millisecond, or after up to four during a run of quick calls.

With nothing to do, the poller *naps* on this rank's bell, which a sender on the same host rings
(`_mpi/transfer/doorbell.py`). A sender on another host cannot, so in a job on several hosts the
naps are short, and grow longer only while no message comes.

A thread that waits for an answer polls for it for a short while, and so does a thread that is
making call after call. Meanwhile the poller sleeps, because two threads that both use MPI fight for
the GIL. A caller never runs a task, since it may hold locks of the user's that the task needs. It
leaves the task in its queue, and wakes the poller.

`_lock` guards admission, the pool's threads, and which of them is the poller. `_poll_lock` is held
while a thread polls, and never while users' code runs. The queues are deques, to which any thread
may append without a lock. The times that steer spinning and napping are only hints, and are not
guarded either; `_protocol/pacing.py` has their figures. The program's own threads enter this file
only inside a critical section, which holds signals back. `Scheduler.wait` opens one by itself.
"""

from __future__ import annotations

import ctypes
import functools
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from contextvars import Context as _Variables
from typing import Any, Protocol, TypeVar

from mpirpc._memory.gpu.streams import begin_thread, reset_thread
from mpirpc._memory.gpu.streams import is_started as uses_gpu
from mpirpc._mpi import library
from mpirpc._mpi.transfer.doorbell import ARMED, RINGS, Bells
from mpirpc._process import gil
from mpirpc._process.interrupts import atomic_or_fatal, held, is_due
from mpirpc._protocol import pacing
from mpirpc._protocol.admission import Admission, Handler
from mpirpc._protocol.pacing import LONG_TICK, NEXT_CALL, SPIN, TICK
from mpirpc._text import log
from mpirpc.rpc._threads.events import Latch, Wakeup
from mpirpc.rpc._threads.lifetime import Lifetime
from mpirpc.rpc._threads.thread_state import local, run_as_callback

_T = TypeVar("_T")

_DRAINED = 256  # the most polls in one `drain`
# How often one poll probes for a message. The larger number is for spinning on a core that no other
# thread wants.
_LOOKS, _EAGER_LOOKS = 2, 128
_LAST_LOOKS = 4  # before a nap, when other traffic must not hide a message
# The supervisor also wakes by itself, since a RecursionError can keep another thread from waking
# it.
_LONGEST_SLEEP = 1.0

_now = time.monotonic
_yield_core = ctypes.CDLL(None).sched_yield  # unlike os.sched_yield, always gives up the GIL too


class Settled(Protocol):
    """An entry of `Scheduler.settled`: a call whose future has yet to be completed."""

    @property
    def future(self) -> object:
        """None once a thread has begun to complete it, so that the entry can be skipped."""


class Pollable(Protocol):
    """What the scheduler drives. The `Agent` is the implementation."""

    handle: Callable[..., None]  # runs a request
    complete: Callable[..., None]  # completes a settled call's future
    wants_polling: Callable[[float], bool]  # given the time: is a large transfer moving?
    # Moves bytes, and passes one peer's complete messages to their receive callbacks. It returns
    # True if there were any.
    poll: Callable[[int], bool]

    def quiet_until(self) -> float:
        """Return when there is next something to do for which no bell will ring, or 0 for now."""

    def needs_housekeeping(self, now: float) -> bool:
        """Return whether `keep_house` should be queued as a task now."""

    def keep_house(self, _: None) -> None:
        """Act on deadlines that have passed, on lost workers, and on dropped RRefs."""

    def on_failure(self) -> None:
        """Close RPC, because an exception has broken a critical section."""


class Scheduler:
    _work: Pollable

    def __init__(
        self, lifetime: Lifetime, bells: Bells, slots: int, max_waiting: int, label: str
    ) -> None:
        self.on_broken = lifetime.on_broken
        self._lifetime, self._label = lifetime, label
        self._bells, self._bell, self._words = bells, bells.own, bells.own.words
        self._lock = threading.RLock()
        self._poll_lock = threading.Lock()
        self.admission = Admission(slots, max_waiting)
        self.nested, self.fresh = self.admission.nested, self.admission.fresh
        # Tasks that need no slot, each as a function and its argument. They run first.
        self.urgent: deque[tuple[Callable[[Any], object], Any]] = deque()
        # Calls whose futures are yet to be completed. A polling caller will likely do that itself,
        # so the pool takes them only when no caller is polling, or when they have waited long.
        self.settled: deque[Settled] = deque()
        self.handlers: dict[Handler, float] = {}  # the admitted handlers, and when each began
        self._active = 0  # tasks of any kind that have started and not ended
        self._is_slow = False  # the last task was slow, so queued tasks get threads of their own
        self._has_held_back = False  # the warning about max_waiting_handlers has been given

        # A thread of the pool is known by the Wakeup on which it sleeps.
        self._threads: dict[Wakeup, threading.Thread] = {}
        self._idle: dict[Wakeup, None] = {}  # an ordered set; the last to arrive is woken first
        self._poller: Wakeup | None = None
        self._poller_task: object = None  # the task that the poller is running, if any
        self._poller_began = 0.0  # when that task began
        self._is_napping = False  # the poller is in a nap, or about to be
        self._supervisor_sleeps = False  # it must be woken when the poller begins a task
        self._spinner: Latch | None = None  # what the one waiter that is polling waits for
        self._sleeping_waiters: set[Wakeup] = set()  # the waiters that have stopped polling

        self._active_at = _now()  # the latest traffic, from which the length of a nap follows
        self._next_is_soon_until = 0.0  # a message that comes by then starts the poller spinning
        self._spin_until = 0.0  # the poller polls without naps until then
        self._caller_polls_until = 0.0  # the poller leaves the polling to a caller until then
        self._drain_at = 0.0  # when that caller next polls
        self._shared_until = 0.0  # another thread wants this core, so yield after each poll
        self._crowded_until = 0.0  # yielding has lost a time slice, so sleep instead
        self._supervisor = threading.Thread(
            target=self._supervise, name="mpirpc-supervisor", daemon=True
        )

    def start(self, work: Pollable) -> None:
        self._work = work
        self._supervisor.start()
        with self._lock:
            self._poller = self._wake_thread()

    def stop(self, wait: float) -> None:
        """End the threads, once the lifetime is over.

        A thread that is still in a task after `wait` seconds is left behind.
        """
        with self._lock:
            threads = {self._lifetime.supervisor: self._supervisor, **self._threads}
            self.nested.clear()
            self.fresh.clear()
        # Let a poll that is under way finish. After a failure, do not wait long, since the broken
        # critical section may have left the lock held.
        if self._poll_lock.acquire(True, -1 if self._lifetime.failure is None else 0.2):
            self._poll_lock.release()
        for wakeup in [*threads, *self._sleeping_waiters.copy()]:
            wakeup.ring()
        self._bell.ring()
        end = _now() + wait
        for thread in threads.values():
            if thread is not threading.current_thread() and thread.is_alive():
                thread.join(max(end - _now(), 0.01 if len(threads) < 100 else 0))
        gil.hurry(False)

    @property
    def is_idle(self) -> bool:
        with self._lock:
            return not (self._active or self.urgent or self.settled or self.nested or self.fresh)

    @property
    def has_task_without_slot(self) -> bool:
        """Whether such a task, for example a future's callback, is queued or running."""
        with self._lock:
            return bool(self.urgent or self.settled) or self._active > len(self.handlers)

    def submit(self, function: Callable[[_T], object], argument: _T) -> None:
        """Queue a task that needs no slot, and see that a thread runs it. Any thread may call
        this."""
        self.urgent.append((function, argument))
        self.wake_poller()

    def defer(self, function: Callable[[Any], object], argument: object) -> None:
        """Queue a task that the pool runs as it runs a future's callback. This wakes no thread."""
        self.urgent.append((functools.partial(run_as_callback, function), argument))

    def end_nap(self) -> None:
        """Have the poller poll now, since a message is waiting to leave or an answer is due."""
        self._active_at = _now()
        if self._is_napping and (poller := self._poller) is not None:
            self._is_napping = False
            poller.ring()
            self._bell.ring()

    def caller_polls(self) -> None:
        """Let this thread poll in place of the poller, since it is starting or reading many calls.

        Each use keeps the poller asleep a little longer, so that it does not take the GIL from this
        thread. In return, this thread now and then takes in all that has arrived.
        """
        now = _now()
        self._caller_polls_until = now + NEXT_CALL
        if self._is_napping:
            self.end_nap()
        if now > self._drain_at:  # polling at every call would make calls a quarter slower
            self._caller_polls_until = now + LONG_TICK  # until the drain has ended
            self.drain()
            now = _now()
            self._drain_at = now + pacing.BETWEEN_DRAINS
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
                if self._is_napping:
                    self._is_napping = False
                    self._bell.ring()

    def lend_slot(self, handler: Handler) -> None:
        """Free a handler's slot while it waits for something, until `reclaim_slot`."""
        with self._lock:
            if self.admission.lend(handler) and (self.nested or self.fresh):
                self.wake_poller()

    def reclaim_slot(self, handler: Handler) -> None:
        with self._lock:
            self.admission.reclaim(handler)

    def wait_in_critical_section(self, latch: Latch, deadline: float | None) -> bool:
        """Wait until the latch is set. Return False if the deadline comes first.

        Any thread may call this from inside a critical section; elsewhere, call `wait`. A handler
        holds no slot meanwhile. One waiter at a time polls before it sleeps, and the others sleep
        at once.
        """
        handler = local.handler
        if handler is not None:
            self.lend_slot(handler)
        try:
            if self._spinner is None:
                self._spinner = latch
                self._words[ARMED] = 0  # this thread polls, so the answer need not wake the poller
                self._spin(latch, deadline)
            return latch.done or self._sleep_on(latch, deadline)
        finally:
            if self._spinner is latch:
                self._spinner = None
                if self._is_napping:
                    self._let_poller_nap_on()
            if handler is not None:
                self.reclaim_slot(handler)
            elif not local.depth:
                self._caller_polls_until = _now() + NEXT_CALL
            if self.urgent or self.nested or self.fresh:
                self.wake_poller()

    wait = atomic_or_fatal(wait_in_critical_section)

    def _let_poller_nap_on(self) -> None:
        """A waiter has polled during a nap. Arm the bell again, or wake the poller if it has work.

        A message that came after the waiter's last poll has not rung the bell, so look once more.
        """
        self._words[ARMED] = 1
        if self.poll(_LAST_LOOKS) or self.settled or not self._work.quiet_until():
            self.end_nap()

    def _spin(self, latch: Latch, deadline: float | None) -> None:
        """Poll until the latch is set, or until the waiter had better sleep.

        That is when the spin has lasted long enough, when a task has arrived that the pool must
        run, or when a signal's handler is due, which can run only in the sleep.
        """
        began = _now()
        while not (latch.done or (held and is_due())):
            if self.poll(_EAGER_LOOKS if began > self._shared_until else _LOOKS):
                if not latch.done and (self.urgent or self.nested or self.fresh):
                    return
                continue
            now = _now()
            if self._work.wants_polling(now) and (deadline is None or now < deadline):
                _yield_core()
            elif now - began < pacing.WAITERS_SPIN:
                self._pause(now, began)
            else:
                return

    def _pause(self, now: float, since: float) -> None:
        """Let other threads run between two polls of a spin that began at `since`.

        Early in a spin this does nothing, unless another thread has lately wanted the core. Later
        it yields the core. But yielding to a process that computes loses a whole time slice,
        whereas a thread that wakes from a sleep gets its core back at once. So after such a loss,
        this sleeps in place of yielding for a while.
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
        """Leave the polling to the poller, and sleep. Return False if the deadline comes first."""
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
        """Poll once. Return False if nothing arrived, or if another thread is polling."""
        if not self._poll_lock.acquire(False):
            return False
        try:
            return not self._lifetime.is_over and self._work.poll(looks)
        except BaseException as error:
            # Do this while the lock is held, so that no other thread polls the broken channel.
            self.on_broken(error)
            raise
        finally:
            self._poll_lock.release()

    def drain(self) -> None:
        """Take in the messages that have arrived, without running any task."""
        for _ in range(_DRAINED):
            if not self.poll():
                return

    def _wake_thread(self) -> Wakeup | None:
        """Wake an idle thread or start a new one, and return its Wakeup. `_lock` must be held.

        Return None if RPC is over.
        """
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
        """The main loop of a thread of the pool."""
        try:
            begin_thread()
            # The thread that started this one holds the lock until it has set `_poller`.
            with self._lock:
                pass
            while not self._lifetime.is_over:
                if self._poller is me:
                    self._be_poller(me)
                    continue
                # While the poller is in a quick task, it is faster to leave the next one to it too.
                is_needed = self._is_slow or self._poller_task is None
                if not (is_needed and self._run_task(me)) and not self._idle_until_needed(me):
                    return
        except SystemExit:  # `shutdown.py` raises this in abandoned handlers as the process exits
            pass
        except BaseException:
            traceback.print_exc()
            library.abort(1, "the thread that serves RPC failed")

    def _idle_until_needed(self, me: Wakeup) -> bool:
        """Sleep until another thread wakes this one.

        Return False if enough threads are idle already, so that this one should end.
        """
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
        """Poll and run tasks, until another thread is made the poller."""
        work, lifetime, tick_at = self._work, self._lifetime, 0.0
        free_at = _now()  # when `settled` was last empty, or no caller was polling
        busy_since = free_at  # when the callers' current run of polling began
        while self._poller is me and not lifetime.is_over:
            now = _now()
            if now > tick_at:
                tick_at = now + TICK
                self._tick(now)
            if (self.urgent or self.nested or self.fresh) and self._run_task(me):
                continue
            # While a caller polls, sleep. Only complete the futures that it has left for too long.
            if self._spinner is not None or now < self._caller_polls_until:
                self._active_at = now
                if now - free_at > pacing.LONGEST_DEFERRAL and self._complete_next(me):
                    continue
                if not self.settled:
                    free_at = now
                gil.hurry(False)
                me.sleep(pacing.stand_back(now - busy_since))
                continue
            free_at = now
            if now > self._caller_polls_until + TICK:  # a short gap does not end a run of calls
                busy_since = now
            if self.settled and self._complete_next(me):
                continue
            if self.poll(_EAGER_LOOKS if self._shared_until < now < self._spin_until else _LOOKS):
                self._on_arrival(now)
                self._run_task(me)
            elif work.wants_polling(now):
                _yield_core()
            elif now < self._spin_until:
                self._pause(now, self._active_at)
            else:
                self._nap(me)

    def _tick(self, now: float) -> None:
        """Do the poller's periodic work, even when it never runs out of tasks."""
        if self.nested or self.fresh:
            self.drain()  # sends must advance, and releases arrive, while a long queue is run
            if self.admission.is_holding_back:
                self._on_holding_back(now)
        if self._work.needs_housekeeping(now):
            self.urgent.append((self._work.keep_house, None))

    def _on_holding_back(self, now: float) -> None:
        with self._lock:
            self.admission.raise_limit_if_stuck(now)
            is_first_time, self._has_held_back = not self._has_held_back, True
        if is_first_time:
            log.warning(
                "%s: %d handlers are waiting, and max_waiting_handlers in Options is %d. Further "
                "calls start as those end, or slowly if none does.",
                self._label,
                self.admission.waiting,
                self.admission.max_waiting,
            )

    def _complete_next(self, me: Wakeup) -> bool:
        """Complete the future of the oldest settled call. Return False if there was none."""
        with self._lock:
            while self.settled and self.settled[0].future is None:
                self.settled.popleft()
            if not self.settled:
                return False
            # Append first, so that `Pending.close` always finds the call in one of the two queues.
            self.urgent.append((self._work.complete, self.settled[0]))
            self.settled.popleft()
        return self._run_task(me)

    def _nap(self, me: Wakeup) -> None:
        """Sleep until a message may have come, or a thread of this rank wakes the poller."""
        words = self._words
        rings, words[ARMED], self._is_napping = words[RINGS], 1, True
        if self.poll(_LAST_LOOKS):
            self._on_arrival(_now())
        elif not me.take_ring():
            gil.hurry(False)
            due = _now() + (seconds := self._nap_seconds())
            if self._bell.can_wake:
                self._bell.sleep(rings, seconds)
            else:
                me.sleep(seconds)
            now = _now()
            if words[RINGS] != rings:
                due = self._bell.rung_at[0]
                if self._is_napping:  # so it was another rank that rang
                    self._spin_until = now + pacing.AFTER_RING
            if now - due > TICK and len(self.handlers) < 2:  # another thread is keeping the GIL
                gil.hurry(True)
        if self._poller is me:
            words[ARMED], self._is_napping = 0, False

    def _nap_seconds(self) -> float:
        now, due = _now(), self._work.quiet_until()
        if self._bells.reach_all and due:
            return min(max(due - now, TICK), pacing.UNTIL_RUNG)
        return pacing.nap(now - self._active_at, bool(self._sleeping_waiters))

    def _on_arrival(self, now: float) -> None:
        # Spinning takes the GIL from the rank's own work, so spin only if this message has come
        # soon after the previous one.
        self._spin_until = now + SPIN if now < self._next_is_soon_until else 0.0
        self._active_at, self._next_is_soon_until = now, now + SPIN
        if self._is_slow:
            self.drain()

    def _run_task(self, me: Wakeup) -> bool:
        """Run the next task on this thread. Return False if none may start."""
        handler, handle, began = None, self._work.handle, _now()
        with self._lock:
            if self.urgent:
                task = self.urgent.popleft()
            elif (handler := self.admission.start_next()) is not None:
                self.handlers[handler] = began
                task = (handle, handler)
                if len(self.handlers) > 1:
                    gil.hurry(False)  # or one could take the GIL while another's result is copied
            else:
                return False
            self._active += 1
            if self._poller is me:
                self._poller_task, self._poller_began = task, began
                if self._supervisor_sleeps:
                    self._supervisor_sleeps = False
                    self._lifetime.supervisor.ring()
            is_request = task[0] is handle  # whether or not it needs a slot
            if self._is_slow and is_request and (self.urgent or self.admission.can_start()):
                self._wake_thread()
        try:
            _Variables().run(task[0], task[1])  # so that no task sees another's context variables
            if uses_gpu():
                reset_thread()
        except Exception:
            log.exception("an RPC task failed")
        ended = _now()
        # Count only a request's time in the user's function. Its whole time includes waiting for
        # the GIL, so several threads would make each other look slow, and all stay in use.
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
                # Take the role back, since this thread is awake and the other may nap.
                self._poller = me
            if is_request:
                self._active_at = ended
                self._next_is_soon_until = ended + SPIN
                if self._spin_until:
                    self._spin_until = self._next_is_soon_until
        return True

    def _supervise(self) -> None:
        """The supervisor's loop: replace a poller that a task holds up, and close a failed RPC.

        While the poller is idle the supervisor sleeps, and `_run_task` wakes it.
        """
        lifetime = self._lifetime
        while not lifetime.is_over:
            with self._lock:
                now, is_in_task = _now(), self._poller_task is not None
                if is_in_task and now - self._poller_began > TICK:
                    self._replace_poller()
                self._supervisor_sleeps = sleeps = not is_in_task and now > self._spin_until
            if sleeps:
                lifetime.supervisor.sleep(_LONGEST_SLEEP)
            time.sleep(TICK if sleeps or self._is_slow else LONG_TICK)
        if lifetime.failure is not None:
            self._work.on_failure()
