"""Learns why the program is ending, which Python tells no exit handler.

An uncaught exception is left in `sys.last_traceback`, whichever `sys.excepthook` printed it. A
SystemExit leaves no trace, so `sys.monitoring` shows us the one that leaves the outermost frame.
"""

from __future__ import annotations

import functools
import sys
import threading
from types import CodeType

from mpirpc._text import log

_TOOL_IDS = (4, 3, 5)  # the rest are those of debuggers, coverage and profilers
_PROGRAMS = ("<module>", "_run_module_as_main")  # exit handlers have no frame below them either

_requested = 0
_entry_point: CodeType | None = None


@functools.cache
def observe() -> None:
    """Start to look out for the end of the program."""
    global _entry_point
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None:
        _entry_point, frame = frame.f_code, frame.f_back
    _observe_system_exit()


def _note(code: object) -> None:
    global _requested
    _requested = 0 if code is None else code & 0xFF if isinstance(code, int) else 1


if sys.version_info >= (3, 12):

    def _observe_system_exit() -> None:
        monitoring, entry_point, programs = sys.monitoring, _entry_point, _PROGRAMS

        # Python calls this for each frame that an exception leaves, also once globals are cleared.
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
