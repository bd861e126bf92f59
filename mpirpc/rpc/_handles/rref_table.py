"""This rank's RRefs: the values that it owns, and the counts that keep others' alive.

`_lock` guards the counts and the cells. A handle's finalizer can fire inside any lock, so it only
appends to `dropped`. Values die outside the lock, since their finalizers are users' code.
"""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from mpirpc._protocol.ownership import Ownership
from mpirpc.rpc._handles.failure import Failure
from mpirpc.rpc._threads.events import Latch

CREATOR_SHIFT = 48


class Cell(Latch):
    """Where an owner keeps a value. It can exist before the call that fills it has arrived."""

    __slots__ = ("callbacks", "failure", "is_promised", "value")

    def __init__(self) -> None:
        super().__init__()
        self.value: Any = None
        self.failure: Failure | None = None
        self.is_promised = False  # that call has arrived
        self.callbacks: tuple[Callable[[], object], ...] = ()


class References:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._lock = threading.RLock()
        self._ids = itertools.count(rank << CREATOR_SHIFT)
        self._cells: dict[int, Cell] = {}
        self._released: deque[list[int]] = deque()
        self.counts = Ownership(rank)
        self.dropped: deque[int] = deque()
        self._is_open = True
        self.handles = 0  # made, less those that `collect` has seen dropped

    def create(self, owner: int) -> tuple[int, Cell | None]:
        """Count the first handle of a new RRef."""
        with self._lock:
            rref_id = next(self._ids)
            self.counts.create(rref_id, owner)
            self.handles += 1
            return rref_id, self._cell(rref_id) if owner == self._rank else None

    def withdraw(self, rref_id: int) -> None:
        """The call that was to make this RRef's value was never sent."""
        with self._lock:
            self.counts.withdraw(rref_id)

    def receive(self, rref_id: int, owner: int, sender: int) -> Cell | None:
        """Count a handle for a copy that arrived."""
        with self._lock:
            self.counts.receive(rref_id, owner, sender)
            self.handles += 1
            return self._cell(rref_id) if owner == self._rank else None

    def promise(self, rref_id: int, creator: int) -> Cell:
        """The cell for a `remote` call that has arrived."""
        with self._lock:
            self.counts.creation_arrived(rref_id, creator)
            cell = self._cell(rref_id)
            cell.is_promised = True
            return cell

    def _cell(self, rref_id: int) -> Cell:
        cell = self._cells.get(rref_id)
        if cell is None:
            cell = self._cells[rref_id] = Cell()
        return cell

    def lend(self, rrefs: Iterable[tuple[int, int]]) -> None:
        with self._lock:
            for rref_id, _ in rrefs if self._is_open else ():
                self.counts.lend(rref_id)

    def fill(self, cell: Cell, value: Any, failure: Failure | None) -> None:
        with self._lock:
            cell.value, cell.failure = value, failure
            callbacks, cell.callbacks = cell.callbacks, ()
            cell.set()
        for callback in callbacks:
            callback()

    def when_filled(self, cell: Cell, callback: Callable[[], object]) -> None:
        with self._lock:
            if not cell.done:
                cell.callbacks += (callback,)
                return
        callback()

    def released(self, rref_ids: list[int]) -> None:
        """Take note of a peer's releases, for `collect`."""
        self._released.append(rref_ids)

    @property
    def has_garbage(self) -> bool:
        return bool(self.dropped or self._released or self.counts.releases)

    def collect(self) -> tuple[dict[int, list[int]], list[Cell]]:
        """Count what was dropped and released. Returns releases to send, and cells to let go."""
        freed = []
        with self._lock:
            rref_ids = [self.dropped.popleft() for _ in range(len(self.dropped))]
            self.handles -= len(rref_ids)
            while self._released:
                rref_ids += self._released.popleft()
            for rref_id in rref_ids if self._is_open else ():
                if self.counts.release(rref_id):
                    freed.append(self._cells.pop(rref_id))
            return self.counts.take_releases(), freed

    def close(self, failure: Failure) -> None:
        """Drop every value, and fail whoever waits for one."""
        with self._lock:
            cells, self._cells = self._cells, {}
            self.counts = Ownership(self._rank)
            self._is_open = False
        for cell in cells.values():
            self.fill(cell, None, failure)
