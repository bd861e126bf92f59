"""Ends abandoned handlers as the process exits.

Python ends a daemon thread at its next bid for the GIL. If that is inside torch, the C++ runtime
aborts the process, and the job's status is a failure. So they are asked to unwind just before.
"""

from __future__ import annotations

import ctypes
import threading
import time

_NAMES = ("mpirpc-rpc", "mpirpc-actor", "mpirpc-async")
_SECONDS = 0.5  # one that is blocked for good does no harm


def unwind() -> None:
    threads = [thread for thread in threading.enumerate() if thread.name.startswith(_NAMES)]
    for thread in threads:
        ident = ctypes.c_ulong(thread.ident or 0)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(SystemExit))
    end = time.monotonic() + _SECONDS
    for thread in threads:
        thread.join(max(end - time.monotonic(), 0))
