"""All that other packages may use of RPC, beside its public names."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mpirpc._memory.gpu import streams
from mpirpc._mpi.transfer.routes import Pair
from mpirpc._protocol.wire import SERVICE
from mpirpc.rpc._agent.agent import Agent, is_running
from mpirpc.rpc._api import rpc_async, rpc_sync
from mpirpc.rpc._calls.endpoint import Unmapped, UnmappedCheck
from mpirpc.rpc._grad.contexts import Context, Delivery, recording
from mpirpc.rpc._grad.nodes import Origin, edge_to_node, origin_of, running, upstream_of
from mpirpc.rpc._handles.failure import Failure, error_of, rank_that_raised
from mpirpc.rpc._handles.future import UNSET, Future, on_failure, wait_for_all, wait_until_done
from mpirpc.rpc._handles.rref import Method, RRef
from mpirpc.rpc._serialization.encoder import Reducer, pickling
from mpirpc.rpc._threads.events import Latch
from mpirpc.rpc._threads.thread_state import current_request, local
from mpirpc.rpc._torch_private import AnyFuture, fail_with, is_profiling
from mpirpc.rpc._tracing.timeline import start as start_trace
from mpirpc.rpc._workers import Worker

__all__ = [
    "UNSET",
    "AnyFuture",
    "Context",
    "Delivery",
    "Failure",
    "Future",
    "Latch",
    "Method",
    "Origin",
    "Runtime",
    "Unmapped",
    "Worker",
    "call_each",
    "current_function",
    "default_timeout",
    "edge_to_node",
    "error_of",
    "fail_with",
    "is_encoding",
    "is_running",
    "nesting_depth",
    "on_failure",
    "origin_of",
    "rank_that_raised",
    "recording",
    "running",
    "start_trace",
    "upstream_of",
    "wait",
    "wait_for_all",
    "wait_until_done",
]


class Runtime:
    """The RPC that runs now. After `shutdown` this stays bound to the one that has ended."""

    def __init__(self) -> None:
        self._agent = agent = Agent.current()
        self.rank = agent.endpoint.rank
        self.lifetime = agent.lifetime
        self.contexts = agent.endpoint.contexts
        self.deliver = agent.endpoint.deliver

    @property
    def timeout(self) -> float:
        """The seconds that a call may take. 0 means for ever."""
        return self._agent.caller.rpc_timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._agent.caller.rpc_timeout = self._agent.caller.seconds(seconds)

    @property
    def is_running(self) -> bool:
        return not self._agent.lifetime.is_over

    def at_shutdown(self, close: Callable[[], object]) -> Callable[[], None]:
        """Have this called when RPC ends. Returns what cancels that."""
        self._agent.shutdown.dependents.add(close)
        return functools.partial(self._agent.shutdown.dependents.discard, close)

    def lost_workers(self) -> frozenset[int]:
        return frozenset(self._agent.pending.lost.copy())

    def wait(self, latch: Latch, deadline: float | None) -> bool:
        return self._agent.scheduler.wait(latch, deadline)

    def call_service(self, to: int, function: Callable[..., Any], *args: object) -> Any:
        """Call a function of ours, which needs no free handler's slot."""
        return self._agent.caller.call(to, function, args, None, UNSET, SERVICE)

    def start_service(self, to: int, function: Callable[..., Any], *args: object) -> Future[Any]:
        return self._agent.caller.call_async(to, function, args, None, UNSET, kind=SERVICE)

    def notify(self, to: int, function: Callable[..., object], *args: object) -> None:
        """Like `start_service`, with no answer."""
        self._agent.caller.notify(to, function, args)

    def end_context(self, context_id: int) -> None:
        self._agent.endpoint.end_context(context_id)

    def unpack(self, delivery: Delivery, what: str) -> Any:
        """Take the value out of a delivery that has come."""
        message, delivery.message = delivery.message, None
        assert message is not None
        return self._agent.endpoint.decode(message, what)

    def span(self, function: object) -> contextlib.AbstractContextManager[None]:
        """Show the block in traces as a handler."""
        spans = self._agent.endpoint.spans
        if spans.tracer is None and not is_profiling():
            return contextlib.nullcontext()
        return spans.handling(function, self.rank)

    def use_pickling(
        self, table: Mapping[type, Reducer], wrap: Callable[[Any], object] | None
    ) -> None:
        self._agent.endpoint.codec.use(table, wrap)

    def on_handler_error(self, callback: Callable[[BaseException], object]) -> None:
        self._agent.callee.on_error = callback

    def on_unmapped(self, in_call: UnmappedCheck, in_result: UnmappedCheck) -> None:
        """Set the checks for tensors that would arrive on the CPU for want of a device map."""
        self._agent.caller.on_unmapped = in_call
        self._agent.callee.on_unmapped = in_result

    def route_to(self, to: int, source: str, target: str) -> tuple[str, str | None]:
        """The route of large buffers between two devices, and why a trial of CUDA IPC failed."""
        routes = self._agent.endpoint.channel.routes
        pair = Pair(routes.rank, source, self._agent.endpoint.order[to], target)
        return routes.pick(pair), routes.refusals.get(pair)

    def forks(self, uncounted: Sequence[RRef[Any]]) -> list[int]:
        """For each value that this rank owns, its handles here and the copies that it lent."""
        own = {rref._id for rref in uncounted if rref._host is self._agent.caller}
        counts = self._agent.endpoint.rrefs.counts.owned_counts()
        return [count - (rref_id in own) for rref_id, count in counts.items()]

    def pending_creations(self) -> int:
        return sum(call.creates is not None for call in self._agent.pending.calls.copy().values())


def call_each(
    function: Callable[..., Any], calls: Sequence[tuple[int, tuple[Any, ...]]]
) -> list[Any]:
    """Call a function on each rank with its arguments, all at once, and return the results.

    The first error is raised, but only once every call is over. On a GPU, a call to this rank
    comes after the caller's work so far and before its later work, whatever its streams.
    """
    if streams.is_started() and any(to == Agent.current().endpoint.rank for to, _ in calls):
        streams.lead_default()
        try:
            return _call_each(function, calls)
        finally:
            streams.follow_default()
    return _call_each(function, calls)


def _call_each(
    function: Callable[..., Any], calls: Sequence[tuple[int, tuple[Any, ...]]]
) -> list[Any]:
    if len(calls) == 1:
        return [rpc_sync(calls[0][0], function, calls[0][1])]
    return wait_for_all([rpc_async(to, function, args, copy=False) for to, args in calls])


def wait(latch: Latch, deadline: float | None) -> bool:
    """Wait until `latch.set()`, holding no handler's slot. False if `time.monotonic()` ran out."""
    return Agent.current().scheduler.wait(latch, deadline)


def default_timeout() -> float:
    """The seconds that a call may take. 0 means for ever."""
    return Agent.current().caller.rpc_timeout


def nesting_depth() -> int:
    """0 outside handlers, and in a handler one more than in its caller."""
    return local.depth


def current_function() -> object:
    """What the handler on this thread was asked to run, if there is one."""
    return getattr(current_request(), "function", None)


def is_encoding() -> bool:
    """Whether this thread is pickling a message."""
    return pickling.encoder is not None
