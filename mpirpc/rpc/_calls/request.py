"""`Request`, a call as its callee sees it, and the interfaces of actors and streams to the callee.

Actors and streams are built on top of this package. These protocols let `Callee` use them without
importing them.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Coroutine
from typing import Any, Protocol

from mpirpc._protocol.group_order import MemberOrder
from mpirpc._protocol.wire import Message
from mpirpc.rpc._grad.call_graphs import Arguments
from mpirpc.rpc._grad.contexts import Context
from mpirpc.rpc._handles.rref_table import OwnedValue
from mpirpc.rpc._serialization.captured import Captured


class DeferredReply:
    """Returned by one of mpirpc's own functions that will call `Callee.answer` itself, later."""


class Mailbox(Protocol):
    """An actor's queue. It takes the calls that are addressed to it, in place of the scheduler."""

    instance: object  # the user's object
    # Its open plain generators; it calls their `break_off(error)` at its end.
    plain_streams: set[Any]
    order: MemberOrder[Request] | None  # for `GroupCallee`, once a group has called the actor
    is_closing: bool  # a call that closes it has arrived, and may still be waiting for its turn

    def accept(self, request: Request) -> bool:
        """Queue a request, from a receive callback. Return False if the actor has ended."""

    def resolve(self, function: Any) -> Callable[..., Any]:
        """Return what to run for a request's target, which is usually the name of a method."""

    def spawn(self, coroutine: Coroutine[Any, Any, None], is_call: bool) -> None:
        """Start a task on the actor's event loop, from the actor's own thread.

        A graceful shutdown waits for the task only if it `is_call`.
        """

    @property
    def has_queue(self) -> bool:
        """Whether any call is waiting for its turn."""

    @property
    def has_loop(self) -> bool:
        """Whether the actor's thread runs an event loop."""

    def closed_error(self) -> Exception:
        """Return the error for a call or a stream that the actor's closing has cut off."""

    @property
    def has_ended(self) -> bool:
        """Whether the actor runs nothing any more."""


class StreamListener(Protocol):
    """A stream's producer, which is told of the consumer's CANCEL and TAKEN messages.

    Those two methods are called from receive callbacks, so they must run no users' code.
    """

    def tells_to_stop(self) -> bool:
        """Return what `mpirpc.cancelled()` is to say in the generator."""

    def on_cancel(self) -> None: ...

    def on_taken(self, count: int) -> None: ...


class Request:
    """A call on its callee, from its arrival to its answer."""

    anchor: object = None  # the actor's RRef, which keeps the actor alive until this is answered
    stream_listener: StreamListener | None = None
    arguments: Arguments | None = None  # those that require grad, if it has no context
    captured: Captured | None = None  # if code came with it by value
    target: object = None  # the callable that `function` stands for, from just before its start
    held: Message | None = None  # its message, taken out of `unread` by a HOLD
    is_cancelled = False  # its caller has tried to cancel it, which `mpirpc.cancelled()` reports
    has_asked = False  # its handler has called `mpirpc.cancelled()`
    # A CANCEL, or an OVERDUE, has come for its coroutine, and the event loop has yet to act on it.
    is_cancel_due = is_overdue_due = False
    is_abandoned = False  # its caller waits no longer
    is_cut_off = False  # it has been failed from outside, so its own outcome is dropped
    began = 0.0  # when its function was called

    def __init__(self, message: Message) -> None:
        # The thread that starts the request and the one that cancels it both try to pop the
        # message. A pop is atomic, so exactly one of them succeeds, without a lock.
        self.unread = [message]
        self.key = self.source, self.call_id = message.source, message.call_id
        self.kind, self.flags, self.depth = message.kind, message.flags, message.depth
        self.devices = message.envelope.devices
        self.function: object = None
        self.context: Context | None = None
        self.owned: OwnedValue | None = None  # for `remote`, where the result goes
        self.mailbox: Mailbox | None = None
        self.resume: Callable[[], object] | None = None  # for a `continuation`, what it runs
        # The rest is what `_protocol/admission.py` describes as a `Handler`.
        self.is_running = False
        self.is_async = False
        self.waits = 0
        self.seconds = 0.0

    def continuation(self, resume: Callable[[], object], function: object) -> Request:
        """Return a request that runs `resume()` for this call, and queues as a new call does.

        A stream uses one for each turn of its generator. `function` names it in `diagnose`.
        """
        made = object.__new__(Request)
        made.unread, made.resume, made.function, made.mailbox = [], resume, function, self.mailbox
        made.key = made.source, made.call_id = self.key
        made.kind, made.flags, made.depth, made.devices = self.kind, 0, self.depth, None
        made.context = made.owned = None
        made.stream_listener = self.stream_listener
        made.is_running = made.is_async = False
        made.waits, made.seconds, made.began = 0, 0.0, time.monotonic()
        return made
