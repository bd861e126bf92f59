"""Keeps signal handlers, such as Ctrl-C's, out of code that must not stop halfway.

Python runs a handler between any two calls of the main thread, and the handler may raise. If that
happened between posting a message and recording it, the message would be lost. Code like that is a
critical section: while it runs, signals are held, and their handlers run afterwards.

Blocking the signals would not work, since the kernel would deliver them to another thread and
Python would still run the handler on the main one. Swapping handlers on every entry and exit would
cost system calls on the path of each message. A flag would have to be set and cleared by code that
can itself be interrupted. So entering a critical section does nothing at all. `install` wraps every
handler, and when a signal comes, the wrapper looks up the stack for the innermost marked function:

    @uninterruptible, @atomic_or_fatal    the signal is held
    @interruptible, or no mark at all     the handler runs at once

Anywhere inside an `@indivisible` function the signal is held, whatever marks lie further in.

A held signal is handled when the outermost critical section returns, or when a wait inside it calls
`deliver`. A second Ctrl-C, a second or more after one that is still held, always gets through.

There is no lock: other threads run no handlers, so the marks do nothing there, and only the main
thread takes signals out of `held`.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import functools
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, ParamSpec, TypeVar

_P = ParamSpec("_P")
_R = TypeVar("_R")
Handler = Callable[[int, FrameType | None], object]

_INSISTENCE_SECONDS = 1.0  # between two Ctrl-Cs, for the second to get through
_NO_SIGNAL = 0  # the key in `held` for work that is no signal's handler

_set_handler, _get_handler = _signal.signal, _signal.getsignal
_holds_signals: dict[CodeType, bool] = {}  # the marks: True for a critical section
_indivisible: set[CodeType] = set()
held: dict[int, tuple[Handler, float]] = {}  # by signal: its handler, and when it came


def interruptible(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Mark a function that any exception may leave, even when a critical section has called it.

    If the function sleeps, it must first call `deliver` if anything is `held`.
    """
    _holds_signals[function.__code__] = False
    return function


def uninterruptible(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Make a function a critical section, during which signals are held.

    A held signal's handler runs as the function returns, and may raise. So a caller must not take
    an exception to mean that nothing was done.
    """

    def critical_section(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        try:
            return function(*args, **kwargs)
        finally:
            if held:
                _deliver_if_outermost()

    _holds_signals[critical_section.__code__] = True
    return functools.wraps(function)(critical_section)


def indivisible(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Like `uninterruptible`, but signals are held even while the function waits for a call."""

    def marked(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        return function(*args, **kwargs)

    _indivisible.add(marked.__code__)
    return uninterruptible(functools.wraps(function)(marked))


def atomic_or_fatal(method: Callable[_P, _R]) -> Callable[_P, _R]:
    """Like `uninterruptible`, for a method that raises no exception of its own.

    If an exception leaves it anyway, as a RecursionError can, the method has stopped halfway and
    its object can no longer be trusted. The object is then told, through its `on_broken(error)`. An
    exception from an `interruptible` part of the method is expected, and only passed on.
    """

    def critical_section(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        try:
            return method(*args, **kwargs)
        except BaseException as error:
            if _left_critical_section(error):
                owner: Any = args[0]
                owner.on_broken(error)
            raise
        finally:
            if held:
                _deliver_if_outermost()

    _holds_signals[critical_section.__code__] = True
    return functools.wraps(method)(critical_section)


@interruptible
def deliver() -> None:
    """Run the handlers of the signals that were held, if this is the main thread."""
    if is_due():
        number = next(iter(held))
        try:
            held.pop(number)[0](number, sys._getframe(1))
        finally:
            deliver()


def is_due() -> bool:
    """Return whether `deliver` has anything to do on this thread."""
    if not held or threading.current_thread() is not threading.main_thread():
        return False
    return not _is_indivisible(sys._getframe())


def came_from_handler(error: BaseException) -> bool:
    """Return whether a signal's handler raised this, and not the code that it interrupted."""
    handling = (deliver.__code__, _Wrapper.__call__.__code__)
    return any(frame.f_code in handling for frame, _ in traceback.walk_tb(error.__traceback__))


@functools.cache
def install() -> None:
    """Wrap the handlers that are set now, and all that will be set later.

    `signal.signal` and `signal.getsignal` go on showing the program its own, unwrapped handlers.
    """

    def set_handler(number: int, handler: Any, /) -> Any:
        return _bare(_set_handler(number, _wrapped(handler)))

    def get_handler(number: int, /) -> Any:
        return _bare(_get_handler(number))

    # `signal` looks these up at each call, so this also serves `from signal import signal`.
    _signal.signal, _signal.getsignal = set_handler, get_handler
    if threading.current_thread() is threading.main_thread():
        _wrap_handlers()
    else:  # only the main thread may set handlers, and will after its next critical section
        held[_NO_SIGNAL] = (_wrap_handlers, time.monotonic())


def _wrap_handlers(*_: object) -> None:
    for number in signal.valid_signals():
        if callable(handler := _get_handler(number)):
            _set_handler(number, _wrapped(handler))


class _Wrapper:
    """Stands in for one of the program's signal handlers."""

    def __init__(self, handler: Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _is_in_critical_section(frame) or _is_indivisible(frame):
            now = time.monotonic()
            _, since = held.setdefault(number, (self.handler, now))
            if number != signal.SIGINT or now - since < _INSISTENCE_SECONDS:
                return
            del held[number]
        self.handler(number, frame)


def _wrapped(handler: Any) -> Any:
    return _Wrapper(_bare(handler)) if callable(handler) else handler


def _bare(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _Wrapper) else handler


def _is_in_critical_section(frame: FrameType | None) -> bool:
    while frame is not None:
        if frame.f_code in _holds_signals:
            return _holds_signals[frame.f_code]
        frame = frame.f_back
    return False


def _is_indivisible(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code not in _indivisible:
        frame = frame.f_back
    return frame is not None


def _deliver_if_outermost() -> None:
    """Deliver the held signals, unless the critical section that calls this is inside another."""
    if not _is_in_critical_section(sys._getframe(1).f_back):
        deliver()


def _left_critical_section(error: BaseException) -> bool:
    """Return whether the innermost marked function that the error left is a critical section."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    return next(_holds_signals[code] for code in reversed(codes) if code in _holds_signals)
