"""Refuses random numbers in a call that an activation checkpoint repeats.

A checkpoint runs its function again in the backward pass, and restores its own rank's random
generators first. It cannot restore a callee's. So a call with dropout in it would draw other
numbers than the first time, and the gradients would silently belong to no forward pass. The caller
marks such a call with the REPLAY flag, and the callee runs it through `replay`.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch

from mpirpc.errors import MpirpcError
from mpirpc.rpc._grad.nodes import running
from mpirpc.rpc._torch_private import DispatchMode, argument_defaults

_SWITCHES = ("dropout_p", "dropout", "train", "training")  # if one of these is 0, nothing is drawn


def is_repeated() -> bool:
    """Return whether a call that is being made in a backward pass repeats one of the forward
    pass."""
    if running.backward_pass is not None and torch.is_grad_enabled():
        return True
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(frame.f_globals.get("__name__") == "torch.utils.checkpoint" for frame in frames)


def replay(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function, and raise if it draws from a default random generator."""
    running.is_replaying = True
    try:
        with _NoRandomness():
            return function(*args, **kwargs)
    finally:
        running.is_replaying = False


class _NoRandomness(DispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (
            torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
            and kwargs.get("generator") is None
        ):
            given = argument_defaults(op)
            given |= {**dict(zip(given, args, strict=False)), **kwargs}
            if all(given.get(name, True) for name in _SWITCHES):
                raise MpirpcError(
                    f"a backward pass has made this call again, as an activation checkpoint does, "
                    f"and {op} would draw other random numbers than the first time. Put the "
                    "checkpoint inside the remote function, or the call outside the checkpoint."
                )
        return op(*args, **kwargs)
