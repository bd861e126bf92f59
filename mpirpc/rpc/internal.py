"""All that the packages above autograd may use of RPC, beside its public names."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mpirpc.rpc._agent import current
from mpirpc.rpc._agent.current import is_running
from mpirpc.rpc._api import rpc_async, rpc_sync
from mpirpc.rpc._handles.future import wait_for_all
from mpirpc.rpc._threads.events import Latch
from mpirpc.rpc._threads.local import local

__all__ = [
    "Latch",
    "call_each",
    "default_timeout",
    "is_encoding",
    "is_running",
    "nesting_depth",
    "wait",
]


def call_each(
    function: Callable[..., Any], calls: Sequence[tuple[int, tuple[Any, ...]]]
) -> list[Any]:
    """Call a function on each rank with its arguments, all at once, and return the results.

    The first error is raised, but only once every call is over.
    """
    if len(calls) == 1:
        return [rpc_sync(calls[0][0], function, calls[0][1])]
    return wait_for_all([rpc_async(to, function, args, copy=False) for to, args in calls])


def wait(latch: Latch, deadline: float | None) -> bool:
    """Wait until `latch.set()`, holding no handler's slot. False if `time.monotonic()` ran out."""
    return current.agent().scheduler.wait(latch, deadline)


def default_timeout() -> float:
    """The seconds that a call may take. 0 means for ever."""
    return current.agent().rpc_timeout


def nesting_depth() -> int:
    """0 outside handlers, and in a handler one more than in its caller."""
    return local.depth


def is_encoding() -> bool:
    """Whether this thread is pickling a message."""
    return local.encoder is not None
