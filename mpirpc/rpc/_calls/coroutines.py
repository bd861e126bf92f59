"""The thread on which a rank's `async def` handlers run. It starts with the first of them.

`_lock` guards the loop's start and end.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Coroutine, Generator
from typing import Any

from mpirpc.rpc._grad.contexts import recording
from mpirpc.rpc._handles.future import call_soon_on
from mpirpc.rpc._threads.lifetime import BackgroundWork
from mpirpc.rpc._threads.thread_state import TorchModes, current_request, local


class IsolatedCoroutine(Coroutine[Any, Any, Any]):
    """A coroutine that takes up its own state at each step. It begins with that of its maker."""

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
    def make_task(loop: Any, coroutine: Any, **options: Any) -> Any:
        isolated = (
            coroutine if type(coroutine) is IsolatedCoroutine else IsolatedCoroutine(coroutine)
        )
        return asyncio.Task(isolated, loop=loop, **options)

    loop = asyncio.new_event_loop()
    loop.set_task_factory(make_task)
    return loop


def run_until_stopped(loop: asyncio.AbstractEventLoop, is_over: Callable[[], bool]) -> None:
    """Then cancel the tasks that are left, wait for them, and close the loop. Until it `is_over`,
    a stop is the user's, and is ignored."""
    asyncio.set_event_loop(loop)
    while True:
        try:
            loop.run_forever()
        except (SystemExit, KeyboardInterrupt):  # a task's, which whoever awaits it gets too
            pass
        if is_over():
            break
    while tasks := asyncio.all_tasks(loop):
        for task in tasks:
            task.cancel()
        loop.run_until_complete(asyncio.wait(tasks))
    loop.run_until_complete(loop.shutdown_asyncgens())
    loop.close()


class Coroutines(BackgroundWork):
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread: threading.Thread | None = None
        self._is_stopped = False
        self._calls: set[object] = set()
        self._tasks: set[asyncio.Task[None]] = set()  # a loop does not keep them alive

    def spawn(self, coroutine: Coroutine[Any, Any, None], is_call: bool) -> None:
        isolated = IsolatedCoroutine(coroutine)
        with self._lock:
            if self._is_stopped:
                coroutine.close()
                return
            if self._loop is None:
                loop = new_loop()
                self._thread = threading.Thread(
                    target=run_until_stopped,
                    args=(loop, lambda: self._is_stopped),
                    name="mpirpc-async",
                    daemon=True,
                )
                self._thread.start()
                self._loop = loop
            if is_call:
                self._calls.add(isolated)
            self._loop.call_soon_threadsafe(self._begin, isolated)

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
