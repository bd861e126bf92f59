"""Makes a result a constant, if its caller asked for it with gradients off.

A handler runs in its own grad mode, whatever its caller's is, so its result may have a graph. If
the result is sent, the graph is cut off as it is pickled. If it stays on its rank, as the value of
an RRef does, `Detached` cuts it off. A leaf, such as a parameter, is the program's own tensor and
stays as it is on its owner.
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
_DEEPEST = 100  # levels of containers that are searched


class Contextless(enum.Enum):
    """Given to the pickler in place of a context, to say what becomes of tensors that require grad.

    With None in place of all these, they arrive as new leaves.
    """

    CONSTANT = enum.auto()  # they arrive as constants
    ARGUMENTS = enum.auto()  # `call_graphs.py` links them, as the inputs of a call
    RESULT = enum.auto()  # or as its outputs
    STRANDED = enum.auto()  # a backward pass that reaches a computed one raises


class Detached:
    """Detaches the computed tensors in a value, without changing the original.

    `value` is the result. Lists, tuples, dicts, dataclasses and namespaces on the way to such a
    tensor are copied. An object of any other kind may be shared, so it is never copied, and
    `has_hidden` says whether one of those still holds a computed tensor. Unless it `keeps_leaves`,
    leaves other than parameters are detached too.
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
            self._kept.append(value)  # keep it alive, so that no other object gets its id
            self._seen[id(value)] = value  # what a cycle back to it will find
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
    """Return (key, part) for each part of a value that may hold a tensor."""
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
