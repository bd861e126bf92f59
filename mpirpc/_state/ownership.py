"""Which tensors in an object's state dict may be written to.

An object can hand out anything there: views of a data set, one tensor twice, a placeholder. Only
those of a model or an optimizer are known to be the very memory that its loading code would fill.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
from collections import deque
from collections.abc import Hashable, Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch

from mpirpc._state import tensors
from mpirpc._state.stateful import ModuleState, Stateful, decides
from mpirpc._state.values import Path
from mpirpc.errors import CheckpointError

# Bounds on the search for models, since an object may also lead to millions of samples.
_MOST_OBJECTS = 20_000
_MOST_CHILDREN = 1_000
_DEAD_ENDS = (type, ModuleType, FunctionType, FrameType, torch.Tensor)


class Ownership:
    def __init__(self, stateful: Stateful, path: Path) -> None:
        self._depth = len(path)
        self._holder: Any = stateful
        self._decides = decides(stateful)
        self._prefixes: tuple[str, ...] = ()  # of a module's keys that go to loading code
        if isinstance(stateful, ModuleState) and (deciders := stateful.deciders()):
            self._holder, self._prefixes = stateful.module, tuple(deciders)

    def may_fill(self, value: Any, path: Path) -> bool:
        if not (self._decides or self._has_loading_code(path)):
            return True
        if tensors.is_sharded(value) or isinstance(value, tensors.Region | torch.nn.Parameter):
            return True
        if not isinstance(value, torch.Tensor):
            return False
        is_trained = value.requires_grad and value.is_leaf
        return is_trained or (bool(self._memory) and _memory_of(value) in self._memory)

    def _has_loading_code(self, path: Path) -> bool:
        return len(path) > self._depth and str(path[self._depth]).startswith(self._prefixes)

    @functools.cached_property
    def _memory(self) -> set[Hashable]:
        found = (tensor for each in _reachable(self._holder) for tensor in _tensors_of(each))
        return set(map(_memory_of, found)) - {None}


def _memory_of(tensor: torch.Tensor) -> Hashable:
    try:
        return (
            None if tensors.is_sharded(tensor) else tensors.identity(tensors.local_view(tensor, ()))
        )
    except CheckpointError:
        return None


def _reachable(holder: Any) -> Iterator[object]:
    """What an object refers to, or its `state_dict` names, the nearest first."""
    queue = deque([holder])
    with contextlib.suppress(TypeError, ValueError):  # it is no plain function
        names = inspect.getclosurevars(holder.state_dict)
        queue += [*names.nonlocals.values(), *names.globals.values()]
    seen = set(map(id, queue))
    while queue:
        yield (each := queue.popleft())
        if issubclass(type(each), torch.nn.Module):
            children: list[Any] = [child for _, child in torch.nn.Module.named_children(each)]
        elif len(seen) < _MOST_OBJECTS and not issubclass(type(each), _DEAD_ENDS):
            children = gc.get_referents(each)[:_MOST_CHILDREN]
        else:
            continue
        for child in children:
            if id(child) not in seen and not issubclass(type(child), _DEAD_ENDS):
                seen.add(id(child))
                queue.append(child)


def _tensors_of(each: Any) -> list[torch.Tensor]:
    found: list[Any] = []
    if issubclass(type(each), torch.nn.Module):  # whose own methods a remote module refuses
        for members in (torch.nn.Module.named_parameters, torch.nn.Module.named_buffers):
            found += [tensor for _, tensor in members(each, recurse=False)]
    elif issubclass(type(each), torch.optim.Optimizer):
        for group in vars(each).get("param_groups", ()):
            found += group["params"]
        for entry in vars(each).get("state", {}).values():
            found += entry.values() if isinstance(entry, dict) else ()
    return [value for value in found if isinstance(value, torch.Tensor)]
