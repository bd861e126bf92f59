"""The request that the current thread is running."""

from __future__ import annotations

import threading
from typing import Any

from mpirpc._protocol.admission import Handler


class _Local(threading.local):
    handler: Handler | None = None
    request: Any = None  # also where it holds no slot: on an actor, and in a coroutine
    mailbox: object = None  # on an actor's thread
    depth = 0  # the nesting depth of calls made here; 0 outside handlers and callbacks


local = _Local()
