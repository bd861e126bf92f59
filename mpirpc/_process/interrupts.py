"""Keeps signal handlers, such as Ctrl-C's, out of steps that must not stop halfway.

Python runs a handler between any two calls of the main thread, and the handler may raise. So
`install` wraps every handler. The wrapper looks at the stack, where the innermost mark decides:
under `@uninterruptible` the signal is held, and under `@interruptible` or no mark its handler runs.
A held signal is handled when the outermost step returns, or when a wait inside it calls `deliver`.

Only the main thread changes `held`. Other threads run no handlers, so the marks do nothing there.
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

_INSISTENCE_SECONDS = 1.0  # a second Ctrl-C, this long after one that is still held, gets through
_NO_SIGNAL = 0

_set_handler, _get_handler = _signal.signal, _signal.getsignal
_holds_signals: dict[CodeType, bool] = {}  # the marks
held: dict[int, tuple[Handler, float]] = {}  # by signal, with the time at which it came


def interruptible(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Mark a function that any exception may leave, also when a step has called it.

    One that sleeps must first call `deliver` if anything is `held`.
    """
    _holds_signals[function.__code__] = False
    return function


def uninterruptible(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Make a function a step, which holds signals back. It may raise a handler's exception after
    it has finished, so a caller must not take an exception to mean that nothing was done."""

    def critical_section(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        try:
            return function(*args, **kwargs)
        finally:
            if held:
                _deliver_if_outermost()

    _holds_signals[critical_section.__code__] = True
    return functools.wraps(function)(critical_section)


def atomic_or_fatal(method: Callable[_P, _R]) -> Callable[_P, _R]:
    """`uninterruptible`, for a method that raises nothing of its own.

    An exception that does not come from an `interruptible` part has therefore left the step
    halfway, as a RecursionError can. The method's object is told, through its `on_broken(error)`.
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
    """Whether `deliver` has anything to do on this thread."""
    return bool(held) and threading.current_thread() is threading.main_thread()


def came_from_handler(error: BaseException) -> bool:
    """Whether a signal's handler raised this, which is then no fault of the code it stopped."""
    handling = (deliver.__code__, _Wrapper.__call__.__code__)
    return any(frame.f_code in handling for frame, _ in traceback.walk_tb(error.__traceback__))


@functools.cache
def install() -> None:
    """Wrap the handlers that are set, and all that will be. `signal` still shows the bare ones."""

    def set_handler(number: int, handler: Any, /) -> Any:
        return _bare(_set_handler(number, _wrapped(handler)))

    def get_handler(number: int, /) -> Any:
        return _bare(_get_handler(number))

    # `signal` looks these up at each call, so this also serves `from signal import signal`.
    _signal.signal, _signal.getsignal = set_handler, get_handler
    if threading.current_thread() is threading.main_thread():
        _wrap_handlers()
    else:  # only the main thread may set handlers, so it does after its first step
        held[_NO_SIGNAL] = (_wrap_handlers, time.monotonic())


def _wrap_handlers(*_: object) -> None:
    for number in signal.valid_signals():
        if callable(handler := _get_handler(number)):
            _set_handler(number, _wrapped(handler))


class _Wrapper:
    def __init__(self, handler: Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _is_in_critical_section(frame):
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


def _deliver_if_outermost() -> None:
    if not _is_in_critical_section(sys._getframe(1).f_back):
        deliver()


def _left_critical_section(error: BaseException) -> bool:
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    return next(_holds_signals[code] for code in reversed(codes) if code in _holds_signals)
