"""Keeps the garbage collector out of the phases that build many small objects and no cycles.

With 10,000 tensors its passes over all of torch's objects would double the time of those phases.
Phases that wait for a disk or for other ranks leave it on, since other threads may need it.

The switch belongs to the whole process. So it is touched only while the main thread is in a
blocking call, and never behind the back of a program that goes on meanwhile.
"""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Iterator
from contextvars import ContextVar

_is_allowed = ContextVar("mpirpc.gc_pause", default=False)


@contextlib.contextmanager
def allowed() -> Iterator[None]:
    token = _is_allowed.set(True)
    try:
        yield
    finally:
        _is_allowed.reset(token)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    if not (is_main and _is_allowed.get() and gc.isenabled()):
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
