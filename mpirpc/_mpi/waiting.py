"""How to wait for MPI: by testing a request again and again, with pauses in between.

MPI's blocking calls will not do. They have no deadline, cannot be interrupted, and spin without
yielding, which starves other ranks when there are more ranks than cores. So a wait here polls. For
its first `SPIN_SECONDS` it only yields the core between polls, which keeps short waits fast. After
that it sleeps ("naps"), for longer the longer it has waited.

There is no lock. All threads share a few timestamps, on which a race costs a poll or a nap.
"""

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

POLLS_PER_CHECK = 16  # how seldom a wait makes its check, so as not to slow a short wait

Check = Callable[[], None]  # raises an exception to end a wait

_BYTES_PER_POLL = 16 << 10  # all that MPICH sends in one poll, on UCX
_IDLE_POLLS = 4  # so many idle polls in a row end a burst
# In seconds: how long a burst lasts that ignores idle polls, and how long any burst may last.
_FULL_BURST, _LONGEST_BURST = 0.0001, 0.005
_POLLS_PER_WAKING = 4  # a library's collective may advance by only one round in each poll
_SHORTEST_NAP = 0.0001  # with shorter ones, waking ranks crowd out those with work to do
_LONGEST_CROWDED = 0.8  # seconds for which the cores are taken to be crowded, at most

_next_full_burst = _crowded_until = 0.0
_crowded_for = pacing.CROWDED
_pauses = itertools.count()


def wait_until(done: Callable[[], object], timeout: float | None) -> bool:
    """Poll `done` until it returns a true value. Return False if `timeout` runs out first."""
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
    """Wrap the test of requests that move `length` bytes, for a wait that starts now.

    Some libraries move only a little data in each poll, and report no progress. One poll between
    two naps would make a large transfer crawl, and polling without naps would burn a core while the
    peer is late. The way out is that a poll which moves data takes several times as long as an idle
    one. So the wrapped test polls in a burst, until a few polls in a row are about as quick as the
    quickest so far.

    The quickest poll may not have been idle either. So once waits have begun to nap, the process
    also polls for a twentieth of the time regardless of what the polls take.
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

    Inside a critical section, this is where the handlers of held signals run.
    """
    if interrupts.held:
        interrupts.deliver()
    pause(max(waited, SPIN_SECONDS))


def pause(waited: float) -> None:
    """Let others run between two polls: yield the core at first, and sleep later.

    With more processes than cores, a yield may do nothing: Linux does not yield to a process of
    another session. The awaited rank then runs only when this one's time slice ends. So if a pause
    shows that another process has had the core for long, the cores count as crowded for a while,
    and waits sleep from their start. That while doubles if the crowding recurs as soon as it is
    over.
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
    # Time that went to this process's own threads is no crowding. Yielding does reach them, and a
    # sleeper would keep interrupting their work.
    if lost > pacing.TICK and lost - (time.process_time() - used) > pacing.TICK:
        if not is_crowded:
            recurs = began < _crowded_until + pacing.CROWDED
            _crowded_for = min(2 * _crowded_for, _LONGEST_CROWDED) if recurs else pacing.CROWDED
        _crowded_until = now + _crowded_for
