"""The functions that an executor wraps around the user's. They run on a worker, or in a child."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from mpirpc._text import name_of


class Initializer:
    """Runs an initializer, if there is one. Its result is dropped, as it may not be picklable."""

    def __init__(self, function: Callable[..., object] | None) -> None:
        self._function = function
        self.__qualname__ = "a slot's set-up" if function is None else name_of(function)

    def __call__(self, *args: Any) -> object:
        async def finish(coroutine: Any) -> None:
            await coroutine

        result = None if self._function is None else self._function(*args)
        return finish(result) if inspect.iscoroutine(result) else None


class Chunk:
    """Applies a function to several items of a `map`, and gives the list of the results.

    The items' arguments come as one flat series, so that futures among them are at the top level.
    """

    def __init__(self, function: Callable[..., Any], arity: int) -> None:
        self._function, self._arity, self.__qualname__ = function, arity, name_of(function)

    def __call__(self, *arguments: Any) -> Any:
        results, outcomes = [], self._each(arguments)
        for outcome in outcomes:
            results.append(outcome)
            if inspect.iscoroutine(outcome):
                return self._finish(results, outcomes)
        return results

    def _each(self, arguments: tuple[Any, ...]) -> Iterator[Any]:
        gives_future = getattr(self._function, "_mpirpc_async", False) is True
        for start in range(0, len(arguments), self._arity):
            outcome = self._function(*arguments[start : start + self._arity])
            yield outcome.wait() if gives_future else outcome

    async def _finish(self, results: list[Any], outcomes: Iterator[Any]) -> list[Any]:
        """Await the last of `results`, and go on with the remaining items."""
        results[-1] = await results[-1]
        for outcome in outcomes:
            results.append(await outcome if inspect.iscoroutine(outcome) else outcome)
        return results
