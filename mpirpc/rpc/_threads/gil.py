"""Gets the poller its turns at the GIL when another thread is busy in pure Python.

Each MPI call gives the GIL up, and winning it back from such a thread takes a switch interval,
5 ms by default. So the interval is cut while the poller is awake, and restored before it naps.
"""

from __future__ import annotations

import sys

_SHORT_INTERVAL = 0.0001

_usual: list[float] = []


def hurry() -> None:
    interval = sys.getswitchinterval()
    if interval > 2 * _SHORT_INTERVAL:
        _usual[:] = [interval]
        sys.setswitchinterval(_SHORT_INTERVAL)


def relax() -> None:
    usual, _usual[:] = _usual[:], []
    if usual and sys.getswitchinterval() <= _SHORT_INTERVAL:  # unless the user has set another
        sys.setswitchinterval(usual[0] + 1e-9)  # it is rounded down to microseconds
