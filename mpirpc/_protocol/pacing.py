"""How long RPC's threads spin, nap and leave the polling to others. All figures are seconds.

MPI cannot wake a thread when a message arrives, and a doorbell works only within a host, so some
thread has to poll. Polling without a pause gives the lowest latency, but takes a core and the GIL
from the program. These figures strike that balance for `rpc/_threads/scheduler.py`, which describes
the poller and the supervisor.
"""

from __future__ import annotations

TICK = 0.001  # how long a task may hold up the poller, before another thread takes over
# The time between two wake-ups of the supervisor, or of a poller that stands back, during a run of
# quick calls. Each wake-up takes a core and the GIL from those calls.
LONG_TICK = 0.003
WAITERS_SPIN = 0.003  # how long a thread polls for its own answer, before it sleeps
SPIN = 0.001  # how long the poller goes on without a nap, while messages come at least that often
SLOW_TASK = 0.0003  # after a task this long, waking another thread for the next one pays off
NEXT_CALL = 0.0002  # a caller that comes back within this time is making call after call
BETWEEN_DRAINS = 0.002  # how often such a caller takes in the answers that have come
LONGEST_DEFERRAL = 0.1  # how long the poller waits for such a caller to complete futures itself

# A small call is answered within this time, and yielding the core meanwhile would make it a sixth
# slower.
BEFORE_YIELDING = 0.0001
CONTEXT_SWITCH = 0.00002  # a yield that takes this long has let another thread or process run
SHORTEST_SLEEP = 0.00001
CROWDED = 0.05  # after a yield has lost a time slice, sleep in place of yielding for this long
UNTIL_RUNG = 0.02  # the poller's longest sleep, when every rank can ring its bell
AFTER_RING = 0.0002  # how long it polls for a message whose ring has come first

SECONDS_TO_STOP = 2.0  # how long an executor's task keeps its slot after it has timed out

_SHORTEST_NAP, _NAP, _LONGEST_NAP = 0.0001, 0.00025, 0.008


def nap(quiet: float, is_waiting: bool) -> float:
    """Return how long the poller naps, when no message has come for `quiet`, and no bell may ring.

    Naps are brief while a peer is active, and briefer still while the program `is_waiting`, since
    waking then takes no time from it. They grow after a second of quiet, and reach their longest
    after six.
    """
    brief = _SHORTEST_NAP if is_waiting else min(max(quiet / 2, _SHORTEST_NAP), _NAP)
    return min(max(brief, (quiet / 64) ** 2), _LONGEST_NAP)


def stand_back(caller_busy: float) -> float:
    """Return how long the poller sleeps, when callers have been polling for `caller_busy`.

    Each wake-up of the poller interrupts a caller, so it wakes less often as their run goes on.
    """
    return min(max(caller_busy / 4, NEXT_CALL), LONG_TICK)
