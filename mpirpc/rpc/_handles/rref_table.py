"""This rank's RRefs: the values that it owns, and its counts of the handles that it holds.

`_protocol/ownership.py` has the rules for counting. This file adds the values, and makes it safe
for threads.

On its owner, a value is kept alive by its handles there, and by the table only while another rank
or a message has a copy of the RRef. So an object that holds an RRef to itself is a cycle like any
other, which Python's collector frees.

`_lock` guards the counts and the values. A handle's finalizer can run at any moment, even while its
thread holds that lock or another. So it only appends to `dropped`, and `collect` does
the counting later. Dead values are let go outside the lock, since their finalizers are users' code.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from mpirpc._memory.gpu.notes import Census
from mpirpc._memory.gpu.streams import Fence
from mpirpc._protocol.ownership import Ownership
from mpirpc.rpc._handles.failure import Failure
from mpirpc.rpc._threads.events import Latch

CREATOR_SHIFT = 48  # an RRef's id is its creator's rank, shifted by this, plus a serial number
FROM_PUT = 1 << 47  # this bit of the id is set if `put` has made the value
_BATCH = 32  # this many releases are worth a message, however soon after the last one


class OwnedValue(Latch):
    """Where an owner keeps an RRef's value. It is a latch that is set once the value is made.

    It may exist before the `remote` call that fills it has arrived, since a copy of the RRef can
    come first by way of another rank.
    """

    __slots__ = (
        "__weakref__",
        "callbacks",
        "census",
        "copies",
        "failure",
        "fence",
        "id",
        "is_constant",
        "is_promised",
        "is_stranded",
        "value",
    )

    def __init__(self, rref_id: int) -> None:
        super().__init__()
        self.id = rref_id
        self.copies = 0  # of its RRef, that the owner has given out and that are not yet released
        self.value: Any = None
        self.failure: Failure | None = None
        # The value was asked for with gradients off, but holds computed tensors that could not be
        # detached in place. Each fetch must then cut their graphs off.
        self.is_constant = False
        self.is_stranded = False  # it depends on copies of this rank's tensors that require grad
        self.is_promised = False  # the `remote` call has arrived
        self.callbacks: tuple[Callable[[], object], ...] = ()
        self.fence: Fence | None = None  # if the GPU was in use when the value was made
        self.census: Census | None = None  # from this rank's next NCCL collective on

    def admit(self) -> None:
        """Make this thread's GPU streams wait for the work that made the value.

        A value made before the GPU was in use has no fence, but a handler may have moved it to a
        GPU since.
        """
        if self.fence is None:
            self.fence = Fence(is_fresh=False)
        if self.census is not None:
            self.census.is_stale = True
        self.fence.admit(self.value)


class RRefTable:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._lock = threading.RLock()
        self._ids = itertools.count(rank << CREATOR_SHIFT)
        self._values: dict[int, weakref.ref[OwnedValue]] = {}
        self._lent: dict[int, OwnedValue] = {}  # those that have `copies`
        # Those with callbacks. Such a callback may hold the only handle, in a collectable cycle.
        self._awaited: dict[int, OwnedValue] = {}
        self._released: deque[int] = deque()  # from other ranks, until `collect`
        self.counts = Ownership(rank)
        # For each handle that has died here, until `collect`: its id or, on the owner, its value.
        self.dropped: deque[int | OwnedValue] = deque()
        self._is_open = True
        self.handles = 0  # the handles made, minus those that `collect` has found dropped

    def create(self, owner: int, mark: int = 0) -> tuple[int, OwnedValue | None]:
        """Count the first handle of a new RRef. Return its id, and its place if it is owned
        here. `mark` is added to the id."""
        with self._lock:
            rref_id = next(self._ids) | mark
            self.counts.create(rref_id, owner)
            self.handles += 1
            return rref_id, self._owned(rref_id) if owner == self._rank else None

    def receive(self, rref_id: int, owner: int, sender: int) -> OwnedValue | None:
        """Count a handle for a copy that has arrived. Return its place if it is owned here."""
        with self._lock:
            self.counts.receive(rref_id, owner, sender)
            self.handles += 1
            return self._owned(rref_id) if owner == self._rank else None

    def promise(self, rref_id: int, creator: int) -> OwnedValue:
        """Return the place for the result of a `remote` call that has just arrived."""
        with self._lock:
            is_reachable = self.counts.creation_arrived(rref_id, creator)
            owned = self._owned(rref_id) if is_reachable else OwnedValue(rref_id)
            owned.is_promised = True
            if creator != self._rank:
                self._lent[rref_id], owned.copies = owned, owned.copies + 1
            return owned

    def _owned(self, rref_id: int) -> OwnedValue:
        reference = self._values.get(rref_id)
        if reference is None or (owned := reference()) is None:
            self._values[rref_id] = weakref.ref(owned := OwnedValue(rref_id))
        return owned

    def lend(self, rref_ids: Iterable[int]) -> None:
        """Count the copies that are leaving in a message."""
        with self._lock:
            if self._is_open:
                for rref_id in rref_ids:
                    self.counts.lend(rref_id)
                    if rref_id in self._values:
                        self._lent[rref_id] = owned = self._owned(rref_id)
                        owned.copies += 1

    def fill(self, owned: OwnedValue, value: Any, failure: Failure | None) -> None:
        with self._lock:
            owned.value, owned.failure = value, failure
            callbacks, owned.callbacks = owned.callbacks, ()
            if callbacks:
                self._awaited.pop(owned.id, None)
            owned.set()
        for callback in callbacks:
            callback()

    def when_filled(self, owned: OwnedValue, callback: Callable[[], object]) -> None:
        with self._lock:
            if not owned.done:
                owned.callbacks += (callback,)
                self._awaited[owned.id] = owned
                return
        callback()

    def made_values(self) -> list[OwnedValue]:
        """Return the values that this rank owns and has made."""
        values = [reference() for reference in self._values.copy().values()]
        return [owned for owned in values if owned is not None and owned.done]

    def lose(self, rank: int, failure: Failure) -> None:
        """Fail the values that a lost rank's `remote` calls were to make, if those never came."""
        with self._lock:
            values = [it() for at, it in self._values.items() if at >> CREATOR_SHIFT == rank]
        for owned in filter(None, values):
            if not owned.is_promised:
                self.fill(owned, None, failure)

    def released(self, rref_ids: list[int]) -> None:
        """Note copies that a peer has released, or whose message never left, for `collect`."""
        self._released.extend(rref_ids)

    @property
    def has_garbage(self) -> bool:
        return bool(self.dropped or self._released or self.counts.releases)

    @property
    def has_much_garbage(self) -> bool:
        return len(self.dropped) + len(self._released) >= _BATCH

    def collect(self) -> tuple[dict[int, list[int]], list[OwnedValue]]:
        """Count down for each handle dropped and each copy released since the last time.

        Return the releases to send, by rank, and the values that may have died.
        """
        freed = []
        with self._lock:
            dropped = [self.dropped.popleft() for _ in range(len(self.dropped))]
            self.handles -= len(dropped)
            released = [self._released.popleft() for _ in range(len(self._released))]
            for rref_id in released if self._is_open else ():
                if (owned := self._lent.get(rref_id)) is not None:
                    owned.copies -= 1
                    if not owned.copies:
                        freed.append(self._lent.pop(rref_id))
            for each in (*dropped, *released) if self._is_open else ():
                if self.counts.release(rref_id := each if isinstance(each, int) else each.id):
                    del self._values[rref_id]
                    if not isinstance(each, int):
                        freed.append(each)
            return self.counts.take_releases(), freed

    def close(self, failure: Failure) -> None:
        """Drop every value, and fail whoever waits for one."""
        with self._lock:
            values = [reference() for reference in self._values.values()]
            self._values, self._lent = {}, {}
            self.counts = Ownership(self._rank)
            self._is_open = False
        for owned in filter(None, values):
            self.fill(owned, None, failure)
