"""Learns why the program is ending, which Python tells no exit handler.

Wrapping `sys.exit` would miss `raise SystemExit(1)`, and mistake a caught exit for a real one. But
the interpreter reads `code` from the SystemExit that ends it, with no Python frame left on the
stack, and nothing else does that. An uncaught exception is left in `sys.last_traceback`, whichever
`sys.excepthook` printed it.
"""

from __future__ import annotations

import ctypes
import gc
import sys
import threading
from types import CodeType

_requested = 0
_entry_point: CodeType | None = None


def observe() -> None:
    """Start to look out for the end of the program. Call it once."""
    global _entry_point
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None:
        _entry_point, frame = frame.f_code, frame.f_back

    member = SystemExit.__dict__["code"]

    def read_code(error: SystemExit) -> object:
        global _requested
        code = member.__get__(error)
        if sys._getframe().f_back is None:
            _requested = 0 if code is None else code & 0xFF if isinstance(code, int) else 1
        return code

    (attributes,) = gc.get_referents(SystemExit.__dict__)
    attributes["code"] = property(read_code, member.__set__, member.__delete__, member.__doc__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))


def uncaught() -> BaseException | None:
    """The exception that ended the program, if one did."""
    # Debuggers and pytest also set these, for exceptions that never reached the outermost frame.
    traceback = getattr(sys, "last_traceback", None)
    if traceback is not None and traceback.tb_frame.f_code is _entry_point:
        return sys.last_value
    return None


def current() -> int:
    """The status that the process is about to exit with."""
    error = uncaught()
    if error is None:
        return _requested
    return 130 if isinstance(error, KeyboardInterrupt) else 1
