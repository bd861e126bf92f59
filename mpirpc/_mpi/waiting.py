"""How to wait for MPI. Its blocking calls spin without yielding, and have no deadline."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Callable

from mpirpc._process import interrupts
from mpirpc._protocol import pacing

SPIN_SECONDS = 0.002
LONGEST_NAP = 0.002

_BYTES_PER_POLL = 16 << 10  # all that MPICH 4.3 on UCX sends in one
_POLLS_PER_BURST = 256
_BURST_SECONDS = 0.001
_POLLS_PER_WAKING = 4  # a library's collective may take only one of its steps at each

# All threads share these. A race costs a poll or a nap, no more.
_last_burst = 0.0, 0  # its end and its polls
_crowded_until = 0.0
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


def in_bursts(test: Callable[[], bool], length: int) -> Callable[[], bool]:
    """The test of requests that move `length` bytes, for a wait that starts now.

    Some libraries move a little data at each poll and show no progress, so one poll between naps
    would starve a transfer. Once naps begin, this polls many times in a row, and then rests. Any
    poll moves all requests, so a burst also stands for the smaller ones that fall in its rest.
    """
    polls = min(length // _BYTES_PER_POLL, _POLLS_PER_BURST)
    if polls < 2:
        return test
    naps_begin = time.monotonic() + SPIN_SECONDS

    def burst() -> bool:
        global _last_burst
        began, (ended, its_polls) = time.monotonic(), _last_burst
        if began < naps_begin or (began < ended + LONGEST_NAP and polls <= its_polls):
            return test()
        for _ in range(polls):
            if test():
                return True
            if (now := time.monotonic()) > began + _BURST_SECONDS:
                break
        _last_burst = now, polls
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
    awaited rank then runs only when this one's time slice ends. So after a long loss of the core,
    waits sleep from their start for a while.
    """
    global _crowded_until
    began, seconds = time.monotonic(), 0.0
    if began < _crowded_until:
        if next(_pauses) % _POLLS_PER_WAKING:
            return
        time.sleep(seconds := min(max(waited / 12, pacing.SHORTEST_SLEEP), LONGEST_NAP))
    elif waited < SPIN_SECONDS:
        os.sched_yield()
    else:
        time.sleep(seconds := min(waited / 50, LONGEST_NAP))
    if (now := time.monotonic()) > began + seconds + pacing.TICK:
        _crowded_until = now + pacing.CROWDED
