"""How to wait for MPI. Its blocking calls spin without yielding, and have no deadline."""

from __future__ import annotations

import os
import time
from collections.abc import Callable

from mpirpc._process import interrupts

SPIN_SECONDS = 0.002
LONGEST_NAP = 0.002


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


@interrupts.interruptible
def nap(waited: float) -> None:
    """Sleep between two polls, for a small part of the time waited so far.

    In a step that holds signals back, this is where their handlers run.
    """
    if interrupts.held:
        interrupts.deliver()
    time.sleep(min(waited / 50, LONGEST_NAP))
