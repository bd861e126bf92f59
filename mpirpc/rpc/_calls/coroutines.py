"""Runs `async def` handlers, on event loops whose tasks keep their thread-local state apart.

The current request, the autograd context and torch's modes are all thread-local, but the tasks of a
loop share one thread. A task that awaits inside `with torch.no_grad()` would turn gradients off for
all the others. Context variables would not help, since torch does not use them. So each task is
wrapped in an `IsolatedCoroutine`, which swaps its own state in whenever it resumes.

An actor has a loop of its own. All other `async def` handlers of a rank share the loop of
`Coroutines`, whose thread starts with the first of them. `_lock` guards that loop's start and end.
"""

from __future__ import annotations

import asyncio
import contextvars
import threading
from collections.abc import Callable, Coroutine, Generator
from typing import Any

from mpirpc._memory.gpu import streams
from mpirpc._memory.gpu.collectives import fellows
from mpirpc.rpc._calls.nccl_order import NcclOrder
from mpirpc.rpc._grad.contexts import recording
from mpirpc.rpc._handles.future import call_soon_on
from mpirpc.rpc._threads.lifetime import BackgroundWork
from mpirpc.rpc._threads.thread_state import TorchModes, current_request, local


class IsolatedCoroutine(Coroutine[Any, Any, Any]):
    """A coroutine with thread-local state of its own.

    It inherits the request, the nesting depth and torch's modes from where it is made, and begins
    outside any autograd context.
    """

    def __init__(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        self._coroutine = coroutine
        self._modes = TorchModes()
        self._state = (current_request(), local.depth or 1, None)
        self.__qualname__ = getattr(coroutine, "__qualname__", "coroutine")

    def _resume(self, method: Any, *args: Any) -> Any:
        outer, handler = (local.request, local.depth, recording.context), local.handler
        local.request, local.depth, recording.context = self._state
        local.handler = None  # a task holds no slot
        try:
            if fellows and (request := local.request) and (nccl := NcclOrder.current):
                return nccl.take_turn(request, self._coroutine, self._modes.run, method, *args)
            return self._modes.run(method, *args)
        finally:
            self._state = (local.request, local.depth, recording.context)
            (local.request, local.depth, recording.context), local.handler = outer, handler

    def send(self, value: Any) -> Any:
        return self._resume(self._coroutine.send, value)

    def throw(self, *error: Any) -> Any:
        return self._resume(self._coroutine.throw, *error)

    def close(self) -> None:
        self._resume(self._coroutine.close)

    def __await__(self) -> Generator[Any, None, Any]:
        return self._coroutine.__await__()


def new_loop() -> asyncio.AbstractEventLoop:
    """Return an event loop that isolates every task, including those that users create on it."""

    def make_task(loop: Any, coroutine: Any, **options: Any) -> Any:
        isolated = (
            coroutine if type(coroutine) is IsolatedCoroutine else IsolatedCoroutine(coroutine)
        )
        return asyncio.Task(isolated, loop=loop, **options)

    loop = asyncio.new_event_loop()
    loop.set_task_factory(make_task)
    return loop


def run_until_stopped(loop: asyncio.AbstractEventLoop, is_over: Callable[[], bool]) -> None:
    """Run a loop until it is stopped and `is_over()`. Then cancel its tasks, and close it.

    A stop before `is_over()` comes from the user's code, and is ignored.
    """
    asyncio.set_event_loop(loop)
    while True:
        try:
            loop.run_forever()
        except (SystemExit, KeyboardInterrupt):
            # asyncio lets these out of the loop when a task raises them. Whoever awaits that task
            # gets them too, so the loop can go on.
            pass
        if is_over():
            break
    while tasks := asyncio.all_tasks(loop):
        for task in tasks:
            task.cancel()
        loop.run_until_complete(asyncio.wait(tasks))
    loop.run_until_complete(loop.shutdown_asyncgens())
    loop.close()


class OwnLoop:
    """An event loop that runs one coroutine at a time, as if that were a plain call on this thread.

    It lasts, so what an initializer has bound to the loop still works in the tasks.
    """

    _loop: asyncio.AbstractEventLoop | None = None

    def run(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """Return the coroutine's result, and keep the context variables that it has set."""

        async def run_and_look() -> tuple[Any, contextvars.Context]:
            return await coroutine, contextvars.copy_context()

        self._loop = self._loop or asyncio.new_event_loop()
        result, variables = self._loop.run_until_complete(run_and_look())
        for variable, value in variables.items():
            variable.set(value)
        return result

    def close(self) -> None:
        if self._loop is not None:
            self._loop.call_soon(self._loop.stop)
            run_until_stopped(self._loop, lambda: True)


class Coroutines(BackgroundWork):
    """The thread and the event loop for the `async def` handlers that belong to no actor."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread: threading.Thread | None = None
        self._is_stopped = False
        self._calls: set[object] = set()  # the coroutines that a graceful shutdown waits for
        self._tasks: set[asyncio.Task[None]] = set()  # a loop holds its tasks only weakly

    def spawn(self, coroutine: Coroutine[Any, Any, None], is_call: bool) -> None:
        """Start a task, from any thread. A graceful shutdown waits for it only if it `is_call`."""
        isolated = IsolatedCoroutine(coroutine)
        with self._lock:
            if self._is_stopped:
                coroutine.close()
                return
            if self._loop is None:
                loop = new_loop()
                self._thread = threading.Thread(
                    target=self._run, args=(loop,), name="mpirpc-async", daemon=True
                )
                self._thread.start()
                self._loop = loop
            if is_call:
                self._calls.add(isolated)
            self._loop.call_soon_threadsafe(self._begin, isolated)

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        streams.begin_thread()
        local.runs_shared_loop = True
        run_until_stopped(loop, lambda: self._is_stopped)

    def _begin(self, isolated: IsolatedCoroutine) -> None:
        def forget(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            self._calls.discard(isolated)

        task = asyncio.get_running_loop().create_task(isolated)
        self._tasks.add(task)
        task.add_done_callback(forget)

    @property
    def is_idle(self) -> bool:
        return not self._calls

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
            if self._loop is not None:
                call_soon_on(self._loop, self._loop.stop)

    def join(self, seconds: float) -> None:
        if self._thread not in (None, threading.current_thread()):
            self._thread.join(seconds)
