"""The request that the current thread is running."""

from __future__ import annotations

import contextlib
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
    handler: Handler | None = None
    request: Any = None  # in place of `handler` where it holds no slot: on an actor, in a coroutine
    mailbox: object = None  # on an actor's thread
    depth = 0  # the nesting depth of calls made here; 0 outside handlers and callbacks


local = _RequestState()


def current_request() -> Any:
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
    has_grad: bool = True
    is_inference: bool = False
    autocast: tuple[tuple[str, torch.dtype], ...] = ()  # the devices for which it is on
    autocast_depth: int = 0  # of `with` blocks; torch drops its cast weights when the last ends
    function_modes: tuple[Any, ...] = ()  # such as `with torch.device(...)`
    gpu: tuple[int, tuple[torch.Stream, ...]] = (0, ())


def _read_settings() -> _Settings:
    depth = torch.autocast_increment_nesting() - 1
    torch.autocast_decrement_nesting()
    autocast: tuple[tuple[str, torch.dtype], ...] = ()
    if is_any_autocast_enabled():
        enabled = filter(torch.is_autocast_enabled, _DEVICES)
        autocast = tuple((device, torch.get_autocast_dtype(device)) for device in enabled)
    has_grad, is_inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    gpu = streams.thread_state() if streams.is_started() else (0, ())
    return _Settings(has_grad, is_inference, autocast, depth, function_modes(), gpu)


def _change_settings(old: _Settings, new: _Settings) -> None:
    """All but inference mode, which only a guard can set."""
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


def reset_torch_modes() -> None:
    """Give this thread the settings of a new one."""
    old = _read_settings()
    if old.is_inference:
        guard = InferenceGuard(False)
        guard.__enter__()
        _leaked_guards.append(guard)  # its end would put inference mode back
    with contextlib.suppress(AttributeError):  # it knows that mode only by a note of its own
        if old.function_modes:
            torch.set_default_device(None)
    _change_settings(_read_settings(), _Settings())


class TorchModes:
    """The settings of one coroutine or generator. They begin as those of the thread."""

    __slots__ = ("_own",)

    def __init__(self) -> None:
        self._own = _read_settings()

    def run(self, function: Callable[..., _T], *args: Any) -> _T:
        outer, own = _read_settings(), self._own
        with InferenceGuard(own.is_inference):
            if own != outer:
                _change_settings(outer, own)
            else:
                torch.set_grad_enabled(own.has_grad)  # the guard has set it too
            try:
                return function(*args)
            finally:
                self._own = own = _read_settings()
                if own != outer:
                    _change_settings(own, outer)
