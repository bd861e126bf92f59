"""How long RPC's threads spin, stand back and nap. All figures are seconds."""

from __future__ import annotations

TICK = 0.001  # how long a task may hold up the poller
LONGEST_TICK = 0.003  # in a long run of quick calls, which every other thread's wake-up slows
SPIN = 0.001  # how long polling goes on without a nap, while messages come at least that often
SLOW_TASK = 0.0003  # worth another thread's wake-up
NEXT_CALL = 0.0002  # a caller that comes back within this is making call after call
LONGEST_DEFERRAL = 0.1  # how long the poller leaves settled futures to such a caller

BEFORE_YIELDING = 0.0001  # a small call is answered within this; yielding adds a sixth to it
CONTEXT_SWITCH = 0.00002  # a yield that takes this long has let another thread or process run
SHORTEST_SLEEP = 0.00001
CROWDED = 0.05  # how long to sleep in place of yielding, after a yield has lost a time slice

_SHORTEST_BATCH = 0.0005
_SHORTEST_NAP, _NAP, _LONGEST_NAP = 0.0001, 0.0008, 0.008


def spin(packing: float) -> float:
    """A message that took long to pack takes its receiver as long, to unpack and to answer."""
    return SPIN + min(3 * packing, 2 * SPIN)


def nap(quiet: float) -> float:
    """After a long quiet, a nap adds only a small share to the time between two messages."""
    return min(max(min(quiet / 2, _NAP), quiet / 64, _SHORTEST_NAP), _LONGEST_NAP)


def stand_back(caller_busy: float) -> float:
    """Each wake-up of the poller interrupts a caller, so the longer that goes on, the fewer."""
    return min(max(caller_busy / 4, NEXT_CALL), LONGEST_TICK)


def batch(caller_busy: float) -> float:
    """How often a caller polls while it makes call after call. The less often, the more of their
    answers queue up and come as one message."""
    return min(max(caller_busy / 2, _SHORTEST_BATCH), LONGEST_TICK)


def tick(all_quick: float) -> float:
    """The supervisor looks less often while every task has been quick."""
    return min(TICK + all_quick / 8, LONGEST_TICK)
