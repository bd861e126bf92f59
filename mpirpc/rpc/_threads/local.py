"""The request that the current thread is running."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from mpirpc._protocol.admission import Handler


class _Local(threading.local):
    handler: Handler | None = None
    request: Any = None  # in place of `handler` where it holds no slot: on an actor, in a coroutine
    mailbox: object = None  # on an actor's thread
    depth = 0  # the nesting depth of calls made here; 0 outside handlers and callbacks


local = _Local()


def current_request() -> Any:
    return local.handler or local.request


def run_as_callback(function: Callable[[Any], object], argument: object) -> None:
    """Call `function(argument)` at nesting depth 1, as the callback of a future is called.

    Calls that it makes then count as nested, so they never wait for credit.
    """
    depth, local.depth = local.depth, 1
    try:
        function(argument)
    finally:
        local.depth = depth
