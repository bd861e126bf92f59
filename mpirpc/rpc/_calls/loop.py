"""Event loops whose tasks keep their thread-local state apart, as threads would."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Generator
from typing import Any

from mpirpc.rpc._grad.contexts import recording
from mpirpc.rpc._threads.local import current_request, local
from mpirpc.rpc._threads.modes import Modes


class Apart(Coroutine[Any, Any, Any]):
    """A coroutine that takes up its own state at each step. It begins with that of its maker."""

    def __init__(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        self._coroutine = coroutine
        self._modes = Modes()
        self._state = (current_request(), local.depth or 1, None)
        self.__qualname__ = getattr(coroutine, "__qualname__", "coroutine")

    def _step(self, step: Any, *args: Any) -> Any:
        outer, handler = (local.request, local.depth, recording.context), local.handler
        local.request, local.depth, recording.context = self._state
        local.handler = None  # a task holds no slot
        try:
            return self._modes.run(step, *args)
        finally:
            self._state = (local.request, local.depth, recording.context)
            (local.request, local.depth, recording.context), local.handler = outer, handler

    def send(self, value: Any) -> Any:
        return self._step(self._coroutine.send, value)

    def throw(self, *error: Any) -> Any:
        return self._step(self._coroutine.throw, *error)

    def close(self) -> None:
        self._step(self._coroutine.close)

    def __await__(self) -> Generator[Any, None, Any]:
        return self._coroutine.__await__()


def new_loop() -> asyncio.AbstractEventLoop:
    def make_task(loop: Any, coroutine: Any, **options: Any) -> Any:
        apart = coroutine if type(coroutine) is Apart else Apart(coroutine)
        return asyncio.Task(apart, loop=loop, **options)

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
