"""What autograd, nn, optim, weights and the other packages may use of RPC, beside public names.

They import from here and never from rpc's private files, which can then change freely.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mpirpc._memory.gpu import streams
from mpirpc._mpi.transfer.routes import Pair
from mpirpc._process.interrupts import came_from_handler
from mpirpc._protocol.wire import SERVICE
from mpirpc.errors import MpirpcError, SerializationError
from mpirpc.rpc._agent.agent import Agent, is_running
from mpirpc.rpc._api import rpc_async, rpc_sync
from mpirpc.rpc._calls.caller import before_calls
from mpirpc.rpc._calls.endpoint import Unmapped, UnmappedCheck
from mpirpc.rpc._grad.call_graphs import ParameterId, stand_ins
from mpirpc.rpc._grad.constants import Contextless
from mpirpc.rpc._grad.contexts import Context, Delivery, recording
from mpirpc.rpc._grad.nodes import (
    ANCHOR,
    Origin,
    ReceivedLeaf,
    edge_to_node,
    origin_of,
    running,
    upstream_of,
)
from mpirpc.rpc._handles.failure import Failure, error_of, rank_that_raised
from mpirpc.rpc._handles.future import UNSET, Future, on_failure, wait_for_all, wait_until_done
from mpirpc.rpc._handles.rref import Method, RRef
from mpirpc.rpc._serialization import codec
from mpirpc.rpc._serialization.encoder import Reducer, pickling
from mpirpc.rpc._serialization.fingerprint import ReadTolerantFingerprinter, content_of
from mpirpc.rpc._serialization.local_classes import is_copy
from mpirpc.rpc._serialization.packed import Packed, same_devices
from mpirpc.rpc._serialization.returned import update_lock, updates_begun
from mpirpc.rpc._threads.events import Latch
from mpirpc.rpc._threads.thread_state import current_request, local
from mpirpc.rpc._torch_private import (
    AnyFuture,
    fail_with,
    is_any_autocast_enabled,
    is_profiling,
    run_engine,
    without_subclasses,
)
from mpirpc.rpc._tracing.timeline import start as start_trace
from mpirpc.rpc._workers import Worker

__all__ = [
    "ANCHOR",
    "UNSET",
    "AnyFuture",
    "Context",
    "Delivery",
    "Failure",
    "Future",
    "Latch",
    "Method",
    "Origin",
    "ParameterId",
    "Prepickled",
    "RRef",
    "ReadTolerantFingerprinter",
    "ReceivedLeaf",
    "Runtime",
    "Unmapped",
    "Worker",
    "before_calls",
    "call_each",
    "content_of",
    "current_function",
    "default_timeout",
    "edge_to_node",
    "error_of",
    "fail_with",
    "is_alive",
    "is_any_autocast_enabled",
    "is_copy",
    "is_encoding",
    "is_running",
    "nesting_depth",
    "on_failure",
    "origin_of",
    "rank_that_raised",
    "recording",
    "run_engine",
    "running",
    "stand_ins",
    "start_trace",
    "update_lock",
    "updates_begun",
    "upstream_of",
    "wait",
    "wait_for_all",
    "wait_until_done",
    "without_subclasses",
]

_NO_SPAN = contextlib.nullcontext()


class Runtime:
    """A view of the RPC that is running when this object is made.

    It stays bound to that `init_rpc`, even after a `shutdown` and a new start.
    """

    def __init__(self) -> None:
        self._agent = agent = Agent.current()
        self.rank = agent.endpoint.rank
        self.lifetime = agent.lifetime
        self.contexts = agent.endpoint.contexts
        self.deliver = agent.endpoint.deliver

    @property
    def timeout(self) -> float:
        """The default timeout of a call, in seconds. 0 means no limit."""
        return self._agent.caller.rpc_timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._agent.caller.rpc_timeout = self._agent.caller.seconds(seconds)

    @property
    def is_running(self) -> bool:
        return not self._agent.lifetime.is_over

    @property
    def calls_outside_contexts(self) -> int:
        """A count that rises whenever this rank makes a call outside any autograd context."""
        return self._agent.caller.calls_outside_contexts

    def at_shutdown(self, close: Callable[[], object]) -> Callable[[], None]:
        """Have `close` called when RPC ends. Return a function that cancels this."""
        self._agent.shutdown.dependents.add(close)
        return functools.partial(self._agent.shutdown.dependents.discard, close)

    def lost_workers(self) -> frozenset[int]:
        return frozenset(self._agent.pending.lost.copy())

    def wait(self, latch: Latch, deadline: float | None) -> bool:
        """Like the function `wait` below, but for this `init_rpc`."""
        return self._agent.scheduler.wait(latch, deadline)

    def call_service(self, to: int, function: Callable[..., Any], *args: object) -> Any:
        """Call one of mpirpc's own functions, and wait. It runs even if no handler's slot is
        free."""
        return self._agent.caller.call(to, function, args, None, UNSET, SERVICE)

    def start_service(
        self, to: int, function: Callable[..., Any], *args: object, copy: bool = True
    ) -> Future[Any]:
        """Like `call_service`, but return a future."""
        return self._agent.caller.call_async(to, function, args, None, UNSET, copy, SERVICE)

    def notify(self, to: int, function: Callable[..., object], *args: object) -> None:
        """Like `start_service`, but with no answer."""
        self._agent.caller.notify(to, function, args)

    def end_context(self, context_id: int) -> None:
        self._agent.endpoint.end_context(context_id)

    def unpack(self, delivery: Delivery, what: str) -> Any:
        """Unpickle the value of a delivery that has arrived, and let go of its message."""
        message, delivery.message = delivery.message, None
        assert message is not None
        return self._agent.endpoint.decode(message, what)

    def span(self, function: object) -> contextlib.AbstractContextManager[None]:
        """Return a context manager whose block shows in traces as a handler of that function."""
        spans = self._agent.endpoint.spans
        if spans.tracer is None and not is_profiling():
            return _NO_SPAN
        return spans.handling(function, self.rank)

    def use_pickling(
        self, table: Mapping[type, Reducer], wrap: Callable[[Any], object] | None
    ) -> None:
        """Replace the rules for pickling, as in `Codec.use`."""
        self._agent.endpoint.codec.use(table, wrap)

    def unlink_calls(self) -> None:
        """From now on, outside a context, a tensor that requires grad arrives as a new leaf."""
        self._agent.endpoint.for_arguments = self._agent.endpoint.for_results = None

    def on_handler_error(self, callback: Callable[[BaseException], object]) -> None:
        """Have `callback` given each exception that a handler raises on this rank."""
        self._agent.callee.on_error = callback

    def on_unmapped(self, in_call: UnmappedCheck, in_result: UnmappedCheck) -> None:
        """Set the checks for tensors that would arrive on the CPU for want of a device map."""
        self._agent.caller.on_unmapped = in_call
        self._agent.callee.on_unmapped = in_result

    def route_to(self, to: int, source: str, target: str) -> tuple[str, str | None]:
        """Return the route that large buffers take from a device here to a device of a worker.

        The second item says why a trial of CUDA IPC failed, or is None.
        """
        routes = self._agent.endpoint.channel.routes
        pair = Pair(routes.rank, source, self._agent.endpoint.order[to], target)
        return routes.pick(pair), routes.refusals.get(pair)

    def forks(self, uncounted: Sequence[RRef[Any]]) -> list[int]:
        """Return, for each value that this rank owns, its handles here plus the copies lent.

        The handles in `uncounted` are left out. torch calls such references forks.
        """
        own = {rref._id for rref in uncounted if rref._host is self._agent.caller}
        counts = self._agent.endpoint.rrefs.counts.owned_counts()
        return [count - (rref_id in own) for rref_id, count in counts.items()]

    def pending_creations(self) -> int:
        """Return how many `remote` calls of this rank have not been answered yet."""
        return sum(call.creates is not None for call in self._agent.pending.calls.copy().values())


class Prepickled:
    """A value that is pickled now, with some rules beside the usual ones, to be sent in a call.

    Its tensors keep their devices, but not their graphs. All its bytes are copied, however many.
    """

    def __init__(self, value: object, rules: Mapping[type, Reducer]) -> None:
        endpoint = Agent.current().endpoint
        own = codec.Codec({**rules, **endpoint.reducers}, sys.maxsize, endpoint.pool)
        try:
            encoded = own.encode(value, Contextless.STRANDED, same_devices())
        except Exception as error:
            if came_from_handler(error) or isinstance(error, MpirpcError):
                raise
            problem = f"cannot pickle the call: {type(error).__name__}: {error}"
            raise SerializationError(f"{endpoint.label}: {problem}") from error
        self._packed = Packed.copy_of(encoded, endpoint.pool.take)

    def load(self) -> Any:
        return codec.decode(self._packed.message(0))


def call_each(
    function: Callable[..., Any], calls: Sequence[tuple[int, tuple[Any, ...]]]
) -> list[Any]:
    """Call a function once for each (rank, args), all at the same time, and return the results.

    The first error is raised, but only once every call is over. On a GPU, a call to this rank
    itself runs after the work that the caller has queued so far and before its later work,
    whichever streams the caller uses.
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
    """Wait until the latch is set. Return False if `time.monotonic()` reaches the deadline first.

    A handler holds no slot while it waits here.
    """
    return Agent.current().scheduler.wait(latch, deadline)


def default_timeout() -> float:
    """Return the default timeout of a call, in seconds. 0 means no limit."""
    return Agent.current().caller.rpc_timeout


def nesting_depth() -> int:
    """Return 0 outside handlers, and in a handler one more than its caller would get."""
    return local.depth


def current_function() -> object:
    """Return the function that this thread's handler was asked to run, or None."""
    return getattr(current_request(), "function", None)


def is_encoding() -> bool:
    """Whether this thread is pickling a message."""
    return pickling.encoder is not None


def is_alive(rref: RRef[Any]) -> bool:
    """Whether the RPC that an RRef belongs to is still running."""
    return not rref._host.lifetime.is_over
