"""Watches MPI's blocking call that makes a team's communicator, which nothing can make return.

Every member has promised to enter it, so it takes long only if one freezes or MPI is at fault.
The monitor's thread then says so, and at last ends the job.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import threading
import time
from collections.abc import Iterator

from mpirpc._mpi import library, registry
from mpirpc._process import launcher
from mpirpc._text import log, name_ranks


@dataclasses.dataclass
class _Call:
    wait: registry.Wait
    began: float
    timeout: float
    warnings: int = 0


_calls: dict[int, _Call] = {}  # by thread


@contextlib.contextmanager
def watched(wait: registry.Wait, timeout: float | None) -> Iterator[None]:
    thread, began = threading.get_ident(), time.monotonic()
    try:
        registry.waits[thread] = (wait, began)
        _calls[thread] = _Call(wait, began, math.inf if timeout is None else timeout)
        yield
    finally:
        _calls.pop(thread, None)
        registry.waits.pop(thread, None)


def check() -> None:
    for call in _calls.copy().values():
        waited, patience = time.monotonic() - call.began, launcher.warn_after()
        if waited < patience:
            continue
        text = (
            f"has waited {waited:.0f} s for MPI to make the communicator of {call.wait.purpose}, "
            f"with {name_ranks(call.wait.ranks)}"
        )
        if waited >= patience + call.timeout:
            library.abort(1, f"{text}, in a call that cannot be left")
        if waited >= patience * 2**call.warnings:
            call.warnings += 1
            log.warning("mpirpc: rank %d: %s", library.start().COMM_WORLD.rank, text)
