"""The request that the current thread is running."""

from __future__ import annotations

import threading

from mpirpc._protocol.admission import Handler


class _Local(threading.local):
    handler: Handler | None = None
    depth = 0  # the nesting depth of calls made here; 0 outside handlers and callbacks


local = _Local()
