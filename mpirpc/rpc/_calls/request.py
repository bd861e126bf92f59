"""A call on its callee, and what other packages provide to run calls in their own way."""

from __future__ import annotations

import time
from collections.abc import Callable, Coroutine
from typing import Any, Protocol

from mpirpc._protocol.wire import Message
from mpirpc.rpc._grad.contexts import Context
from mpirpc.rpc._handles.rref_table import OwnedValue


class DeferredReply:
    """What a function of ours returns if it will see to the answer itself."""


class Mailbox(Protocol):
    """Takes the calls that are addressed to it, in place of the scheduler."""

    plain_streams: set[Any]  # paused streams, whose `break_off(error)` it calls at its end

    def accept(self, request: Request) -> bool:
        """Queue it, and run no user's code. False leaves it to the pool."""

    def resolve(self, function: Any) -> Callable[..., Any]:
        """What to run, given what the caller named."""

    def spawn(self, coroutine: Coroutine[Any, Any, None], is_call: bool) -> None:
        """Start a task, from a call that it runs. `shutdown` waits for it if it `is_call`."""

    @property
    def has_queue(self) -> bool: ...

    @property
    def has_ended(self) -> bool: ...


class StreamListener(Protocol):
    """Hears what a caller says of a call that has started. It must run no user's code."""

    def on_cancel(self) -> None: ...

    def on_taken(self, count: int) -> None: ...


class Request:
    """A call from its arrival to its answer."""

    anchor: object = None  # the RRef that keeps the mailbox alive
    stream_listener: StreamListener | None = None
    is_cancelled = False
    is_abandoned = False  # its caller waits no longer
    began = 0.0

    def __init__(self, message: Message) -> None:
        self.unread = [message]  # whoever pops it decides: the call starts, or is cancelled
        self.key = self.source, self.call_id = message.source, message.call_id
        self.kind, self.flags, self.depth = message.kind, message.flags, message.depth
        self.devices = message.envelope.devices
        self.function: object = None
        self.context: Context | None = None
        self.owned: OwnedValue | None = None  # for `remote`, where the result goes
        self.mailbox: Mailbox | None = None
        self.resume: Callable[[], object] | None = None  # what a `continuation` runs
        self.is_running = False
        self.is_async = False
        self.waits = 0
        self.seconds = 0.0  # in the function itself

    def continuation(self, resume: Callable[[], object], function: object) -> Request:
        """More work for a call that has started, which waits for a turn of its own."""
        made = object.__new__(Request)
        made.unread, made.resume, made.function, made.mailbox = [], resume, function, self.mailbox
        made.key = made.source, made.call_id = self.key
        made.kind, made.flags, made.depth, made.devices = self.kind, 0, self.depth, None
        made.context = made.owned = None
        made.is_running = made.is_async = False
        made.waits, made.seconds, made.began = 0, 0.0, time.monotonic()
        return made
