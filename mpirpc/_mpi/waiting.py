"""How to wait for MPI. Its blocking calls spin without yielding, and have no deadline."""

from __future__ import annotations

import itertools
import math
import os
import time
from collections.abc import Callable

from mpirpc._process import interrupts
from mpirpc._protocol import pacing

SPIN_SECONDS = 0.002
LONGEST_NAP = 0.002

POLLS_PER_CHECK = 16

Check = Callable[[], None]  # raises an exception to end a wait

_BYTES_PER_POLL = 16 << 10  # all that MPICH sends in one, on UCX
_IDLE_POLLS = 4  # so many in a row end a burst
_FULL_BURST, _LONGEST_BURST = 0.0001, 0.005
_POLLS_PER_WAKING = 4  # a library's collective may take only one of its steps at each
_SHORTEST_NAP = 0.0001  # with shorter ones, waking ranks crowd out those with work to do
_LONGEST_CROWDED = 0.8

# All threads share these. A race costs a poll or a nap, no more.
_next_full_burst = _crowded_until = 0.0
_crowded_for = pacing.CROWDED
_pauses = itertools.count()


def wait_until(done: Callable[[], object], timeout: float | None) -> bool:
    """Poll `done`, yielding the core at first and napping later. False if time runs out."""
    if done():
        return True
    start = time.monotonic()
    while not done():
        waited = time.monotonic() - start
        if timeout is not None and waited >= timeout:
            return False
        if waited < SPIN_SECONDS:
            pause(waited)
        else:
            nap(waited)
    return True


def checking(done: Callable[[], object], check: Check) -> Callable[[], bool]:
    """Wrap a wait's test so that it also calls `check`, seldom enough not to slow a short wait."""
    polls = itertools.count(1)

    def test() -> bool:
        if done():
            return True
        if not next(polls) % POLLS_PER_CHECK:
            check()
        return False

    return test


def backoff(waited: float, longest: float) -> float:
    """Return the seconds to sleep between two polls, in a wait that need not end promptly.

    The sleep is a twentieth of the time waited so far, so it makes no wait much longer.
    """
    return min(_SHORTEST_NAP + waited / 20, longest)


def in_bursts(test: Callable[[], bool], length: int) -> Callable[[], bool]:
    """The test of requests that move `length` bytes, for a wait that starts now.

    Some libraries move a little data at each poll and show no progress, so one poll between naps
    would starve a transfer. But such a poll takes several times as long as an idle one, and this
    polls on until they are as quick as the quickest so far. In case that one was not idle either,
    the process also polls regardless for a twentieth of the time that its waits nap.
    """
    if length <= _BYTES_PER_POLL:
        return test
    naps_begin, quickest = time.monotonic() + SPIN_SECONDS, math.inf

    def burst() -> bool:
        global _next_full_burst
        nonlocal quickest
        began = now = not_before = time.monotonic()
        if began > naps_begin and began > _next_full_burst:
            not_before, _next_full_burst = began + _FULL_BURST, began + LONGEST_NAP
        idle = 0
        while (idle < _IDLE_POLLS or now < not_before) and now < began + _LONGEST_BURST:
            if test():
                return True
            before, now = now, time.monotonic()
            quickest = min(quickest, now - before)
            idle = idle + 1 if now - before <= 2 * quickest else 0
        return False

    return burst


@interrupts.interruptible
def nap(waited: float) -> None:
    """Sleep between two polls, for a small part of the time waited so far.

    In a step that holds signals back, this is where their handlers run.
    """
    if interrupts.held:
        interrupts.deliver()
    pause(max(waited, SPIN_SECONDS))


def pause(waited: float) -> None:
    """Let others run between two polls: yield the core at first, and sleep later.

    With more processes than cores a yield may do nothing, as between sessions under Linux, and the
    awaited rank then runs only when this one's time slice ends. So after another process has long
    had the core, waits sleep from their start for a while: twice as long if that recurs at once.
    """
    global _crowded_until, _crowded_for
    began, seconds = time.monotonic(), 0.0
    is_crowded = began < _crowded_until
    if is_crowded and next(_pauses) % _POLLS_PER_WAKING:
        return
    used = time.process_time()
    if is_crowded:
        time.sleep(seconds := min(max(waited / 12, _SHORTEST_NAP), LONGEST_NAP))
    elif waited < SPIN_SECONDS:
        os.sched_yield()
    else:
        time.sleep(seconds := min(waited / 50, LONGEST_NAP))
    lost = (now := time.monotonic()) - began - seconds
    # Yielding does work towards the rank's own compute, which a sleeper would keep interrupting.
    if lost > pacing.TICK and lost - (time.process_time() - used) > pacing.TICK:
        if not is_crowded:
            recurs = began < _crowded_until + pacing.CROWDED
            _crowded_for = min(2 * _crowded_for, _LONGEST_CROWDED) if recurs else pacing.CROWDED
        _crowded_until = now + _crowded_for
