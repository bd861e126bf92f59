"""The agent as a caller: it sends calls, and settles them.

Whoever removes a call from `pending` settles it: its answer, its deadline, or a lost rank. `_lock`
guards the deadlines, the credit, and who completes a future.
"""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from mpirpc._protocol import wire
from mpirpc._protocol.credit import Credit
from mpirpc._protocol.deadlines import Deadlines
from mpirpc._protocol.wire import Message
from mpirpc.errors import (
    DeadlineError,
    MpirpcError,
    RemoteError,
    SerializationError,
    WorkerLostError,
)
from mpirpc.rpc._agent.status import Reports
from mpirpc.rpc._calls.endpoint import Messenger, Place
from mpirpc.rpc._handles import rref
from mpirpc.rpc._handles.failure import Failure
from mpirpc.rpc._handles.future import Call, Future, name_of
from mpirpc.rpc._options import Options
from mpirpc.rpc._serialization import codec
from mpirpc.rpc._threads.events import Latch
from mpirpc.rpc._threads.local import local
from mpirpc.rpc._torch_private import AnyFuture, fail_with, is_profiling
from mpirpc.rpc._tracing import spans

Args = Sequence[Any] | None
Kwargs = Mapping[str, Any] | None

_now = time.monotonic


class Caller(Messenger):
    reports: Reports

    def __init__(self, place: Place, options: Options) -> None:
        super().__init__(place, options)
        self.rpc_timeout = options.rpc_timeout
        self.tracer = spans.tracer
        self.pending: dict[int, Call] = {}
        self.deadlines = Deadlines()
        self.creating: dict[int, Any] = {}  # RRefs, kept until their `remote` call is answered
        self.lost: dict[int, str] = {}
        self._lock = threading.RLock()
        self._call_ids = itertools.count()
        self._window = options.max_calls_in_flight
        self._credit: dict[int, Credit] = {}
        self._credit_returned = Latch()
        self._devices = {
            self.workers.rank_of(name): {str(here): str(there) for here, there in pairs.items()}
            for name, pairs in options.device_maps.items()
            if pairs
        }

    def seconds(self, timeout: float | None) -> float:
        """A caller's timeout in seconds, with 0 for none."""
        if timeout is None or timeout == rref.UNSET:
            return self.rpc_timeout
        if not timeout >= 0:
            raise ValueError(f"a timeout is in seconds, 0 for none; not {timeout!r}")
        return timeout

    def call(
        self,
        to: int,
        function: Any,
        args: Args,
        kwargs: Kwargs,
        timeout: float,
        kind: int = wire.CALL,
    ) -> Any:
        call = Call(next(self._call_ids), to, function, self.seconds(timeout), _now())
        if is_profiling():
            with spans.calling(self, "rpc_sync", function, to):
                self._send_and_wait(call, kind, args, kwargs)
        else:
            self._send_and_wait(call, kind, args, kwargs)
        value, failure = self._read(call)
        if failure is not None:
            failure.throw()
        return value

    def _send_and_wait(self, call: Call, kind: int, args: Args, kwargs: Kwargs) -> None:
        data, parts = self._encode_call(call, kind, args, kwargs, False)
        try:
            self._send_call(call, kind, data, parts, 0)
            if not self.scheduler.wait(call, call.deadline):
                self._time_out(call.id)
                self.scheduler.wait(call, None)  # in case its answer came just now
        except BaseException:
            self.pending.pop(call.id, None)
            raise

    def call_async(
        self,
        to: int,
        function: Any,
        args: Args,
        kwargs: Kwargs,
        timeout: float,
        copy: bool = True,
        kind: int = wire.CALL,
        shared: dict[Any, Any] | None = None,
    ) -> Future[Any]:
        """Calls that differ only in `to`, given one dict as `shared`, are pickled once."""
        call = Call(next(self._call_ids), to, function, self.seconds(timeout), _now())
        future: Future[Any] = Future(call)
        call.future, call.caller, call.shared = future, self, shared
        handler = local.handler
        if handler is not None:
            call.lender = handler
            self.scheduler.lend_slot(handler)
        try:
            self._launch(call, "rpc_async", kind, args, kwargs, copy)
        except BaseException:
            if call.id not in self.pending and not call.done:
                call.future = None
                if handler is not None:
                    self.scheduler.reclaim_slot(handler)
            raise
        if handler is not None and not handler.is_async:
            self.scheduler.rouse()  # it may be about to wait where we cannot see, as in `wait_all`
        return future

    def call_remote(
        self, to: int, function: Any, args: Args, kwargs: Kwargs, timeout: float, copy: bool = True
    ) -> rref.RRef[Any]:
        call = Call(next(self._call_ids), to, function, self.seconds(timeout), _now())
        call.creates, cell = self.references.create(to)
        made = self.rref_handle(call.creates, to, cell)
        made._creation = call
        self.creating[call.id] = made
        try:
            self._launch(call, "remote", wire.CALL, args, kwargs, copy)
        except BaseException:
            if call.id not in self.pending:
                self.creating.pop(call.id, None)
                self.references.withdraw(made._id)
            raise
        return made

    def notify(self, to: int, function: Callable[..., object], args: Args) -> None:
        """Have one of our own functions run on a rank, with no answer."""
        encoded = self.encode((function, args, None), "a notice")
        self.send(to, wire.NOTICE, next(self._call_ids), *encoded)

    def _launch(
        self, call: Call, how: str, kind: int, args: Args, kwargs: Kwargs, copy: bool
    ) -> None:
        if is_profiling():
            with spans.calling(self, how, call.function, call.to):
                data, parts = self._encode_call(call, kind, args, kwargs, copy)
        else:
            data, parts = self._encode_call(call, kind, args, kwargs, copy)
        flags: int | None = 0
        if kind == wire.CALL and not call.depth:
            flags = self._spend_credit(call, len(data) if parts is None else len(data) + parts.size)
        if flags is None:
            self.creating.pop(call.id, None)
            self.pending[call.id] = call
            self._time_out(call.id, f", held back by {self._window} calls that have yet to start")
            if call.creates is not None and call.outcome is not None:
                call.outcome.throw()  # an RRef to a value that will never be made is of no use
            return
        self._send_call(call, kind, data, parts, flags)
        if call.deadline is not None:
            with self._lock:
                if call.id in self.pending:
                    self.deadlines.add(call.id, call.deadline)
        if call.depth:
            self.scheduler.expect()
        else:
            self.scheduler.engage()

    def _encode_call(
        self, call: Call, kind: int, args: Args, kwargs: Kwargs, copy: bool
    ) -> tuple[bytes, codec.Parts | None]:
        context = local.context
        if context is not None and not context.ended:
            call.context = context
        call.depth = local.depth
        devices = self._devices.get(call.to) if self._devices and kind == wire.CALL else None
        value = (call.function, args or (), kwargs)
        shared, call.shared = call.shared, None
        if shared is None:
            return self.encode(value, "the call", call.context, devices, copy)
        # In a context each callee needs sends of its own, since each returns a gradient.
        key = (call.context and call.id, str(devices))
        if key not in shared:
            shared[key] = self.encode(value, "the call", call.context, devices, copy)
        return shared[key]

    def _send_call(
        self, call: Call, kind: int, data: bytes, parts: codec.Parts | None, flags: int
    ) -> None:
        to, context, devices = call.to, call.context, None
        if self._devices and kind != wire.SERVICE and to in self._devices:
            devices = {there: here for here, there in self._devices[to].items()}
        if self.tracer is not None:
            call.size = len(data) + (parts.size if parts else 0)
        self.pending[call.id] = call
        if context is None:
            self.send(
                to, kind, call.id, data, parts, flags, call.depth, None, call.creates, devices
            )
        else:
            context.called.add(to)
            self.send(
                to, kind, call.id, data, parts, flags, call.depth, context.id, call.creates, devices
            )
            if context.ended:  # on another thread, whose word of it may have gone first
                self.post(to, wire.CONTEXT_END, context.id)
        if self.closed or to in self.lost:
            self.abandon(call.id)

    def _spend_credit(self, call: Call, size: int) -> int | None:
        """Wait for credit and pay. Returns the call's flags, or None if its time ran out."""
        while True:
            with self._lock:
                credit = self._credit.get(call.to)
                if credit is None:
                    credit = self._credit[call.to] = Credit(self._window)
                if credit.available > 0 or self.closed or call.to in self.lost:
                    return wire.RETURN_CREDIT if credit.spend(call.id, size) else 0
                returned = self._credit_returned
            if not self.scheduler.wait(returned, call.deadline):
                return None

    def wake_senders(self) -> None:
        with self._lock:
            returned, self._credit_returned = self._credit_returned, Latch()
        returned.set()

    def _settle(self, call: Call, outcome: Message | Failure | None) -> None:
        if self.tracer is not None:
            spans.answered(self, call, outcome.size() if isinstance(outcome, Message) else 0)
        if call.future is not None or call.creates is not None:
            with self._lock:
                self.deadlines.cancel(call.id)
        call.outcome = outcome
        call.set()
        if call.creates is not None:
            call.function = call.context = None  # the RRef keeps its call
        elif call.future is not None and not call.is_awaited:
            if call.has_callbacks or call.lender is not None:
                self.scheduler.urgent.append((self.complete, call))
            else:
                self.scheduler.settled.append(call)

    def _fail(self, call: Call, kind: type[Exception], problem: str) -> None:
        failure = Failure.own(kind, f"{self.workers.label(self.rank)}: {problem}")
        if call.creates is not None and kind is DeadlineError:
            failure.unseen = f"remote() of {name_of(call.function)}"
        self._settle(call, failure)
        if call.future is not None:
            self.scheduler.rouse()

    def _time_out(self, call_id: int, why: str = "") -> None:
        call = self.pending.get(call_id)
        if call is None:
            return
        self.reports.timed_out(call)
        if self.pending.pop(call_id, None) is not None:
            self._fail(
                call,
                DeadlineError,
                f"RPC ran for more than its timeout of {call.timeout:g} s: no answer from "
                f"{self.workers.label(call.to)} to {name_of(call.function)}{why}",
            )

    def abandon(self, call_id: int) -> None:
        """Fail a call whose callee is lost, or whose caller has shut down."""
        self.creating.pop(call_id, None)
        call = self.pending.pop(call_id, None)
        if call is None:
            return
        name, callee = name_of(call.function), self.workers.label(call.to)
        if call.to in self.lost:
            self._fail(call, WorkerLostError, f"{callee} {self.lost[call.to]}, so {name} failed")
        else:
            self._fail(call, MpirpcError, f"RPC was shut down before {callee} answered {name}")
        if self.closed:
            self.complete(call)

    def _read(self, call: Call) -> tuple[Any, Failure | None]:
        message, call.outcome = call.outcome, None
        if type(message) is Failure:
            return None, message
        if message.kind == wire.RESULT:
            return self.decode(message, "the result"), None
        try:
            return None, self.decode(message, "the exception")
        except SerializationError:
            summary = message.envelope.label
            return None, Failure(RemoteError, (summary,), summary)

    def await_future(self, call: Call) -> None:
        """Poll for a call's answer, and complete its future here if that is safe."""
        # Callbacks may block, or want the waiter's locks; inference mode would mark the tensors.
        completes_here = not (call.has_callbacks or torch.is_inference_mode_enabled())
        if not call.done:
            call.is_awaited = completes_here
            try:
                self.scheduler.wait(call, None)
            except BaseException:
                call.is_awaited = False
                if call.done:
                    self.scheduler.submit(self.complete, call)
                raise
        if completes_here:
            self.complete(call)
            if not local.depth:
                self.scheduler.engage()
        else:
            self.scheduler.submit(self.complete, call)

    def complete(self, call: Call) -> None:
        """Complete a settled call's future, unless another thread has."""
        with self._lock:
            future, call.future = call.future, None
        if future is None:
            return
        future._call = None
        outer = local.context, local.depth, local.handler
        local.context, local.depth, local.handler = call.context, call.depth or 1, None
        try:
            if torch.is_grad_enabled():
                self._resolve(future, call)
            else:
                with torch.enable_grad():
                    self._resolve(future, call)
        finally:
            local.context, local.depth, local.handler = outer
            if call.lender is not None:
                self.scheduler.reclaim_slot(call.lender)

    def _resolve(self, future: Future[Any], call: Call) -> None:
        try:
            value, failure = self._read(call)
        except SerializationError as error:
            value, failure = None, Failure.own(SerializationError, str(error))
        if future.done():  # by the user's own `set_result`
            return
        if failure is None:
            AnyFuture.set_result(future, value)
            return
        if not self.closed:
            failure.unseen = f"rpc_async() of {name_of(call.function)}"
        fail_with(future, Failure.throw, failure)
