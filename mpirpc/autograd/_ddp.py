"""Finds DDP's parameters. Its hooks are in C++, where a leaf does not show them.

torch keeps no list of DDP modules, and a search of the heap is too slow for every pass. But each
object refers to its class. So a hook notes the modules that are built, and the heap is searched
only when the classes have more references than those explain, as after unpickling one.
"""

from __future__ import annotations

import gc
import sys
import weakref

import torch
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel


class Finder:
    """One thread at a time may ask."""

    def __init__(self) -> None:
        self._known: weakref.WeakKeyDictionary[torch.nn.Module, set[int]]
        self._known = weakref.WeakKeyDictionary()
        self._other_references = -1
        self._hook: object = None

    def parameter_ids(self) -> list[set[int]]:
        """Those of each DDP module that exists."""
        self._hook = self._hook or register_module_module_registration_hook(self._on_child)
        classes: list[type] = [DistributedDataParallel]
        for at, _ in enumerate(classes):
            classes += classes[at].__subclasses__()
        references = sum(map(sys.getrefcount, classes))
        if references == self._other_references and not self._known:
            return []
        if references - len(self._known) > self._other_references:
            for found in gc.get_referrers(*classes):
                if type(found) in classes:
                    is_built = "_modules" in vars(found)
                    self._known[found] = set(map(id, found.parameters() if is_built else ()))
        self._other_references = references - len(self._known)
        return list(self._known.copy().values())

    def _on_child(self, parent: torch.nn.Module, _: str, child: torch.nn.Module | None) -> None:
        if isinstance(parent, DistributedDataParallel) and child is not None:
            self._known[parent] = self._known.get(parent, set()).union(map(id, child.parameters()))
