"""Learns the status that the program is about to exit with, which Python tells no exit handler.

An uncaught exception is left in `sys.last_traceback`, whichever `sys.excepthook` printed it. A
SystemExit leaves no such trace. So `sys.monitoring` shows us every frame that an exception leaves,
and we note the SystemExit that leaves the outermost one. Python 3.10 and 3.11 lack that, and use
`exit_status_311.py`.
"""

from __future__ import annotations

import functools
import sys
import threading
from types import CodeType

from mpirpc._text import log

_TOOL_IDS = (4, 3, 5)  # ids 0 to 2 are reserved for debuggers, coverage and profilers
# The names that a program's outermost frame can have. Having no caller is not enough to tell it by,
# since an exit handler has none either.
_PROGRAMS = ("<module>", "_run_module_as_main")

_requested = 0  # the status that a SystemExit has asked for
_entry_point: CodeType | None = None  # the code of the main thread's outermost frame


@functools.cache
def observe() -> None:
    """Start to look out for the end of the program."""
    global _entry_point
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None:
        _entry_point, frame = frame.f_code, frame.f_back
    _observe_system_exit()


def _note(code: object) -> None:
    """Turn the `code` of a SystemExit into an exit status, as Python does."""
    global _requested
    if code is None:
        _requested = 0
    elif isinstance(code, int):
        _requested = code & 0xFF
    else:  # a message, which Python prints
        _requested = 1


if sys.version_info >= (3, 12):

    def _observe_system_exit() -> None:
        monitoring, entry_point, programs = sys.monitoring, _entry_point, _PROGRAMS

        # Python calls this for each frame that an exception leaves, even after it has cleared this
        # module's globals at exit. That is why the names above are copied into locals.
        def on_unwind(code: CodeType, _: int, error: BaseException) -> None:
            is_program = code is entry_point or code.co_name in programs
            if is_program and isinstance(error, SystemExit) and sys._getframe(1).f_back is None:
                _note(error.code)

        tool = next((each for each in _TOOL_IDS if monitoring.get_tool(each) is None), None)
        if tool is None:
            log.warning(
                "mpirpc: other tools hold sys.monitoring's ids 3, 4 and 5, so a rank that calls "
                "sys.exit(1) will wait for the others and not end the job. Free one of the ids."
            )
            return
        monitoring.use_tool_id(tool, "mpirpc")
        monitoring.register_callback(tool, monitoring.events.PY_UNWIND, on_unwind)
        monitoring.set_events(tool, monitoring.events.PY_UNWIND)

else:

    def _observe_system_exit() -> None:
        from mpirpc._process import exit_status_311

        exit_status_311.on_system_exit(_note)


def uncaught() -> BaseException | None:
    """Return the exception that ended the program, or None if none did."""
    # Debuggers and pytest also set these, for exceptions that never reached the outermost frame.
    traceback = getattr(sys, "last_traceback", None)
    if traceback is not None and traceback.tb_frame.f_code is _entry_point:
        return sys.last_value
    return None


def current() -> int:
    """Return the status that the process is about to exit with."""
    error = uncaught()
    if error is None:
        return _requested
    return 130 if isinstance(error, KeyboardInterrupt) else 1
