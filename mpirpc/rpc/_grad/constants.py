"""Makes a result a constant, if its caller asked for it with gradients off.

A handler runs in its own grad mode, whatever its caller's is, so its result may have a graph. If
the result is sent, the graph is cut off as it is pickled. If it stays on its rank, as the value of
an RRef does, `Detached` cuts it off. A leaf, such as a parameter, is the program's own tensor and
stays as it is on its owner.

An RRef in such a result is marked, and whatever is later fetched through it is a constant too. The
mark is on that handle and on its copies, not on the value, which its maker may go on to train with.
"""

from __future__ import annotations

import copy
import dataclasses
import enum
import gc
import types
from collections import defaultdict
from typing import Any

import torch

from mpirpc.errors import MpirpcError

_ATOMS = frozenset((type(None), bool, int, float, complex, str, bytes))
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, types.FrameType)
_TRAINED = (torch.nn.Module, torch.optim.Optimizer)


class Contextless(enum.Enum):
    """Given to the pickler in place of a context, to say what becomes of tensors that require grad.

    With None in place of all these, they arrive as new leaves.
    """

    CONSTANT = enum.auto()  # they arrive as constants
    ARGUMENTS = enum.auto()  # `call_graphs.py` links them, as the inputs of a call
    RESULT = enum.auto()  # or as its outputs
    STRANDED = enum.auto()  # a backward pass that reaches a computed one raises


def stays_trainable(value: object) -> bool:
    """Whether an RRef to this value is the same in any grad mode, as one to a parameter is."""
    if isinstance(value, torch.Tensor):
        return value.grad_fn is None
    return isinstance(value, _TRAINED) or _is_ours(value)


def _is_ours(value: object) -> bool:
    return type(value).__module__.partition(".")[0] == "mpirpc"


class Detached:
    """Detaches the computed tensors in a value, without changing the original.

    `value` is the result. Only what lies on the way to such a tensor is copied, so a value that has
    none is returned itself.

    Args:
        value: Any object.
        copies_objects: Otherwise only lists, tuples, dicts, dataclasses and namespaces are copied,
            and `has_hidden` says whether some other object holds a computed tensor. Modules and
            optimizers are never copied.
        keeps_leaves: Otherwise leaves other than parameters are detached too.
        marks_rrefs: The RRefs in those five kinds of container are replaced by marked handles.

    Raises:
        MpirpcError: An object that holds a computed tensor cannot be copied.
    """

    def __init__(
        self,
        value: object,
        copies_objects: bool = False,
        keeps_leaves: bool = True,
        marks_rrefs: bool = True,
    ) -> None:
        self.has_hidden = False
        self._copies_objects, self._keeps_leaves = copies_objects, keeps_leaves
        self._found: dict[int, Any] = {id(value): value}  # all that the value refers to, by id
        self._holders: dict[int, list[object]] = defaultdict(list)  # by the id of what they hold
        tensors, rrefs = self._walk(value)
        replaced = {id(tensor): tensor.detach() for tensor in tensors}
        stale = self._behind(tensors, copies_objects)
        if marks_rrefs and rrefs:
            replaced.update({id(rref): rref._as_constant() for rref in rrefs})
            stale |= self._behind(rrefs, False)
        self.value: Any = replaced.get(id(value), value)
        if id(value) in stale:
            # `deepcopy` takes what is in its memo as copied already, and so copies only the rest.
            memo = {key: each for key, each in self._found.items() if key not in stale}
            self.value = _deep_copy(value, memo | replaced)

    def _walk(self, value: object) -> tuple[list[torch.Tensor], list[Any]]:
        """Return the tensors to detach, and the RRefs to mark."""
        tensors, rrefs, queue = [], [], [value]
        for each in queue:
            if isinstance(each, torch.Tensor):
                is_kept = self._keeps_leaves or isinstance(each, torch.nn.Parameter)
                if each.grad_fn is not None or (each.requires_grad and not is_kept):
                    tensors.append(each)
            elif hasattr(type(each), "_as_constant"):
                if each._may_have_graph():  # type: ignore[attr-defined]
                    rrefs.append(each)
            else:
                for part in self._parts(each):
                    if type(part) not in _ATOMS:
                        self._holders[id(part)].append(each)
                        if id(part) not in self._found:
                            self._found[id(part)] = part
                            queue.append(part)
        return tensors, rrefs

    def _parts(self, value: object) -> list[object]:
        if isinstance(value, _CODE) or (self._copies_objects and isinstance(value, _TRAINED)):
            return []
        if _is_ours(value) and not _is_record(value):  # it may lead to the agent
            return []
        parts = gc.get_referents(value)
        return [] if _ATOMS.issuperset(map(type, parts)) else parts

    def _behind(self, ends: list[Any], through_objects: bool) -> set[int]:
        """Return the ids of the objects that must be copied for these to be replaced."""
        stale, queue = set(), [*ends]
        for each in queue:
            for holder in self._holders.get(id(each), ()):
                if not (through_objects or _is_record(holder)):
                    self.has_hidden |= isinstance(ends[0], torch.Tensor)
                elif id(holder) not in stale:
                    stale.add(id(holder))
                    queue.append(holder)
        return stale


def _is_record(value: object) -> bool:
    is_container = isinstance(value, list | tuple | dict | types.SimpleNamespace)
    return is_container or dataclasses.is_dataclass(value)


def _deep_copy(value: object, memo: dict[int, Any]) -> object:
    try:
        return copy.deepcopy(value, memo)
    except Exception as error:
        raise MpirpcError(
            f"this {type(value).__name__} was asked for with gradients off, but holds a tensor "
            f"with a graph, and cannot be copied without it: {error}. detach() that tensor, or "
            "use local_value() for the object as it is."
        ) from error
