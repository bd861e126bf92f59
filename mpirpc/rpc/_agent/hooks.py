"""What actors, streams and the executor are built on."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from mpirpc._process.interrupts import atomic_or_fatal, came_from_handler
from mpirpc._protocol import wire
from mpirpc._protocol.wire import Message
from mpirpc.errors import LimitError, MpirpcError, SerializationError
from mpirpc.rpc._agent import current
from mpirpc.rpc._agent.agent import Agent
from mpirpc.rpc._calls.caller import Shared, seal
from mpirpc.rpc._calls.request import Request
from mpirpc.rpc._grad.contexts import recording
from mpirpc.rpc._handles.failure import Failure
from mpirpc.rpc._handles.future import Call, Future, Postponed, refuse_own_turn
from mpirpc.rpc._handles.host import Args, Kwargs
from mpirpc.rpc._handles.rref import RRef
from mpirpc.rpc._serialization.codec import Encoded
from mpirpc.rpc._threads.local import local

Address = RRef[Any]  # to a value that has a `mailbox`
Listener = Callable[[Message], object]


class Captured(NamedTuple):
    """A call that has been pickled, and can be sent any number of times."""

    model: Call
    encodings: dict[str, Encoded]  # by device map


def _refuse_context(what: str) -> None:
    if recording.context is not None and not recording.context.ended:
        raise MpirpcError(f"an autograd context cannot follow {what}: start it outside the context")


class Hooks:
    """Those of one `init_rpc`. What sends without being a step is for steps, routes, and our own
    threads."""

    def __init__(self, agent: Agent) -> None:
        endpoint, scheduler = agent.endpoint, agent.scheduler
        self.workers, self.label, self.lifetime = endpoint.workers, endpoint.label, agent.lifetime
        self.tenants, self.lost = endpoint.tenants, agent.pending.lost
        self.on_broken, self.seconds = endpoint.on_broken, agent.caller.seconds
        self.wait, self.caller_polls = scheduler.wait, scheduler.caller_polls
        self.poll, self.running = scheduler.poll, agent.status.running
        self.handle, self.answer = agent.callee.handle, agent.callee.answer
        self.queue, self.send_item = agent.callee.queue, agent.callee.send_item
        self.spawn, self.decode = agent.callee.coroutines.spawn, endpoint.decode
        self._agent, self._endpoint, self._caller = agent, endpoint, agent.caller
        self._scheduler, self._pending = scheduler, agent.pending

    # Calls to a mailbox.

    def call(
        self, address: Address, function: object, args: Args, kwargs: Kwargs, timeout: float
    ) -> Any:
        address._live_host("an actor")
        if local.mailbox is not None:
            refuse_own_turn(address, function)
        return self._caller.call(
            address._owner, function, args, kwargs, timeout, wire.CALL, address
        )

    def call_async(
        self, address: Address, function: object, args: Args, kwargs: Kwargs, timeout: float
    ) -> Future[Any]:
        address._live_host("an actor")
        to = address._owner
        return self._caller.call_async(to, function, args, kwargs, timeout, address=address)

    def call_remote(
        self, address: Address, function: object, args: Args, kwargs: Kwargs, timeout: float
    ) -> RRef[Any]:
        address._live_host("an actor")
        to = address._owner
        return self._caller.call_remote(to, function, args, kwargs, timeout, address=address)

    def call_together(
        self,
        addresses: Sequence[Address],
        call: tuple[object, Args, Kwargs, float],
        *,
        creates: bool = False,
        wait: Callable[[list[Future[Any]]], Any] | None = None,
    ) -> Any:
        """Futures, or RRefs if it `creates`, or what `wait` makes of the futures."""
        for address in addresses:
            address._live_host("an actor")
            if wait is not None:
                refuse_own_turn(address, call[0])
        shared: Shared = {}
        try:
            made = self._agent.together.call(
                addresses, *call, copy=wait is None, creates=creates, shared=shared
            )
            return made if wait is None else wait(made)
        except BaseException as error:
            if wait is not None and came_from_handler(error):
                seal(shared)
            raise

    def open_mailbox(
        self, to: int, function: Callable[..., Address], args: Args, timeout: float
    ) -> Future[Address]:
        """It needs no free slot there."""
        return self._caller.call_async(to, function, args, None, timeout, kind=wire.SERVICE)

    # Streams.

    def prepare_stream(
        self, to: int | Address, function: object, args: Args, kwargs: Kwargs, timeout: float
    ) -> tuple[Call, Encoded]:
        _refuse_context("a stream")
        if isinstance(to, RRef):
            to._live_host("an actor")
            call = self._caller.new_call(to._owner, function, timeout, to)
        else:
            call = self._caller.new_call(to, function, timeout)
        return call, self._caller.encode(call, args, kwargs, True, None)

    @atomic_or_fatal
    def open_stream(self, call: Call, encoded: Encoded, listener: Listener) -> bool:
        """`listener` hears the items and the answer. False if there was no credit in time."""
        flags = 0 if call.depth else self._caller.window.pay(call)
        if flags is None:
            return False
        call.flags, call.deadline = call.flags | flags, None
        self._pending.listeners[call.id] = listener
        self._caller.send_now(call, encoded)
        self._pending.calls.pop(call.id, None)  # `shutdown` does not wait for its end
        return True

    def tell_taken(self, call: Call, count: int) -> None:
        self._endpoint.post(call.to, wire.TAKEN, call.id, count.to_bytes(8, "little"))

    @atomic_or_fatal
    def close_stream(self, call: Call) -> None:
        if self._pending.listeners.pop(call.id, None) is not None:
            self._endpoint.post(call.to, wire.CANCEL, call.id)
        if self._endpoint.spans.tracer is not None:
            self._endpoint.spans.settled(call, None)

    def span(self, request: Request, function: object) -> contextlib.AbstractContextManager[None]:
        """Show the block in traces as work for this request."""
        spans = self._endpoint.spans
        return spans.handling(function, request.source) if spans.tracer else _NO_SPAN

    def has_queue(self, request: Request) -> bool:
        """Whether other calls wait for the turn or the slot that this one has."""
        if request.mailbox is not None:
            return request.mailbox.has_queue
        return bool(self._scheduler.fresh or self._scheduler.nested)

    # Tasks.

    def device_maps(self, ranks: Iterable[int]) -> list[int]:
        """One of these ranks for each device map among them."""
        return list({self._caller.device_map(rank): rank for rank in ranks}.values())

    def capture(self, ranks: list[int], function: object, args: Args, kwargs: Kwargs) -> Captured:
        """`ranks` come from `device_maps`."""
        _refuse_context("an executor's task")
        caller, encodings = self._caller, {}
        for rank in ranks:
            model = caller.new_call(rank, function, 0)
            encodings[caller.device_map(rank)] = caller.encode(model, args, kwargs, True, None)
        return Captured(model, encodings)

    def send_captured(
        self,
        captured: Captured,
        to: int,
        timeout: float,
        on_end: Listener,
        on_settled: Callable[[Call], object],
    ) -> None:
        """`on_end` hears when the handler has ended, even after the timeout. Both are routes."""
        model, encodings = captured
        call = self._caller.new_call(to, model.function, timeout)
        call.flags, call.depth, call.size = model.flags, model.depth, model.size
        call.on_settled, self._pending.listeners[call.id] = on_settled, on_end
        self._caller.send_now(call, encodings[self._caller.device_map(to)])

    def read(self, outcome: Message | Failure | None) -> tuple[Any, Failure | None]:
        """The value of an answer, or else its failure."""
        try:
            return self._pending.read(outcome)
        except (SerializationError, LimitError) as error:
            return None, Failure.own(type(error), str(error))

    def defer(self, function: Callable[[Any], object], argument: object) -> None:
        """Have the pool run this as it runs a future's callback."""
        self._scheduler.urgent.append((_as_callback, (function, argument)))

    def postpone(self, function: Callable[[Any], object], argument: object) -> Postponed:
        """The same, once no caller is polling. Setting its `future` to None withdraws it."""
        postponed = Postponed(functools.partial(_as_callback, (function, argument)))
        self._scheduler.settled.append(postponed)
        return postponed

    def deferral(self, function: Callable[[Any], object], argument: object) -> Callable[[], object]:
        """The same for a finalizer: calling the result runs no Python code."""
        task = (_as_callback, (function, argument))
        return functools.partial(self._scheduler.urgent.append, task)


_NO_SPAN = contextlib.nullcontext()


def _as_callback(task: tuple[Callable[[Any], object], object]) -> None:
    depth, local.depth = local.depth, 1
    try:
        task[0](task[1])
    finally:
        local.depth = depth


def hooks() -> Hooks:
    """Those of the RPC that runs now."""
    agent = current.agent()
    if agent.hooks is None:
        agent.hooks = Hooks(agent)
    return agent.hooks
