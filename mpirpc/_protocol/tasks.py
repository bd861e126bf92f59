"""An executor's queue: which task goes to which worker, and which task is tried again.

A task leaves the queue only when a worker has a free slot for it. So a slow task delays no other,
and a lost worker takes with it only the tasks that it was running.

A task that is tried again goes before all new ones. It waits for a worker that has not had it yet.
If every live worker has, it waits for any but the one on which it last failed, unless that is the
only one left.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class TaskQueue(Generic[T]):
    def __init__(self, workers: Iterable[int], slots: int, retries: int) -> None:
        self.alive = set(workers)
        self._slots, self._retries = slots, retries
        self._free: deque[int] = deque()  # one entry per free slot, the longest free first
        self._fresh: OrderedDict[T, None] = OrderedDict()  # never started; an ordered set
        # The tasks to try again, grouped by the workers on which they have failed. A whole group
        # that has no suitable worker free can then be skipped at once.
        self._again: dict[tuple[int, ...], deque[T]] = {}

    def __len__(self) -> int:
        return len(self._fresh) + sum(map(len, self._again.values()))

    def open(self, workers: Iterable[int]) -> None:
        """Note that these workers are ready for tasks."""
        self._free += [worker for worker in workers if worker in self.alive] * self._slots

    def add(self, task: T) -> None:
        self._fresh[task] = None

    def withdraw(self, task: T) -> bool:
        """Remove a task that has never started. Return False if it is not such a task."""
        if task not in self._fresh:
            return False
        del self._fresh[task]
        return True

    def start_next(self) -> tuple[T, int] | None:
        """Take a task and a free slot. Return the task and its worker, or None if none can
        start."""
        if not self._free:
            return None
        for tried, tasks in self._again.items():
            wanted = self.alive.difference(tried) or self.alive - {tried[-1]} or self.alive
            if (worker := next((it for it in self._free if it in wanted), None)) is not None:
                self._free.remove(worker)
                if len(tasks) == 1:
                    del self._again[tried]
                return tasks.popleft(), worker
        if not self._fresh:
            return None
        return self._fresh.popitem(last=False)[0], self._free.popleft()

    def free(self, worker: int) -> None:
        """Give a worker its slot back, since a task's handler has ended there.

        A timeout does not free the slot, because the handler goes on running.
        """
        if worker in self.alive:
            self._free.append(worker)

    def retry(self, task: T, tried: Iterable[int]) -> bool:
        """Queue a task again that has failed on the workers `tried`.

        Return False, and do not queue it, if it has used up its retries or no worker is left.
        """
        key = tuple(tried)
        if len(key) > self._retries or not self.alive:
            return False
        self._again.setdefault(key, deque()).append(task)
        return True

    def lose(self, worker: int) -> None:
        self.alive.discard(worker)
        self._free = deque(it for it in self._free if it != worker)

    def take_all(self) -> list[T]:
        tasks = [task for tasks in self._again.values() for task in tasks] + [*self._fresh]
        self._again, self._fresh = {}, OrderedDict()
        return tasks

    def fresh(self) -> list[T]:
        """Return the tasks that have never started, in order."""
        return [*self._fresh]
