"""Keeps the garbage collector out of the steps that build many small objects and no cycles.

With 10,000 tensors its passes over all of torch's objects would double the time of those steps.
Steps that wait for a disk or for other ranks leave it on, since other threads may need it.
"""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
