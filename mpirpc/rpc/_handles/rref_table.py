"""This rank's RRefs: the values that it owns, and the counts that keep others' alive.

`_lock` guards the counts and the values. A handle's finalizer can fire inside any lock, so it only
appends to `dropped`. Values die outside the lock, since their finalizers are users' code.
"""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from mpirpc._memory.gpu.streams import Fence
from mpirpc._protocol.ownership import Ownership
from mpirpc.rpc._handles.failure import Failure
from mpirpc.rpc._threads.events import Latch

CREATOR_SHIFT = 48
_BATCH = 32  # releases that are worth a message, however soon after the last


class OwnedValue(Latch):
    """Where an owner keeps a value. It can exist before the call that fills it has arrived."""

    __slots__ = ("callbacks", "failure", "fence", "is_constant", "is_promised", "value")

    def __init__(self) -> None:
        super().__init__()
        self.value: Any = None
        self.failure: Failure | None = None
        self.is_constant = False  # asked for with gradients off, yet it holds computed tensors
        self.is_promised = False  # that call has arrived
        self.callbacks: tuple[Callable[[], object], ...] = ()
        self.fence: Fence | None = None  # if the GPU was in use when the value was made

    def admit(self) -> None:
        """Let this thread's streams use the value, which a handler may have moved to a GPU."""
        if self.fence is None:
            self.fence = Fence(is_fresh=False)
        self.fence.admit(self.value)


class RRefTable:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._lock = threading.RLock()
        self._ids = itertools.count(rank << CREATOR_SHIFT)
        self._values: dict[int, OwnedValue] = {}
        self._released: deque[int] = deque()
        self.counts = Ownership(rank)
        self.dropped: deque[int] = deque()
        self._is_open = True
        self.handles = 0  # made, less those that `collect` has seen dropped

    def create(self, owner: int) -> tuple[int, OwnedValue | None]:
        """Count the first handle of a new RRef."""
        with self._lock:
            rref_id = next(self._ids)
            self.counts.create(rref_id, owner)
            self.handles += 1
            return rref_id, self._owned(rref_id) if owner == self._rank else None

    def receive(self, rref_id: int, owner: int, sender: int) -> OwnedValue | None:
        """Count a handle for a copy that arrived."""
        with self._lock:
            self.counts.receive(rref_id, owner, sender)
            self.handles += 1
            return self._owned(rref_id) if owner == self._rank else None

    def promise(self, rref_id: int, creator: int) -> OwnedValue:
        """The place for the result of a `remote` call that has arrived."""
        with self._lock:
            is_reachable = self.counts.creation_arrived(rref_id, creator)
            owned = self._owned(rref_id) if is_reachable else OwnedValue()
            owned.is_promised = True
            return owned

    def _owned(self, rref_id: int) -> OwnedValue:
        owned = self._values.get(rref_id)
        if owned is None:
            owned = self._values[rref_id] = OwnedValue()
        return owned

    def lend(self, rref_ids: Iterable[int]) -> None:
        with self._lock:
            for rref_id in rref_ids if self._is_open else ():
                self.counts.lend(rref_id)

    def fill(self, owned: OwnedValue, value: Any, failure: Failure | None) -> None:
        with self._lock:
            owned.value, owned.failure = value, failure
            callbacks, owned.callbacks = owned.callbacks, ()
            owned.set()
        for callback in callbacks:
            callback()

    def when_filled(self, owned: OwnedValue, callback: Callable[[], object]) -> None:
        with self._lock:
            if not owned.done:
                owned.callbacks += (callback,)
                return
        callback()

    def released(self, rref_ids: list[int]) -> None:
        """Take note of copies that a peer has released, or that never left, for `collect`."""
        self._released.extend(rref_ids)

    @property
    def has_garbage(self) -> bool:
        return bool(self.dropped or self._released or self.counts.releases)

    @property
    def has_much_garbage(self) -> bool:
        return len(self.dropped) + len(self._released) >= _BATCH

    def collect(self) -> tuple[dict[int, list[int]], list[OwnedValue]]:
        """Count what was dropped and released. Returns releases to send, and values to let go."""
        freed = []
        with self._lock:
            rref_ids = [self.dropped.popleft() for _ in range(len(self.dropped))]
            self.handles -= len(rref_ids)
            rref_ids += [self._released.popleft() for _ in range(len(self._released))]
            for rref_id in rref_ids if self._is_open else ():
                if self.counts.release(rref_id):
                    freed.append(self._values.pop(rref_id))
            return self.counts.take_releases(), freed

    def close(self, failure: Failure) -> None:
        """Drop every value, and fail whoever waits for one."""
        with self._lock:
            values, self._values = self._values, {}
            self.counts = Ownership(self._rank)
            self._is_open = False
        for owned in values.values():
            self.fill(owned, None, failure)
