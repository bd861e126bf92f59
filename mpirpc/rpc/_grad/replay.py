"""Refuses random numbers in a call that an activation checkpoint makes again.

The checkpoint restores its own rank's generators, and no other's. So the call would draw other
numbers than the first time, and the gradients would belong to no forward pass.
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

_SWITCHES = ("dropout_p", "dropout", "train", "training")  # if one is 0, nothing is drawn


def is_repeated() -> bool:
    """Whether a call that is made in a backward pass was made in the forward pass too."""
    if running.backward_pass is not None and torch.is_grad_enabled():
        return True
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(frame.f_globals.get("__name__") == "torch.utils.checkpoint" for frame in frames)


def replay(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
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
