"""What a caller asked for with gradients off, which must be a constant to it.

A handler keeps its own grad mode, so its result may have a graph. That is cut off here, or when the
result is pickled. A leaf is the program's own, and stays as it is on its owner.
"""

from __future__ import annotations

import copy
import dataclasses
import enum
import gc
import types
from typing import Any

import torch

_ATOMS = frozenset((type(None), bool, int, float, complex, str, bytes))
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, types.FrameType)
_DEEPEST = 100


class Unlinked(enum.Enum):
    """In place of a context, what becomes of a result's tensors that require grad."""

    CONSTANT = enum.auto()  # they arrive as constants
    REFUSED = enum.auto()  # those that are no leaves fail a backward pass that reaches them


class Detached:
    """`value` is the given one, with its computed tensors detached, in copies of their containers.

    An object of another kind may be shared, so it is never copied. `has_hidden` says whether one
    still holds a computed tensor.
    """

    def __init__(self, value: object, keeps_leaves: bool = True) -> None:
        self._keeps_leaves = keeps_leaves
        self.has_hidden = False
        self._kept: list[object] = []
        self._seen: dict[int, Any] = {}
        self.value = self._detach(value, 0)

    def _detach(self, value: Any, depth: int) -> Any:
        if type(value) in _ATOMS or isinstance(value, _CODE) or depth > _DEEPEST:
            return value
        if id(value) not in self._seen:
            self._kept.append(value)  # so that its id stays its own
            self._seen[id(value)] = value  # for a cycle
            self._seen[id(value)] = self._rebuild(value, depth + 1)
        return self._seen[id(value)]

    def _rebuild(self, value: Any, depth: int) -> Any:
        if isinstance(value, torch.Tensor):
            is_kept = self._keeps_leaves or isinstance(value, torch.nn.Parameter)
            return (
                value.detach() if value.grad_fn or (value.requires_grad and not is_kept) else value
            )
        changes = {
            key: new for key, old in _parts(value) if (new := self._detach(old, depth)) is not old
        }
        if not changes:
            return value
        if isinstance(value, tuple):
            items = [changes.get(at, item) for at, item in enumerate(value)]
            return value._make(items) if hasattr(value, "_make") else type(value)(items)
        is_record = dataclasses.is_dataclass(value) or type(value) is types.SimpleNamespace
        if not (is_record or isinstance(value, list | dict)):
            self.has_hidden = True
            return value
        result = copy.copy(value)
        for key, new in changes.items():
            if isinstance(result, list | dict):
                result[key] = new
            else:
                object.__setattr__(result, key, new)
        return result


def _parts(value: Any) -> Any:
    if isinstance(value, dict):
        return () if _ATOMS.issuperset(map(type, value.values())) else list(value.items())
    if isinstance(value, list | tuple):
        return () if _ATOMS.issuperset(map(type, value)) else list(enumerate(value))
    if dataclasses.is_dataclass(value):
        return [(it.name, getattr(value, it.name, None)) for it in dataclasses.fields(value)]
    if type(value).__module__.startswith("mpirpc"):  # such as an RRef, which leads to the agent
        return ()
    if type(value) is types.SimpleNamespace:
        return list(vars(value).items())
    return list(enumerate(gc.get_referents(value)))
