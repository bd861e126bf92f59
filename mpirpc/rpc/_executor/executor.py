"""`Executor`, the public face of the executor, which checks the arguments.

`dispatcher.py` does the work, and opens with a drawing of a task's life.
"""

from __future__ import annotations

import concurrent.futures
import functools
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from mpirpc._protocol.tasks import Slot
from mpirpc._public import exported_by
from mpirpc._text import name_of
from mpirpc.rpc._agent.agent import Agent
from mpirpc.rpc._api import check_call
from mpirpc.rpc._executor import targets
from mpirpc.rpc._executor.dispatcher import Dispatcher, Retries
from mpirpc.rpc._executor.results import Results, Window
from mpirpc.rpc._executor.slot_keeper import SlotKeeper
from mpirpc.rpc._grad.contexts import refuse_context
from mpirpc.rpc._handles.finalizers import do_nothing, finalizer_in
from mpirpc.rpc._workers import Worker

_RETRIES_ON_ERROR = 2  # by default
_slot_numbers = itertools.count()

Errors = type[BaseException] | Iterable[type[BaseException]]


@exported_by("mpirpc")
class Executor(concurrent.futures.Executor):
    """A `concurrent.futures.Executor` whose tasks wait here, and go to whichever worker is free.

    Args:
        workers: By default all the others, or this one if it is alone.
        tasks_per_worker: How many slots a worker has. A slot runs one task at a time.
        max_workers: The most slots in all. They are dealt out to the workers in turn.
        isolate: Give each slot a child process, in place of a thread. A task may then crash, and
            a timeout or `cancel` kills it.
        retries: How often a task is tried again if its child or its worker dies, or it raises one
            of `retry_on`. So it may run more than once. By default twice for `retry_on`, and never
            after a death.
        retry_on: A class of exceptions, or several.
        initializer: It runs in each slot before the first task, and what it sets there holds for
            the tasks. If it raises, the executor is broken.
        initargs: Its arguments.
        timeout: Seconds for each try, from when it goes to a slot that is ready; 0 for no limit.

    Raises:
        MpirpcError: RPC is not running, or there is no such worker.
        SerializationError: The initializer cannot be pickled.
        ValueError: `workers` is empty or names one twice, or a number is out of its range.
        TypeError: `workers`, `retry_on` or `initializer` is of the wrong kind.
    """

    _when_dropped: Callable[[], object] = do_nothing
    __del__ = finalizer_in("_when_dropped")

    def __init__(
        self,
        workers: Iterable[Worker] | None = None,
        *,
        tasks_per_worker: int = 1,
        max_workers: int | None = None,
        isolate: bool = False,
        retries: int | None = None,
        retry_on: Errors = (),
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        timeout: float = 0,
    ) -> None:
        agent, ranks = Agent.current(), _ranks(workers)
        _check_count("tasks_per_worker", tasks_per_worker, 1)
        if max_workers is not None:
            _check_count("max_workers", max_workers, 1)
        if initializer is not None:
            check_call(initializer, initargs)
        numbers = [*itertools.islice(_slot_numbers, tasks_per_worker)]
        slots = [Slot(rank, number) for number in numbers for rank in ranks][:max_workers]
        self._max_workers = len(slots)  # dask reads this, as the standard executors have it
        keeper = SlotKeeper(agent, slots, bool(isolate), agent.caller.seconds(timeout))
        self._dispatcher = dispatcher = Dispatcher(agent, keeper, _retries(retries, retry_on))
        start = None
        if initializer is not None or isolate:
            refuse_context("an executor's initializer")
            target = targets.Initializer(initializer)
            start = keeper.pickle(name_of(target), target, tuple(initargs), None)
        work = (dispatcher.on_dropped, None)
        self._when_dropped = functools.partial(agent.scheduler.urgent.append, work)
        dispatcher.open(start)

    def submit(
        self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> concurrent.futures.Future[Any]:
        """Queue `fn(*args, **kwargs)`.

        Args:
            fn: Any callable, as for `mpirpc.rpc_sync`.
            *args, **kwargs: Its arguments, which are copied now. One that is the future of another
                task is waited for, and replaced by its result. If that task fails, so does this.

        Returns:
            A `concurrent.futures.Future`, with the outcome of the task's last try.

        Raises:
            concurrent.futures.BrokenExecutor: No worker is left, or an initializer failed.
            SerializationError, LimitError: The task cannot be pickled, or is too large. The future
                of an `rpc_async` call cannot be an argument.
            MpirpcError: RPC has ended, or this thread is in an autograd context.
            RuntimeError: The executor has been shut down.
            TypeError: `fn` is not callable.
        """
        check_call(fn, None)
        return self._dispatcher.add(fn, args, kwargs)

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
        else:
            run = targets.Chunk(fn, len(iterables))
            chunks = iter(lambda: [*itertools.islice(items, chunksize)], [])
            tasks = (self.submit(run, *itertools.chain(*chunk)) for chunk in chunks)
        return Results(Window(tasks, buffersize, unordered), deadline, are_chunks=chunksize > 1)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more tasks. RPC goes on.

        Args:
            wait: Wait until every future is done, and every child process has exited.
            cancel_futures: Cancel those that have not started.

        Raises:
            MpirpcError: One of the executor's own tasks would wait for itself.
        """
        self._dispatcher.shut_down(wait, cancel_futures)


def _retries(retries: int | None, retry_on: Errors) -> Retries:
    errors = tuple(retry_on) if isinstance(retry_on, Iterable) else (retry_on,)
    if not all(isinstance(it, type) and issubclass(it, BaseException) for it in errors):
        raise TypeError(f"retry_on must be classes of exceptions, not {retry_on!r}")
    if retries is None:
        # The task itself may be what killed its worker, and a lost rank never comes back.
        return Retries(after_loss=0, after_error=_RETRIES_ON_ERROR, errors=errors)
    _check_count("retries", retries, 0)
    return Retries(after_loss=retries, after_error=retries, errors=errors)


def _ranks(workers: Iterable[Worker] | None) -> list[int]:
    directory = Agent.current().workers
    if workers is None:
        return [it.id for it in directory.all if it != directory.me] or [directory.me.id]
    if isinstance(workers, str) or not isinstance(workers, Iterable):
        count = f". For so many slots, pass max_workers={workers}" if type(workers) is int else ""
        raise TypeError(f"workers must be a list of workers, such as [{workers!r}]{count}")
    ranks = [*map(directory.rank_of, workers)]
    if not ranks or len(set(ranks)) < len(ranks):
        raise ValueError(f"workers must name at least one worker, and none twice; not {ranks}")
    return ranks


def _check_count(name: str, value: object, least: int) -> None:
    if not (isinstance(value, int) and value >= least):
        raise ValueError(
            f"{name} must be greater than {least - 1}, and a whole number; not {value!r}"
        )
