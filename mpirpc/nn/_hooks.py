"""Runs the forward hooks that the program has put on layers inside a RemoteModule.

Such a hook usually keeps an activation in one of the program's variables, so it must run here. The
owner records what each hooked layer took and gave, and returns that with the call's result. A loss
made from an activation therefore has its gradient. But the hooks run only when the call has ended,
so one that tries to change anything raises.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from mpirpc import RRef
from mpirpc.errors import MpirpcError
from mpirpc.nn._arguments import mapped, stamp_of
from mpirpc.nn._torch_private import forward_hooks, has_gradient_hooks

Hooked = Sequence[tuple[RRef[Module], bool]]  # each layer, and whether a hook takes its kwargs


class Observed(NamedTuple):
    result: Any
    calls: list[tuple[int, Any, Any, Any]]  # a position in `Hooked`, args, kwargs and the output


def observe(hooked: Hooked, module: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Observed:
    """On the owner: call the module, and record the calls that it makes of those layers."""
    thread, calls = threading.get_ident(), []

    def record(at: int, layer: Module, *given: Any) -> None:
        # Another thread's forward may meet the hook half registered, and pass it no kwargs.
        if threading.get_ident() == thread:
            args, kwargs, output = given  # a later layer may change these tensors in place
            calls.append(mapped(torch.clone, (at, args, kwargs if hooked[at][1] else {}, output)))

    with contextlib.ExitStack() as stack:
        for at, (rref, _) in enumerate(hooked):
            hook = functools.partial(record, at)
            stack.enter_context(rref.local_value().register_forward_hook(hook, with_kwargs=True))
        return Observed(module(*args, **kwargs), calls)


def replay(observed: Observed, shadows: Sequence[Module]) -> Any:
    """On the caller: run the hooks of the shadows, and return the call's result."""
    for at, args, kwargs, output in observed.calls:
        layer, before = shadows[at], _state_of(output)
        for hook, takes_kwargs in forward_hooks(layer):
            new = hook(layer, args, kwargs, output) if takes_kwargs else hook(layer, args, output)
            if not (new is None or new is output) or _state_of(output) != before:
                raise MpirpcError(
                    f"a forward hook on a {type(layer).__name__} inside a RemoteModule has changed "
                    "the output, or asked for its gradient. Hooks there can only read. Register "
                    "this one on the owner, through get_module_rref()."
                )
    return observed.result


def _state_of(output: Any) -> list[object]:
    state: list[object] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        state.extend((stamp_of(tensor), has_gradient_hooks(tensor)))
        return tensor

    mapped(note, output)
    return state
