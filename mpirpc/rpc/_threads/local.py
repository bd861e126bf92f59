"""The request that the current thread is running."""

from __future__ import annotations

import threading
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
