"""An executor's queue: which task goes to which slot, and which task is tried again.

A task leaves the queue only when a worker has a free slot for it. So a slow task delays no other,
and a lost worker takes with it only the tasks that it was running.

A task that is tried again goes before all new ones. It waits for a worker that has not had it yet.
If every live worker has, it waits for any but the one on which it last failed, unless that is the
only one left. It never waits for a worker that is silent.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T", bound=Hashable)


class Slot(NamedTuple):
    """A place on a worker that runs one task at a time."""

    worker: int
    number: int  # unique among the submitter's slots on that worker


class TaskQueue(Generic[T]):
    def __init__(self, workers: Iterable[int]) -> None:
        self.alive = set(workers)
        self.silent: set[int] = set()  # the workers that have stopped answering, perhaps for good
        self._free: deque[Slot] = deque()  # the longest free first
        self._fresh: OrderedDict[T, None] = OrderedDict()  # never started; an ordered set
        # The tasks to try again, grouped by the workers on which they have failed. A whole group
        # that has no suitable worker free can then be skipped at once.
        self._again: dict[tuple[int, ...], OrderedDict[T, None]] = {}

    def __len__(self) -> int:
        return len(self._fresh) + sum(map(len, self._again.values()))

    def add(self, task: T, tried: tuple[int, ...] = ()) -> None:
        """Queue a task, which has failed on the workers `tried`."""
        (self._again.setdefault(tried, OrderedDict()) if tried else self._fresh)[task] = None

    def withdraw(self, task: T, tried: tuple[int, ...] = ()) -> bool:
        """Remove a task. Return False if it is not queued."""
        tasks = self._again.get(tried) if tried else self._fresh
        if tasks is None or task not in tasks:
            return False
        del tasks[task]
        if tried and not tasks:
            del self._again[tried]
        return True

    def start_next(self) -> tuple[T, Slot] | None:
        """Take a task and a free slot for it. Return None if no task can start."""
        if not self._free:
            return None
        for tried, tasks in self._again.items():
            able = self.alive - self.silent
            wanted = able.difference(tried) or able - {tried[-1]} or able
            if (slot := next((it for it in self._free if it.worker in wanted), None)) is not None:
                self._free.remove(slot)
                self.withdraw(task := next(iter(tasks)), tried)
                return task, slot
        if not self._fresh:
            return None
        return self._fresh.popitem(last=False)[0], self._free.popleft()

    def free(self, slot: Slot) -> None:
        """Note that a slot is ready for a task."""
        if slot.worker in self.alive:
            self._free.append(slot)

    def lose(self, worker: int) -> None:
        self.alive.discard(worker)
        self._free = deque(it for it in self._free if it.worker != worker)

    def take_all(self) -> list[T]:
        tasks = [task for tasks in self._again.values() for task in tasks] + [*self._fresh]
        self._again, self._fresh = {}, OrderedDict()
        return tasks

    def fresh(self) -> list[T]:
        """Return the tasks that have never started, in order."""
        return [*self._fresh]
