"""How to wait for MPI. Its blocking calls spin without yielding, and have no deadline."""

from __future__ import annotations

import os
import time
from collections.abc import Callable

from mpirpc._process import interrupts

SPIN_SECONDS = 0.002
LONGEST_NAP = 0.002

_BYTES_PER_POLL = 16 << 10  # all that MPICH 4.3 on UCX sends in one
_POLLS_PER_BURST = 256
_BURST_SECONDS = 0.001

_last_burst = 0.0, 0  # its end and its polls; a race between threads only costs one more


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
            os.sched_yield()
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
    time.sleep(min(waited / 50, LONGEST_NAP))
