"""Finds what a program means to share with its spawned children, so that no child gets a copy.

A child's updates to a copy would be lost in silence. Only the main thread of rank 0 uses this.
"""

from __future__ import annotations

import io
import pickle
import types
import weakref
from typing import Any

import torch

# `spawn` itself moves plain tensors to shared memory, as torch's does. A later spawn must not take
# that for the program's wish.
_shared_by_spawn: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
_LEFT_OUT = int, ()


class SharedObjects(pickle.Pickler):
    """What is shared among a spawn's `args`. It walks them as pickle does, but never fails."""

    def __init__(self, args: object) -> None:
        super().__init__(io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        self.tensors: list[str] = []  # a description of each
        self.others: list[str] = []  # queues, locks and the like
        self.dump(args)

    def reducer_override(self, value: Any) -> Any:
        if value is int:
            return NotImplemented
        if isinstance(value, torch.Tensor):
            self._note(value)
        elif type(value).__module__.startswith(("multiprocessing.", "torch.multiprocessing.")):
            self.others.append(f"a {type(value).__name__}")
        elif not isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
            return _contents(value)
        return _LEFT_OUT

    def _note(self, tensor: torch.Tensor) -> None:
        try:
            storage = tensor.untyped_storage()
        except RuntimeError:  # a sparse tensor has none
            return
        if not (tensor.is_cpu and storage.is_shared()):
            _shared_by_spawn.add(storage)
        elif storage not in _shared_by_spawn:
            self.tensors.append(f"a tensor of shape {list(tensor.shape)} in shared memory")


def _contents(value: Any) -> tuple[Any, ...]:
    """Return a reduction that holds whatever the value's own would, but needs no class by name."""
    try:
        _, *parts = value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    except Exception:
        return _LEFT_OUT
    arguments_and_state, iterators = parts[:2], parts[2:4]
    return int, (), [arguments_and_state, *(list(each or ()) for each in iterators)]
