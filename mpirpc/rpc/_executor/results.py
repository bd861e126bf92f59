"""`Results`, the iterator that `map` returns. One thread at a time may read it."""

from __future__ import annotations

import concurrent.futures
import itertools
import time
from collections.abc import Generator, Iterator
from typing import Any

from mpirpc._process.interrupts import came_from_handler
from mpirpc.rpc._executor.task import Task
from mpirpc.rpc._handles.waits import FinishedFutures
from mpirpc.rpc._threads.thread_state import local


class Results(Iterator[Any]):
    """A generator alone would not do: closed before its first item, it runs none of its code.

    If this is dropped unread, the tasks still run, as those of the standard executors do.
    """

    def __init__(self, window: Window, deadline: float | None, are_chunks: bool) -> None:
        self._window, self._items = window, window.each(deadline, are_chunks)

    def __next__(self) -> Any:
        return next(self._items)

    def close(self) -> None:
        self._items.close()
        self._window.cancel()


class Window:
    """The tasks of a `map` whose results are unread.

    It submits the first `buffersize` tasks when it is made, and one more whenever a result is read.
    """

    def __init__(self, tasks: Iterator[Any], buffersize: int | None, unordered: bool) -> None:
        self._tasks: Iterator[Any] | None = tasks  # None once it has no more
        self._numbers = itertools.count()
        self._unread: dict[int, Task] = {}
        self._finished = FinishedFutures() if unordered else None
        self._error: Exception | None = None  # of the input or of `submit`, to come after the rest
        try:
            self._submit(buffersize)
        except BaseException:
            self.cancel()
            raise

    def _submit(self, count: int | None) -> None:
        tasks, self._tasks, submitted = self._tasks, None, 0
        for task in itertools.islice(tasks or (), count):
            number, submitted = next(self._numbers), submitted + 1
            self._unread[number] = task
            if self._finished is not None:
                self._finished.watch(number, task)
        if submitted == count:
            self._tasks = tasks

    def cancel(self) -> None:
        while self._unread:
            self._unread.popitem()[1].cancel_unless_started()

    def each(self, deadline: float | None, are_chunks: bool) -> Generator[Any, None, None]:
        try:
            for number in itertools.count():
                if not self._unread:
                    break
                if self._finished is not None:
                    if deadline is None and local.request is not None:
                        Task.wait_in_task(self._unread.values(), self._finished.wait)
                    elif not self._finished.wait(deadline):
                        raise concurrent.futures.TimeoutError
                    number = self._finished.numbers.popleft()
                left = None if deadline is None else deadline - time.monotonic()
                # Results are popped from a list, so that this frame holds none that it has given.
                results = [self._unread[number].take_result(left)]
                if are_chunks:
                    results = results[0][::-1]
                del self._unread[number]
                if self._tasks is not None:
                    self._submit_another()
                while results:
                    yield results.pop()
            if self._error is not None:
                raise self._error
        finally:
            self._error = None
            self.cancel()

    def _submit_another(self) -> None:
        try:
            self._submit(1)
        except Exception as error:
            if came_from_handler(error):
                raise
            self._error = error
