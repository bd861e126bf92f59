"""Lets an `await` give a result although its asyncio task has just been cancelled.

Merely catching the CancelledError would lose the cancellation, and a loop of such awaits would run
on. Cancelling the task again at once is wrong too: if the cancellation came from `wait_for` or
`asyncio.timeout`, it must end with their block. Those withdraw their request as the block ends. So
the task is cancelled again at its next wait, and only if the request still stands by then.
"""

from __future__ import annotations

import asyncio
from typing import Any


class TaskCancellation:
    """Make this before the `await`, and use it when that raises CancelledError."""

    def __init__(self) -> None:
        self._task: Any = asyncio.current_task()
        self._earlier = self._requests()

    def _requests(self) -> int:
        return self._task.cancelling() if hasattr(self._task, "cancelling") else 0

    @property
    def can_be_postponed(self) -> bool:
        """False for a cancellation that has been postponed before, so that none is for ever."""
        if hasattr(self._task, "cancelling"):
            return self._requests() > self._earlier
        # Python 3.10 counts no requests. Its `wait_for` makes a task that ends with this `await`.
        return self._task is not None and self._task.get_coro().__qualname__ == "_wrap_awaitable"

    def postpone(self) -> None:
        asyncio.get_running_loop().call_soon(self._cancel_again)

    def _cancel_again(self) -> None:
        if self._requests() > self._earlier and self._task.cancel():
            self._task.uncancel()  # it is the same request, and must not count twice
