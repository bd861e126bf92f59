"""The state that belongs to a thread: the request that it runs, and torch's modes.

torch keeps grad mode, inference mode, autocast, the default device and the current streams for each
thread. But handlers share the threads of the pool, and so do coroutines and generators, which may
even pause inside a `with torch.no_grad()` block. None of them may leave its modes to whatever runs
next on the thread. So the modes are reset after a handler that has changed them, and each coroutine
or generator carries its own in a `TorchModes`.

Context variables, such as the precision of `decimal`, are kept apart too. Each task of the pool
starts with none set, an actor keeps one set of them, and asyncio gives each coroutine its own. A
plain generator carries its own in a `GeneratorState`.
"""

from __future__ import annotations

import contextlib
import contextvars
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from mpirpc._memory.gpu import streams
from mpirpc._protocol.admission import Handler
from mpirpc.rpc._torch_private import (
    InferenceGuard,
    function_modes,
    is_any_autocast_enabled,
    set_function_modes,
)

_T = TypeVar("_T")
_accelerator = torch.accelerator.current_accelerator()
_DEVICES = ("cpu", "cuda") if _accelerator is None else ("cpu", _accelerator.type)


class _RequestState(threading.local):
    handler: Handler | None = None  # the request that this thread runs, if that holds a slot
    request: Any = None  # the same if it holds no slot, as on an actor's thread or in a coroutine
    mailbox: object = None  # on an actor's thread, that actor's mailbox
    runs_shared_loop = False  # this thread runs the `async def` handlers that belong to no actor
    depth = 0  # the nesting depth of calls made here; 0 outside handlers and callbacks


local = _RequestState()


def current_request() -> Any:
    """Return the `Request` that this thread is running, or None outside a handler."""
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


class _Settings(NamedTuple):
    """A snapshot of torch's modes. The defaults are those of a new thread."""

    has_grad: bool = True
    is_inference: bool = False
    autocast: tuple[tuple[str, torch.dtype], ...] = ()  # the device types for which it is on
    autocast_depth: int = 0  # open `with` blocks; torch drops its cached casts when the last ends
    function_modes: tuple[Any, ...] = ()  # such as `with torch.device(...)`
    # The current device, and the current streams that are not default ones.
    gpu: tuple[int, tuple[torch.Stream, ...]] = (0, ())


def _read_settings() -> _Settings:
    # torch has no function that only reads the depth.
    depth = torch.autocast_increment_nesting() - 1
    torch.autocast_decrement_nesting()
    autocast: tuple[tuple[str, torch.dtype], ...] = ()
    if is_any_autocast_enabled():
        enabled = filter(torch.is_autocast_enabled, _DEVICES)
        autocast = tuple((device, torch.get_autocast_dtype(device)) for device in enabled)
    has_grad, is_inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    gpu = streams.thread_state() if streams.is_started() else (streams.handler_device, ())
    return _Settings(has_grad, is_inference, autocast, depth, function_modes(), gpu)


def _change_settings(old: _Settings, new: _Settings) -> None:
    """Take this thread from `old` to `new`, except for inference mode, which needs a guard."""
    torch.set_grad_enabled(new.has_grad)
    if old.autocast or old.autocast_depth:
        torch.clear_autocast_cache()
    for device, _ in old.autocast:
        torch.set_autocast_enabled(device, False)
        torch.set_autocast_dtype(device, torch.bfloat16 if device == "cpu" else torch.float16)
    for device, dtype in new.autocast:
        torch.set_autocast_enabled(device, True)
        torch.set_autocast_dtype(device, dtype)
    for _ in range(new.autocast_depth - old.autocast_depth):
        torch.autocast_increment_nesting()
    for _ in range(old.autocast_depth - new.autocast_depth):
        torch.autocast_decrement_nesting()
    if old.function_modes != new.function_modes:
        set_function_modes(new.function_modes)
    if old.gpu != new.gpu:
        streams.restore_thread(*new.gpu)


_leaked_guards: list[object] = []


def _set_inference_mode(is_on: bool) -> None:
    guard = InferenceGuard(is_on)
    guard.__enter__()
    _leaked_guards.append(guard)  # destroying it would change the mode back


def reset_torch_modes() -> None:
    """Give this thread the settings of a new one."""
    old = _read_settings()
    if old.is_inference:
        _set_inference_mode(False)
    # `set_default_device` also remembers its mode outside the stack of function modes, so clearing
    # that stack is not enough to undo it.
    with contextlib.suppress(AttributeError):
        if old.function_modes:
            torch.set_default_device(None)
    _change_settings(_read_settings(), _Settings(gpu=(streams.handler_device, ())))


class TorchModes:
    """torch's modes for one coroutine or generator. They begin as those of the current thread."""

    __slots__ = ("_own",)

    def __init__(self) -> None:
        self._own = _read_settings()

    def run(self, function: Callable[..., _T], *args: Any) -> _T:
        """Call a function under these modes, keep its changes to them, and restore the thread's."""
        outer, own = _read_settings(), self._own
        with InferenceGuard(own.is_inference):
            if own != outer:
                _change_settings(outer, own)
            else:
                torch.set_grad_enabled(own.has_grad)  # entering the guard has changed it
            try:
                return function(*args)
            finally:
                self._own = own = _read_settings()
                if own != outer:
                    _change_settings(own, outer)


class Baseline:
    """The torch modes and the context variables with which each task of one thread begins."""

    def __init__(self) -> None:
        self._variables, self._settings = contextvars.Context(), _read_settings()

    def run(self, function: Callable[..., _T], *args: Any) -> _T:
        """Call a function, such as an initializer, whose changes become part of the baseline."""
        try:
            return self._variables.run(function, *args)
        finally:
            self._settings = _read_settings()

    def run_and_undo(self, function: Callable[..., _T], *args: Any) -> _T:
        try:
            return self._variables.copy().run(function, *args)
        finally:
            if _read_settings() != self._settings:
                reset_torch_modes()
                if self._settings.is_inference:
                    _set_inference_mode(True)
                _change_settings(_read_settings(), self._settings)


class GeneratorState:
    """The torch modes and the context variables of one plain generator.

    They begin as a copy of those of the current thread.
    """

    __slots__ = ("_modes", "_variables")

    def __init__(self) -> None:
        self._modes, self._variables = TorchModes(), contextvars.copy_context()

    def run(self, function: Callable[..., _T], *args: Any) -> _T:
        """Call a function in this state, and keep its changes to the state."""
        return self._variables.run(self._modes.run, function, *args)
