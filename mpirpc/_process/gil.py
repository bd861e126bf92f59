"""Changes the interpreter's switch interval, after which a waiting thread takes the GIL by force.

- The poller *hurries* while another thread is busy in pure Python. Each MPI call gives up the GIL,
  and winning it back would take a whole interval, 5 ms by default, several times for one message.
- A thread *holds* the GIL while it copies a handler's result, so that no other thread writes to it.

There is no lock. Two threads that race here can only leave the wrong interval until the next call.
"""

from __future__ import annotations

import sys

# These are not round, so that they can be told from an interval that the program has set.
_SHORT, _LONG = 101e-6, 50_001e-6

_usual = sys.getswitchinterval()  # the program's own
_is_hurrying = False
_holders: set[object] = set()


def hurry(is_on: bool) -> None:
    global _is_hurrying
    if is_on != _is_hurrying:
        _is_hurrying = is_on
        _apply()


def hold(holder: object) -> None:
    _holders.add(holder)
    _apply()


def let_go(holder: object) -> None:
    _holders.discard(holder)
    _apply()


def _apply() -> None:
    global _usual
    if round(now := sys.getswitchinterval(), 6) not in (_SHORT, _LONG):
        _usual = now
    if _holders:
        # A holder may have to give the GIL up, and a busy thread would then keep it for `_LONG`.
        wanted = _usual if _is_hurrying else max(_usual, _LONG)
    else:
        wanted = min(_usual, _SHORT) if _is_hurrying else _usual
    sys.setswitchinterval(wanted + 1e-9)  # Python rounds it down to whole microseconds
