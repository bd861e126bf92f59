"""Raises when every slot of an executor has a task that waits for another task of that executor.

An executor cannot be sent, so only a task on the submitter's own rank can reach it, for example
through a global. Such a task keeps its slot while it waits. That is harmless while another slot can
take the queued tasks, so the wait itself is not refused.

A deadlock may also begin long after the wait, as when the last other worker is lost. So a task that
waits without a timeout wakes now and then. If no task of the executor has finished since it last
woke, it reports to the dispatcher that it has *stalled*. The dispatcher knows when all slots have.

An `await` only warns. It cannot see whether asyncio has a timeout around it, or whether the task
has other work that will end without it.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import threading
import weakref
from collections.abc import Callable, Generator, Iterable
from typing import Any, Protocol

from mpirpc._text import log
from mpirpc.errors import MpirpcError
from mpirpc.rpc._threads.thread_state import local

RequestKey = tuple[int, int]  # the caller's rank, and its id for the call

_SECONDS_BETWEEN_LOOKS = 0.25
_REASON = (
    "each of the executor's slots has a task that waits for the same executor. Pass futures as "
    "arguments of submit, or give the inner tasks an executor of their own."
)


class Watched(Protocol):
    """What this file needs of a `Dispatcher`."""

    finished: int  # how many of its tasks have
    stalled: dict[RequestKey, int]  # for each request that has stalled, `finished` at that time

    def is_deadlocked(self, key: RequestKey) -> bool: ...


def _only_dispatcher(handles: Iterable[Any]) -> Watched | None:
    """Return the dispatcher of all unfinished handles, or None if something else may end a wait."""
    dispatchers = {
        getattr(handle, "dispatcher", None)
        for handle in handles
        if not (isinstance(handle, concurrent.futures.Future) and handle.done())
    }
    return dispatchers.pop() if len(dispatchers) == 1 else None


def _pauses(handles: Iterable[Any]) -> Generator[float, None, None]:
    """Yield how long to wait next for these handles. End once all slots have stalled."""
    key = local.request.key
    while True:  # most waits end in the first pause, before anything has looked at the handles
        yield _SECONDS_BETWEEN_LOOKS
        if (dispatcher := _only_dispatcher(handles)) is not None:
            break
    try:
        while True:
            finished = dispatcher.finished
            yield _SECONDS_BETWEEN_LOOKS
            if _only_dispatcher(handles) is None:  # all are done, so the wait is about to end
                continue
            dispatcher.stalled[key] = finished
            if dispatcher.is_deadlocked(key):
                return
    finally:
        dispatcher.stalled.pop(key, None)


def wait_in_task(handles: Iterable[Any], wait: Callable[[float], bool]) -> bool:
    """Call `wait(seconds)` until it returns True. Raise if the `handles` it waits for deadlock."""
    with contextlib.closing(_pauses(handles)) as pauses:
        if any(map(wait, pauses)):
            return True
    raise MpirpcError(f"a task waits for another that can never finish: {_REASON}")


async def await_in_task(task: concurrent.futures.Future[Any]) -> None:
    """Like `await asyncio.wrap_future(task)`, but warn once all slots have stalled."""
    wrapped = asyncio.wrap_future(task)
    try:
        with contextlib.closing(_pauses([task])) as pauses:
            for seconds in pauses:
                await asyncio.wait([wrapped], timeout=seconds)
                if wrapped.done():
                    break
            else:
                log.warning("a task awaits another that cannot start: %s", _REASON)
    except asyncio.CancelledError:
        wrapped.cancel()
        raise
    await wrapped


class EventInTask(threading.Event):
    """Takes the place of the event on which `concurrent.futures.wait` and `as_completed` sleep."""

    def __init__(self, futures: Iterable[concurrent.futures.Future[Any]]) -> None:
        super().__init__()
        self._futures = weakref.WeakSet(futures)

    def wait(self, timeout: float | None = None) -> bool:
        if timeout is None and local.request is not None:
            return wait_in_task(self._futures, super().wait)
        return super().wait(timeout)
