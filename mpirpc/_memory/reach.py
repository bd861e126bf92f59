"""Tells whether anything but some known objects can still reach a tensor's or an array's memory.

A result that nothing else can reach may be sent from where it lies. Any other must be copied first.

The method is that of a garbage collector. An object is *private* if its reference count equals the
references to it from the known objects, and from other private ones. Memory is private if every
tensor on its storage is. Whatever this file cannot account for, such as a cycle or an autograd
graph, counts as shared, which only costs a copy.
"""

from __future__ import annotations

import gc
import itertools
import sys
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from mpirpc._memory._torch_private import base_of, storage_users, tensor_users
from mpirpc._memory.kinds import are_plain
from mpirpc._memory.pool import Exported, StoragePool

ATOMS = frozenset((type(None), bool, int, float, complex, str, bytes))
_ENDS = (torch.Tensor, torch.UntypedStorage, type)  # the walk does not look into these
_MOST_OBJECTS = 100_000  # beyond this, a copy is likely to cost less than the search


def _references(objects: dict[int, Any], key: int) -> int:
    return sys.getrefcount(objects[key])


def _torchs_own_references() -> tuple[int, int]:
    """Return how often torch refers to the Python object of a view's base, and of its storage."""
    view = torch.empty(2, device="cpu")[1:]
    objects = {0: base_of(view), 1: view.untyped_storage(), 2: object()}
    return _references(objects, 0) - _references(objects, 2), (
        _references(objects, 1) - _references(objects, 2)
    )


def _references_of_variables() -> tuple[int, int]:
    """Return what `sys.getrefcount` gives inside a function, for an object held by one variable.

    The first count is for a local variable. The second is for an argument that the function's
    caller holds in a variable.
    """

    def counts(passed: object) -> tuple[int, int]:
        own = object()
        return sys.getrefcount(own), sys.getrefcount(passed)

    variable = object()
    return counts(variable)


# These differ between versions of Python and torch, so they are measured.
_OURS = _references({0: object()}, 0)
_OF_BASE, _OF_STORAGE = _torchs_own_references()
_OF_LOCAL, _OF_PASSED = _references_of_variables()


class Reach:
    """What is private to the `known` objects, as things stand when it is made.

    Any variable that refers to an object makes it shared, the caller's own too. So the methods take
    the ids of objects, and not the objects.

    `held` saves walking an object whose references the caller can list. It has one item for each
    such reference, and is emptied.
    """

    def __init__(self, known: list[Any], pool: StoragePool, held: list[Any] | None = None) -> None:
        self._pool = pool
        self._objects = dict(zip(map(id, known), known, strict=True))  # all that have been met
        self._counts: dict[int, int] = defaultdict(int)  # the references from private objects
        queue = list(self._objects)
        if held:
            met = self._meet(held)
            held.clear()
            queue += filter(self._leads_on, met)
        for key in queue:
            queue += filter(self._leads_on, self._meet(gc.get_referents(self._objects[key])))
            if len(self._objects) > _MOST_OBJECTS:
                break
        self._on_storage = self._tensors_by_storage()

    def _leads_on(self, key: int) -> bool:
        return not issubclass(type(self._objects[key]), _ENDS) and self.is_private(key)

    def _meet(self, children: list[Any]) -> set[int]:
        """Count one reference to each of these objects. Return their ids."""
        if ATOMS.issuperset(map(type, children)):
            return set()
        children = [child for child in children if type(child) not in ATOMS]
        self._objects.update(zip(map(id, children), children, strict=True))
        for key in map(id, children):
            self._counts[key] += 1
        return {*map(id, children)}

    def is_private(self, key: int, also_known: int = 0) -> bool:
        """Whether an object is private, given so many more references that are accounted for."""
        if key not in self._objects:
            return False
        return _references(self._objects, key) - _OURS == self._counts[key] + also_known

    def _tensors_by_storage(self) -> dict[int, dict[int, int]]:
        """For each storage, return the ids of its known tensors, each with its number of views."""
        found: dict[int, dict[int, int]] = defaultdict(lambda: defaultdict(int))
        for each in list(self._objects.values()):
            if type(each) is torch.Tensor and each.layout is torch.strided:
                try:
                    storage = each.untyped_storage()
                except RuntimeError:  # it only wraps other tensors
                    continue
                self._objects[id(storage)] = storage
                found[id(storage)].setdefault(id(each), 0)
                if (base := base_of(each)) is not None:
                    self._objects[id(base)] = base
                    found[id(storage)][id(base)] += 1
        return found

    def is_private_storage(self, key: int) -> bool:
        if not (tensors := self._on_storage.get(key)):
            return False
        objects = self._objects
        return (
            storage_users(objects[key]) == 1 + len(tensors)
            and self.is_private(key, _OF_STORAGE + self._pool.keeps(key))
            # Other memory belongs to NumPy, to a file or to other processes.
            and objects[key].resizable()
            and not (objects[key].device.type == "cpu" and objects[key].is_shared())
            and all(
                tensor_users(objects[at]) == 1 + views and self.is_private(at, views and _OF_BASE)
                for at, views in tensors.items()
            )
        )

    def are_private_storages(self, keys: Iterable[int]) -> bool:
        return all(map(self.is_private_storage, keys))

    def is_private_array(self, key: int) -> bool:
        """Whether an object is a NumPy array whose memory is private."""
        objects = self._objects
        for depth in itertools.count():
            # The collector does not see an array's reference to its base.
            if not self.is_private(key, also_known=min(depth, 1)):
                break
            if type(objects[key]) is Exported:  # a buffer that has come by RPC
                return True
            if not isinstance(objects[key], np.ndarray):
                break
            if objects[key].base is None:
                return bool(objects[key].flags.owndata)
            objects[id(objects[key].base)] = objects[key].base
            key = id(objects[key].base)
        return False


def is_lone_tensor(tensor: torch.Tensor, arguments: Any, pool: StoragePool) -> bool:
    """`Reach` for the commonest result, in a tenth of the time: a CPU tensor that is no view.

    Return True if nothing can reach the tensor's memory except through these two parameters. The
    caller must hold each of them in exactly one variable. False may be wrong, as with `Reach`.
    """
    if type(arguments) is not tuple or tensor.__dict__ or not are_plain((tensor,)):
        return False
    in_arguments = [*map(id, arguments)].count(id(tensor))
    storage = tensor.untyped_storage()
    return (
        sys.getrefcount(tensor) == _OF_PASSED + in_arguments
        and (not in_arguments or sys.getrefcount(arguments) == _OF_PASSED)
        and tensor_users(tensor) == 1
        and storage_users(storage) == 2
        and sys.getrefcount(storage) == _OF_LOCAL + _OF_STORAGE + pool.keeps(id(storage))
        and storage.resizable()
        and not storage.is_shared()
    )
