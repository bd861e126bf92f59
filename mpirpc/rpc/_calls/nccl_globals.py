"""Keeps a handler on a detour from reading a global tensor that is not complete there.

`nccl_order.py` lets a handler go round a queued collective. Meanwhile the program's host code has
run ahead: it may have put a tensor in a global variable, whose kernel is still queued behind the
collective. On the detour that tensor would be stale, or never written at all.

So the tensors in the program's globals are noted at each collective. When a detour starts, those
that have been made or written since are *late*. An operator that uses one first ends the detour.
"""

from __future__ import annotations

import functools
import math
import sys
import time
import types
import weakref
from collections.abc import Collection
from typing import Any

import torch

from mpirpc._memory.gpu import streams
from mpirpc._memory.gpu.collectives import memory_of
from mpirpc.rpc._serialization.fingerprint import is_of_library
from mpirpc.rpc._torch_private import DispatchMode

_CODE = (type, types.ModuleType, types.FunctionType)
_SEARCHES_SHARE = 0.01  # of the time, at most, goes into searches in the long run
_BURST_SECONDS = 0.5  # and this much beyond that share


@functools.lru_cache(maxsize=1)
def _programs_modules(count_of_all: int) -> list[types.ModuleType]:
    packages = {name: name.partition(".")[0] for name in sys.modules.copy()}
    own = {it for it in {*packages.values()} - {"mpirpc"} if not is_of_library(it)}
    modules = (sys.modules.get(name) for name, package in packages.items() if package in own)
    return [it for it in modules if type(it) is types.ModuleType]


class GlobalTensors:
    def __init__(self) -> None:
        self._found: list[weakref.ref[torch.Tensor]] = []
        self._next_search = -math.inf

    def now(self) -> list[torch.Tensor]:
        """Return the GPU tensors in the program's globals, their containers and attributes."""
        modules, began = _programs_modules(len(sys.modules)), time.thread_time()
        names = [vars(module).copy() for module in modules]
        values = [it for each in names for name, it in each.items() if not name.startswith("__")]
        values = [it for it in values if not issubclass(type(it), _CODE)]
        attributes = [vars(it) for it in values if type(it).__dictoffset__]
        tensors = [*streams.gpu_tensors([values, attributes])]
        self._found, seconds = [*map(weakref.ref, tensors)], time.thread_time() - began
        earliest = time.monotonic() - _BURST_SECONDS / _SEARCHES_SHARE
        self._next_search = max(self._next_search, earliest) + seconds / _SEARCHES_SHARE
        return tensors

    def lately(self) -> list[torch.Tensor]:
        """Like `now`, but the newest may be missing. They then count as late, which is safe."""
        if time.monotonic() >= self._next_search:
            return self.now()
        return [tensor for each in self._found if (tensor := each()) is not None]


class LateTensors(DispatchMode):
    """Ends this thread's detour before an operator uses the memory at one of these addresses."""

    def __init__(self, addresses: Collection[int]) -> None:
        super().__init__()
        self.addresses = addresses

    def are_among(self, value: object) -> bool:
        return any(memory_of(each) in self.addresses for each in streams.gpu_tensors(value))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if streams.this_thread.detour is not None and self.are_among([args, kwargs]):
            streams.end_detour()
        return op(*args, **kwargs or {})
