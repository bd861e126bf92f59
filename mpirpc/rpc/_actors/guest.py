"""An actor with `isolate=True`, in its child process. `isolated.py` calls these functions.

A child has one actor, so its state is in this module. All of it runs on the child's main thread.
"""

from __future__ import annotations

import asyncio
import functools
import inspect
import itertools
from collections.abc import AsyncIterable, Callable, Coroutine, Iterator
from typing import Any, NamedTuple

from mpirpc._memory.pool import StoragePool
from mpirpc.rpc._calls.awaited import would_take_item
from mpirpc.rpc._calls.coroutines import new_loop, run_until_stopped
from mpirpc.rpc._serialization.frozen import frozen
from mpirpc.rpc._serialization.returned import Returned
from mpirpc.rpc._threads.thread_state import GeneratorState

TASK, ITEMS, ASYNC_ITEMS = range(3)
_BETWEEN_LOOKS = 0.001  # at the future of an `async_execution` method


class Kept(NamedTuple):
    """Stands for a coroutine or a generator, which stays in the child."""

    kind: int
    number: int


_instance: Any = None
_is_async = False  # its constructor and its plain methods run inside the event loop
_numbers = itertools.count()
_coroutines: dict[Kept, tuple[Any, GeneratorState]] = {}  # until they are started
_tasks: dict[Kept, tuple[asyncio.Task[Any], Any]] = {}  # with their coroutines
_generators: dict[Kept, tuple[Any, GeneratorState]] = {}
_loop = functools.cache(new_loop)


def _inside_loop(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function as if from a callback of the loop, but with this thread's lasting state."""
    if not _is_async:
        return function(*args, **kwargs)
    asyncio._set_running_loop(_loop())
    try:
        return function(*args, **kwargs)
    finally:
        asyncio._set_running_loop(None)


def build(cls: Callable[..., object], args: Any, kwargs: Any, is_async: bool) -> None:
    global _instance, _is_async
    _is_async = is_async
    _instance = _inside_loop(cls, *args, **kwargs)


def invoke(name: str, args: Any, kwargs: Any, is_stream: bool) -> Any:
    """Call a method. Return its result, or a `Kept`."""
    method = getattr(_instance, name)
    if not is_stream:
        result = _inside_loop(method, *args, **kwargs)
        if getattr(method, "_mpirpc_async", False) is True:
            return _keep(_wait_for(result), GeneratorState())
        return _keep(result, GeneratorState()) if inspect.iscoroutine(result) else result
    state = GeneratorState()
    items = state.run(functools.partial(_inside_loop, method, *args, **kwargs))
    if isinstance(items, AsyncIterable):
        _generators[kept := Kept(ASYNC_ITEMS, next(_numbers))] = aiter(items), state
    else:
        _generators[kept := Kept(ITEMS, next(_numbers))] = state.run(iter, items), state
    return kept


async def _wait_for(future: Any) -> Any:
    while not future.done():
        await asyncio.sleep(_BETWEEN_LOOKS)
    return future.wait()


def _keep(coroutine: Coroutine[Any, Any, Any], state: GeneratorState) -> Kept:
    _coroutines[kept := Kept(TASK, next(_numbers))] = coroutine, state
    return kept


def start(kept: Kept, is_abandoned: bool) -> dict[Kept, bool]:
    """Run a coroutine up to its first wait. Return what `run` says of it."""
    coroutine, state = _coroutines.pop(kept)
    if is_abandoned and would_take_item(coroutine, _instance):
        coroutine.close()
        return {kept: True}

    async def keeping_result() -> Any:
        try:
            # Other tasks may run, and change the result, before the rank asks for it.
            return frozen(Returned(await coroutine), None, StoragePool(0))
        finally:
            _loop().stop()  # so that the rank hears of this end at once

    _tasks[kept] = state.run(_loop().create_task, keeping_result()), coroutine
    return run(0, [kept])[0]


def run(seconds: float, awaited: list[Kept]) -> tuple[dict[Kept, bool], bool]:
    """Run the event loop for `seconds`, or until a call's task ends.

    Return, for each awaited task that has ended, whether it was cancelled. Also return whether the
    loop has any task left.
    """
    loop = _loop()
    is_due = not asyncio.all_tasks(loop) or any(_tasks[it][0].done() for it in awaited)
    timer = loop.call_later(0 if is_due else seconds, loop.stop)
    try:
        loop.run_forever()
    except (SystemExit, KeyboardInterrupt):  # a task has raised it, and keeps it as its outcome
        pass
    timer.cancel()
    ended = {it: _tasks[it][0].cancelled() for it in awaited if _tasks[it][0].done()}
    for kept, is_cancelled in ended.items():
        if is_cancelled:
            del _tasks[kept]
    return ended, bool(asyncio.all_tasks(loop))


def outcome(kept: Kept) -> Any:
    return _tasks.pop(kept)[0].result()


def cancel(kept: Kept) -> None:
    if kept in _tasks:
        _tasks[kept][0].cancel()


def withdraw(abandoned: list[Kept]) -> None:
    """Cancel those of these tasks that would take a queue's item, which no caller would get."""
    for task, coroutine in map(_tasks.__getitem__, abandoned):
        if would_take_item(coroutine, _instance):
            task.cancel()


def next_item(kept: Kept) -> list[Any] | Kept:
    """Return a list with the next item, or an empty one at the end; or a coroutine for that."""
    items, state = _generators[kept]
    if kept.kind == ITEMS:
        return state.run(_inside_loop, _next, items)
    return _keep(_async_next(kept, items), state)


def _next(items: Iterator[Any]) -> list[Any]:
    return [*itertools.islice(items, 1)]


async def _async_next(kept: Kept, items: Any) -> list[Any]:
    async for item in items:
        _generators[kept] = items, GeneratorState()  # the task for the next item goes on from here
        return [item]
    return []


def close_items(kept: Kept) -> Kept | None:
    items, state = _generators.pop(kept)
    if kept.kind == ASYNC_ITEMS:
        return _keep(_async_close(items), state)
    if inspect.isgenerator(items):
        state.run(_inside_loop, items.close)
    return None


async def _async_close(items: Any) -> None:
    if inspect.isasyncgen(items):
        await items.aclose()


def end() -> None:
    """Cancel the tasks, and drop the object, as the end of any actor does."""
    global _instance
    if _loop.cache_info().currsize:
        _loop().call_soon(_loop().stop)
        run_until_stopped(_loop(), lambda: True)
    _instance = None
