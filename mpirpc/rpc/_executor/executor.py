"""`Executor`, the public face of the executor: its arguments, its initializers, and `map`.

`dispatcher.py` does the work, and opens with a drawing of a task's life.
"""

from __future__ import annotations

import concurrent.futures
import functools
import inspect
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from mpirpc._protocol.tasks import TaskQueue
from mpirpc._public import exported_by
from mpirpc._text import name_of
from mpirpc.rpc._agent.agent import Agent
from mpirpc.rpc._api import check_call, rpc_async
from mpirpc.rpc._executor.dispatcher import Dispatcher, Task
from mpirpc.rpc._handles.failure import error_of
from mpirpc.rpc._handles.waits import FinishedFutures
from mpirpc.rpc._workers import Worker

Errors = type[BaseException] | Iterable[type[BaseException]]


@exported_by("mpirpc")
class Executor(concurrent.futures.Executor):
    """A `concurrent.futures.Executor` whose tasks wait here, and go to whichever worker is free.

    Args:
        workers: By default all the others, or this one if it is alone.
        tasks_per_worker: How many tasks a worker has at once.
        retries: How often a task is tried again if its worker is lost, or it raises one of
            `retry_on`. So it may run twice.
        retry_on: A class of exceptions, or several.
        initializer: It runs on each worker before its first task. If it raises, the executor is
            broken.
        initargs: Its arguments.
        timeout: Seconds for each try, from when it goes out; 0 for no limit.

    Raises:
        MpirpcError: RPC is not running, or there is no such worker.
        ValueError: `workers` is empty or names one twice, or a number is out of its range.
        TypeError: `workers`, `retry_on` or `initializer` is of the wrong kind.
    """

    def __init__(
        self,
        workers: Iterable[Worker] | None = None,
        *,
        tasks_per_worker: int = 1,
        retries: int = 2,
        retry_on: Errors = (),
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        timeout: float = 0,
    ) -> None:
        self._agent = agent = Agent.current()
        ranks = _ranks(workers)
        _check_count("tasks_per_worker", tasks_per_worker, 1)
        _check_count("retries", retries, 0)
        kinds = tuple(retry_on) if isinstance(retry_on, Iterable) else (retry_on,)
        if not all(isinstance(it, type) and issubclass(it, BaseException) for it in kinds):
            raise TypeError(f"retry_on must be classes of exceptions, not {retry_on!r}")
        queue: TaskQueue[Task] = TaskQueue(ranks, tasks_per_worker, retries)
        self._dispatcher = Dispatcher(agent, queue, kinds, agent.caller.seconds(timeout))
        if initializer is None:
            self._dispatcher.open(ranks)
            return
        check_call(initializer, initargs)
        initargs = tuple(initargs)
        for rank in ranks:
            started = rpc_async(rank, _initialize, (initializer, initargs), timeout=0)
            started.add_done_callback(functools.partial(self._on_initialized, rank))

    def _on_initialized(self, rank: int, future: object) -> None:
        if (error := error_of(future)) is None:
            self._dispatcher.open([rank])
        elif rank in self._agent.pending.lost:
            self._dispatcher.lose(rank)
        else:
            why = f"its initializer raised {error!r} on {self._agent.workers.label(rank)}"
            self._dispatcher.break_down(why, error)

    def submit(
        self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> concurrent.futures.Future[Any]:
        """Queue `fn(*args, **kwargs)`.

        Args:
            fn: Any callable, as for `mpirpc.rpc_sync`.
            *args, **kwargs: Its arguments, which are copied now.

        Returns:
            A `concurrent.futures.Future`, with the outcome of the task's last try.

        Raises:
            concurrent.futures.BrokenExecutor: No worker is left, or an initializer failed.
            SerializationError, LimitError: The task cannot be pickled, or is too large.
            MpirpcError: RPC has ended, or this thread is in an autograd context.
            RuntimeError: The executor has been shut down.
            TypeError: `fn` is not callable.
        """
        check_call(fn, None)
        return self._dispatcher.add(fn, args, kwargs or None)

    def map(
        self,
        fn: Callable[..., Any],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
        unordered: bool = False,
    ) -> Iterator[Any]:
        """Run `fn` over the iterables, as the built-in `map` does.

        Args:
            fn: Any callable.
            *iterables: One for each of its arguments.
            timeout: Seconds from now for all results; None for no limit.
            chunksize: Items in a task.
            buffersize: The most tasks whose results are unread. By default all are submitted now.
            unordered: Give the results as they come.

        Returns:
            An iterator of the results. If it is closed or raises, tasks that have not started are
            cancelled.

        Raises:
            concurrent.futures.TimeoutError: From the iterator, when the timeout runs out.
            ValueError: `chunksize` or `buffersize` is less than 1.
            Exception: As in `submit`, and a task's own error from the iterator.
        """
        _check_count("chunksize", chunksize, 1)
        if buffersize is not None:
            _check_count("buffersize", buffersize, 1)
        check_call(fn, None)
        deadline = None if timeout is None else time.monotonic() + timeout
        items = zip(*iterables, strict=False)
        if chunksize == 1:
            tasks = (self.submit(fn, *args) for args in items)
            return _Results(tasks, buffersize, unordered).each(deadline)
        run = _AsyncChunkCall(fn) if inspect.iscoroutinefunction(fn) else _ChunkCall(fn)
        chunks = iter(lambda: [*itertools.islice(items, chunksize)], [])
        tasks = (self.submit(run, chunk) for chunk in chunks)
        return _flat(_Results(tasks, buffersize, unordered).each(deadline))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more tasks. RPC goes on.

        Args:
            wait: Wait until every task has ended.
            cancel_futures: Cancel those that have not started.
        """
        self._dispatcher.shut_down(wait, cancel_futures)


class _Results:
    """The results of a `map`.

    It submits the first `buffersize` tasks when it is made, and one more whenever a result is read.
    """

    def __init__(self, tasks: Iterator[Any], buffersize: int | None, unordered: bool) -> None:
        self._tasks = enumerate(tasks)
        self._unread: dict[int, Task] = {}
        self._finished = FinishedFutures() if unordered else None
        try:
            self._submit(buffersize)
        except BaseException:
            self._cancel()
            raise

    def _submit(self, count: int | None) -> None:
        for number, task in itertools.islice(self._tasks, count):
            self._unread[number] = task
            if self._finished is not None:
                self._finished.watch(number, task)

    def _cancel(self) -> None:
        while self._unread:
            self._unread.popitem()[1].cancel()

    def each(self, deadline: float | None) -> Iterator[Any]:
        try:
            for number in itertools.count():
                if not self._unread:
                    return
                if self._finished is not None:
                    if not self._finished.wait(deadline):
                        raise concurrent.futures.TimeoutError
                    number = self._finished.numbers.popleft()
                left = None if deadline is None else deadline - time.monotonic()
                # The result passes through a list, so that this frame does not hold it after the
                # yield.
                results = [self._unread[number].result(left)]
                del self._unread[number]
                self._submit(1)
                yield results.pop()
        finally:
            self._cancel()


def _flat(chunks: Any) -> Iterator[Any]:
    """Yield the items of each chunk. Closing this closes `chunks`, which cancels the rest."""
    try:
        for chunk in chunks:
            yield from chunk
    finally:
        chunks.close()


class _ChunkCall:
    """The target of a task that applies a function to a whole chunk of a `map`'s items."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn, self.__qualname__ = fn, name_of(fn)

    def __call__(self, chunk: list[tuple[Any, ...]]) -> Any:
        return [self._fn(*args) for args in chunk]


class _AsyncChunkCall(_ChunkCall):
    async def __call__(self, chunk: list[tuple[Any, ...]]) -> Any:
        return [await self._fn(*args) for args in chunk]


def _initialize(initializer: Callable[..., object], args: tuple[Any, ...]) -> object:
    """Run an initializer on a worker. Its result is dropped, since it may not be picklable."""

    async def finish(coroutine: Any) -> None:
        await coroutine

    result = initializer(*args)
    return finish(result) if inspect.iscoroutine(result) else None


def _ranks(workers: Iterable[Worker] | None) -> list[int]:
    directory = Agent.current().workers
    if workers is None:
        return [it.id for it in directory.all if it != directory.me] or [directory.me.id]
    if isinstance(workers, str) or not isinstance(workers, Iterable):
        raise TypeError(f"workers must be a list of workers, such as [{workers!r}]")
    ranks = [*map(directory.rank_of, workers)]
    if not ranks or len(set(ranks)) < len(ranks):
        raise ValueError(f"workers must name at least one worker, and none twice; not {ranks}")
    return ranks


def _check_count(name: str, value: object, least: int) -> None:
    if not (isinstance(value, int) and value >= least):
        raise ValueError(f"{name} must be a whole number, at least {least}; not {value!r}")
