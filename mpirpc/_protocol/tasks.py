"""An executor's queue: which task goes to which worker, and which is tried again.

A task leaves the queue only for a free slot, so a slow one delays no other, and a lost worker takes
with it only those that it was running. A task that is tried again goes first, to a worker that has
not had it if any is left, and otherwise to any but the last.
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
        self._free: deque[int] = deque()  # a worker for each free slot, longest free first
        self._fresh: OrderedDict[T, None] = OrderedDict()
        # By the workers that they tried, so that those which must wait are passed over at once.
        self._again: dict[tuple[int, ...], deque[T]] = {}

    def __len__(self) -> int:
        return len(self._fresh) + sum(map(len, self._again.values()))

    def open(self, workers: Iterable[int]) -> None:
        """These workers are ready for tasks."""
        self._free += [worker for worker in workers if worker in self.alive] * self._slots

    def add(self, task: T) -> None:
        self._fresh[task] = None

    def withdraw(self, task: T) -> bool:
        """False if the task has started."""
        return self._fresh.pop(task, self) is None

    def start_next(self) -> tuple[T, int] | None:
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
        """A task has ended there. One that has timed out has not."""
        if worker in self.alive:
            self._free.append(worker)

    def retry(self, task: T, tried: Iterable[int]) -> bool:
        """Queue a task that failed on these workers. False if it has had its chances."""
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
        """Those that have never started."""
        return [*self._fresh]
