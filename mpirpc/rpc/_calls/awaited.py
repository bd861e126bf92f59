"""A call whose function is `async def`, while its coroutine runs, and the ways to cancel it.

A CANCEL cancels the coroutine at its `await`, as `asyncio.Task.cancel` does. The coroutine may
catch that and return, so the caller hears that the call is cancelled only when it has ended so. A
coroutine that has used `mpirpc.cancelled()` is left to stop by itself, and return what it has.

A timeout does not stop a call, since a long job must not end halfway merely because nobody waits
for it. There is one exception. A coroutine that waits in `asyncio.Queue.get`, and returns a value,
would take the next item only for its answer to be dropped. So it is cancelled. If the call times
out before it starts, the queue may hold an item already, and the coroutine would never wait. So in
that case its code is searched for a call of a queue's `get`.

Receive callbacks only set a flag in the request and call `wake`. All else happens on the event
loop, between two steps of the coroutine, so that no step can race with a decision.
"""

from __future__ import annotations

import asyncio
import dis
import functools
import inspect
import itertools
import types
from collections.abc import Generator
from typing import Any

from mpirpc._protocol import wire
from mpirpc.rpc._calls.endpoint import Endpoint
from mpirpc.rpc._calls.request import Request
from mpirpc.rpc._handles.future import call_soon_on


class AwaitedCall:
    """Awaiting this runs the coroutine."""

    def __init__(self, endpoint: Endpoint, request: Request, name: str, coroutine: Any) -> None:
        self.request, self.name = request, name
        self.is_cancelled = False  # a CANCEL has been passed on to the coroutine
        self._endpoint, self._coroutine = endpoint, coroutine
        self._is_withdrawn = False  # a timeout has cancelled it
        self._task: asyncio.Task[Any] | None = None  # while the coroutine runs

    def wake(self) -> None:
        """Have the event loop act on the request's flags. Any thread may call this."""
        if (task := self._task) is not None:
            call_soon_on(task.get_loop(), self._react)

    def __await__(self) -> Generator[Any, None, Any]:
        # A plain `await` would not do. The task may be due to resume before `_react` gets its turn,
        # and would then take an item that was put in the queue after the cancellation.
        request, coroutine = self.request, self._coroutine
        self._task = asyncio.current_task()
        error: BaseException | None = None
        try:
            while True:
                if (request.is_cancel_due or request.is_abandoned) and self._must_cancel():
                    error = asyncio.CancelledError() if error is None else error
                waits_for = coroutine.send(None) if error is None else coroutine.throw(error)
                error = None
                if request.is_cancel_due or request.is_abandoned:
                    self._react()
                try:
                    yield waits_for
                except BaseException as thrown:
                    error = thrown
        except StopIteration as end:
            return end.value
        finally:
            self._task = error = None

    def _react(self) -> None:
        """While the coroutine waits: cancel it if it must be, and send the replies that are due."""
        if self._task is None:
            return
        if self._must_cancel():
            self._task.cancel()
        if self.request.is_overdue_due:
            self.request.is_overdue_due = False
            self._reply(wire.STARTED)

    def _must_cancel(self) -> bool:
        """Return True if the coroutine is to be cancelled now. That happens once for each cause."""
        request = self.request
        if request.is_cancel_due and not self.is_cancelled:
            request.is_cancel_due = False
            if not request.has_asked or _waits_for_queue(self._coroutine):
                self.is_cancelled = True
                return True
            self._reply(wire.STARTED)
        if self._is_withdrawn or not may_withdraw(request):
            return False
        if not would_take_item(self._coroutine, request.mailbox and request.mailbox.instance):
            return False
        self._is_withdrawn, request.is_overdue_due = True, False
        self._reply(wire.WITHDRAWN)
        return True

    def _reply(self, state: bytes) -> None:
        self._endpoint.post(self.request.source, wire.STATE, self.request.call_id, state)


def may_withdraw(request: Request) -> bool:
    """Whether nobody will get a call's result, so that it must not take a queue's item."""
    # The RRef of a `remote` call would keep the item, and a group's members must stay in step.
    return request.is_abandoned and request.owned is None and not request.flags & wire.IN_GROUP


def would_take_item(coroutine: Any, actor: object) -> bool:
    """Whether a coroutine waits, or is going to wait, for a queue's item that it may return."""
    if inspect.getcoroutinestate(coroutine) == inspect.CORO_CREATED:
        takes_item = _will_get_from_queue(coroutine, actor)
    else:
        takes_item = _waits_for_queue(coroutine)
    return takes_item and _returns_value(coroutine.cr_code)


def _waits_for_queue(coroutine: Any) -> bool:
    """Whether a coroutine waits in `asyncio.Queue.get`, itself or through those that it awaits."""
    while isinstance(coroutine, types.CoroutineType):
        if coroutine.cr_code is asyncio.Queue.get.__code__:
            return True
        coroutine = coroutine.cr_await
    return False


def _will_get_from_queue(coroutine: Any, actor: object) -> bool:
    """Whether a coroutine's own code has `name.get`, for a queue of its actor or its module."""
    attributes = getattr(actor, "__dict__", {})
    scopes = {"LOAD_ATTR": attributes, "LOAD_GLOBAL": coroutine.cr_frame.f_globals}
    return any(
        instruction.argval == "get"
        and before.opname in scopes
        and isinstance(scopes[before.opname].get(before.argval), asyncio.Queue)
        for before, instruction in itertools.pairwise(dis.get_instructions(coroutine.cr_code))
    )


@functools.lru_cache(maxsize=256)
def _returns_value(code: types.CodeType) -> bool:
    """Whether a function can return anything but a constant.

    One that cannot, such as a loop that serves a queue, has its own use for the items.
    """
    return any(
        instruction.opname == "RETURN_VALUE" and before.opname != "LOAD_CONST"
        for before, instruction in itertools.pairwise(dis.get_instructions(code))
    )
