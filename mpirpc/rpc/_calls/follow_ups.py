"""The callee's response to messages that follow a call, and to the loss of its caller.

CANCEL, HOLD, RESUME, OVERDUE and TAKEN come on the same ordered channel as their call. So if the
call is not in `Callee.unanswered`, it is over, and cannot still be on its way. Its answer then
serves as the reply.

There is no lock. The one race that matters, between starting a request and cancelling it, is
decided by `Request.unread`. Apart from `lose`, the methods are receive callbacks.
"""

from __future__ import annotations

import functools
import inspect
import types
from typing import Any

from mpirpc._protocol import wire
from mpirpc._protocol.wire import Message
from mpirpc.rpc._calls.callee import Callee
from mpirpc.rpc._calls.endpoint import Endpoint
from mpirpc.rpc._calls.request import Request


class FollowUps:
    def __init__(self, endpoint: Endpoint, callee: Callee) -> None:
        self._endpoint, self._callee = endpoint, callee
        self._unanswered, self._awaited = callee.unanswered, callee.awaited

    def _reply(self, message: Message, state: bytes) -> None:
        self._endpoint.post(message.source, wire.STATE, message.call_id, state)

    def on_cancel(self, message: Message) -> None:
        if (request := self._unanswered.get((message.source, message.call_id))) is None:
            return
        if self._drop(request):
            self._reply(message, wire.DROPPED)
        elif not self._is_coroutine(request):
            self._reply(message, wire.STARTED)
        elif message.body == wire.BLOCKS_LOOP:
            # The coroutine cannot run until its caller has the reply, so decide for it now.
            request.is_cancel_due = not request.has_asked
            self._reply(message, wire.STARTED if request.has_asked else wire.DROPPED)
            self._wake(request)
        else:
            request.is_cancel_due = True
            self._wake(request)

    def _drop(self, request: Request) -> bool:
        """Mark a request as cancelled. Return True if it had not started, and now never will.

        A dropped request stays in its queue, because it may still have to return the credit of
        other calls in its turn.
        """
        request.is_cancelled = True
        if not self._hold(request):
            if request.stream_listener is not None:
                request.stream_listener.on_cancel()
            return False
        self._unanswered.pop(request.key, None)
        request.anchor = request.held = None
        return True

    def _hold(self, request: Request) -> bool:
        """Keep a request from starting. Return False if it has started."""
        try:
            request.held = request.held or request.unread.pop()
        except IndexError:
            return False
        return True

    def _is_coroutine(self, request: Request) -> bool:
        """Whether a request that has started runs a coroutine, or is just about to."""
        # Read this first. By the time that it is reset, the call is in `awaited`.
        target: Any = request.target
        while type(target) is types.MethodType or type(target) is functools.partial:
            target = target.__func__ if type(target) is types.MethodType else target.func
        if type(target) is types.FunctionType and target.__code__.co_flags & inspect.CO_COROUTINE:
            return True
        return request.key in self._awaited

    def _wake(self, request: Request) -> None:
        if (awaited := self._awaited.get(request.key)) is not None:
            awaited.wake()

    def on_hold(self, message: Message) -> None:
        if (request := self._unanswered.get((message.source, message.call_id))) is None:
            return
        can_cancel = self._hold(request) or (self._is_coroutine(request) and not request.has_asked)
        self._reply(message, wire.HELD if can_cancel else wire.NOT_HELD)

    def on_resume(self, message: Message) -> None:
        if (request := self._unanswered.get((message.source, message.call_id))) is None:
            return
        request.is_cancelled = True
        if request.held is None:
            return
        # The request's turn may have passed, or may be just now. So another takes its place.
        again, request.held = Request(request.held), None
        again.flags &= ~wire.RETURN_CREDIT
        again.context, again.is_cancelled = request.context, True
        again.is_abandoned = request.is_abandoned
        self._unanswered[again.key] = again
        self._callee.queue(again)

    def on_overdue(self, message: Message) -> None:
        key = message.source, message.call_id
        if (request := self._unanswered.get(key)) is None:
            if key not in self._awaited:  # a coroutine's result must not be overtaken
                self._reply(message, wire.STARTED)
            return
        request.is_abandoned = True
        if request.unread or request.held is not None:
            self._reply(message, wire.WAITING)
        elif self._is_coroutine(request):
            request.is_overdue_due = True
            self._wake(request)
        else:
            self._reply(message, wire.STARTED)

    def on_taken(self, message: Message) -> None:
        request = self._unanswered.get((message.source, message.call_id))
        if request is not None and request.stream_listener is not None:
            request.stream_listener.on_taken(int.from_bytes(message.body, "little"))

    def lose(self, rank: int) -> None:
        """Mark the calls of a lost caller as abandoned, and close its streams."""
        self._callee.groups.lose(rank)
        for request in self._unanswered.copy().values():
            if request.source == rank:
                request.is_abandoned = True
                self._wake(request)
                if request.stream_listener is not None or request.held is not None:
                    self._drop(request)
