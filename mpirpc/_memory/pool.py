"""Reuses the memory of large messages, since page faults on fresh memory cost more than the copy.

A received tensor belongs to the program, which never gives it back. So the pool keeps a reference
to each storage that it hands out, and hands the storage out again once that reference is the only
one left. A weak reference or a finalizer on the tensor would not do, since views outlive their
tensor.

Any thread may use a pool. `_lock` guards its table.
"""

from __future__ import annotations

import ctypes
import mmap
import sys
import threading
from collections import deque

import numpy as np
import torch

from mpirpc._memory._torch_private import storage_users

_SMALLEST = 1 << 16  # below this size, the allocator reuses memory by itself
_SEARCHED = 16  # how many storages of one size a `take` looks at
_HUGE_PAGE = 2 << 20

_madvise = ctypes.PyDLL(None).madvise  # PyDLL keeps the GIL, which a result's copy relies on


class StoragePool:
    """Keeps track of up to `capacity` bytes of storages, whether they are in use or not."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._lock = threading.RLock()
        self._by_size: dict[int, deque[torch.UntypedStorage]] = {}  # least recently used first
        self._ids: set[int] = set()  # of those storages
        self.size = 0
        # What the counts of a storage are when only the pool refers to it. They are measured, since
        # they differ between versions of Python and torch.
        self._unused = _references(deque([torch.UntypedStorage(1)]), 0)

    def take(self, size: int) -> torch.UntypedStorage:
        """Return an ordinary CPU storage of exactly this size, with arbitrary content.

        Raises MemoryError if there is no room, even after the pool has let go of all that it keeps.
        """
        if not _SMALLEST <= size <= self._capacity:
            return self._allocate(size)
        with self._lock:
            storage = self._reclaim(size) or self._allocate(size)
            kept = self._by_size.pop(size, None) or deque()
            kept.append(storage)
            self._ids.add(id(storage))
            self._by_size[size] = kept
            self.size += size
            while self.size > self._capacity:
                self._forget_oldest()
            return storage

    def keeps(self, storage_id: int) -> bool:
        """Whether the pool refers to the storage that has this `id`."""
        return storage_id in self._ids

    def take_array(self, size: int) -> np.ndarray:
        return array_on(self.take(size))

    def _allocate(self, size: int) -> torch.UntypedStorage:
        """Allocate a new storage. If that fails, empty the pool and try again."""
        while True:
            try:
                return _allocate(size)
            except RuntimeError as error:  # torch raises no MemoryError
                with self._lock:
                    if not self._by_size:
                        raise MemoryError(f"cannot allocate {size:,} bytes") from error
                    self._by_size.clear()
                    self._ids.clear()
                    self.size = 0

    def _reclaim(self, size: int) -> torch.UntypedStorage | None:
        """Take an unused storage of this size out of the table, or return None if there is none."""
        if (kept := self._by_size.get(size)) is None:
            return None
        for index in range(min(len(kept), _SEARCHED)):
            if _references(kept, index) == self._unused:
                storage = kept[index]
                del kept[index]
                self._ids.discard(id(storage))
                self.size -= size
                if not kept:
                    del self._by_size[size]
                # Its last user may have resized it, or shared it with NumPy or another process.
                intact = storage.nbytes() == size and storage.resizable()
                return storage if intact and not storage.is_shared() else None
        kept.rotate(-_SEARCHED)
        return None

    def _forget_oldest(self) -> None:
        size, kept = next(iter(self._by_size.items()))
        self._ids.discard(id(kept.popleft()))
        self.size -= size
        if not kept:
            del self._by_size[size]

    def clear(self) -> None:
        """Let go of every storage, and keep none from now on."""
        with self._lock:
            self._by_size.clear()
            self._ids.clear()
            self.size = self._capacity = 0


def _allocate(size: int) -> torch.UntypedStorage:
    # Page faults and MPI's copy between processes both cost by the page.
    ask_for_huge_pages(storage := torch.UntypedStorage(size))
    return storage


def ask_for_huge_pages(storage: torch.UntypedStorage) -> None:
    """Ask Linux for huge pages, as NumPy does, for a CPU storage that has yet to be written."""
    if (size := storage.nbytes()) >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -storage.data_ptr() % mmap.PAGESIZE
        start, length = storage.data_ptr() + skipped, size - skipped
        _madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


class Exported:
    """Shows a storage to NumPy, which keeps this object alive as the array's base."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage = storage
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (storage.nbytes(),),
            "data": (storage.data_ptr(), False),
        }


def array_on(storage: torch.UntypedStorage) -> np.ndarray:
    """Return the storage's bytes as an array that keeps the storage alive.

    `Tensor.numpy` would make the storage unresizable for good.
    """
    return np.asarray(Exported(storage))


def _references(kept: deque[torch.UntypedStorage], index: int) -> tuple[int, int]:
    """Return a storage's reference counts in C++ and in Python."""
    return storage_users(kept[index]), sys.getrefcount(kept[index])
