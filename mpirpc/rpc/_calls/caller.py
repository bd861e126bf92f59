"""Sends calls.

A call is pickled first, which any exception may stop. All that follows is one step, so a signal's
handler runs only before it, after it, or while it sleeps.
"""

from __future__ import annotations

import functools
import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch

from mpirpc._process.interrupts import atomic_or_fatal
from mpirpc._protocol import wire
from mpirpc._protocol.credit import Credit
from mpirpc._protocol.wire import Message
from mpirpc.rpc._calls.endpoint import Endpoint, UnmappedCheck
from mpirpc.rpc._calls.pending import Pending
from mpirpc.rpc._grad.contexts import recording
from mpirpc.rpc._grad.nodes import running
from mpirpc.rpc._grad.replay import is_repeated
from mpirpc.rpc._handles import rref
from mpirpc.rpc._handles.failure import Failure
from mpirpc.rpc._handles.future import SENT, UNSET, Args, Call, Future, Kwargs
from mpirpc.rpc._options import Options
from mpirpc.rpc._serialization.codec import Encoded
from mpirpc.rpc._threads.events import Latch
from mpirpc.rpc._threads.scheduler import Scheduler
from mpirpc.rpc._threads.thread_state import local
from mpirpc.rpc._torch_private import backward_task, is_profiling

SharedEncodings = dict[Hashable, Encoded]  # the encodings of one call to several workers

_now, _is_grad_enabled = time.monotonic, torch.is_grad_enabled


def seal(shared: SharedEncodings) -> None:
    """Their caller has been interrupted, and may now change the arguments."""
    for _, parts in shared.values():
        for loan in parts.loans if parts else ():
            loan.seal()


class Caller:
    def __init__(self, endpoint: Endpoint, pending: Pending, options: Options) -> None:
        self.rank, self.workers, self.rrefs = endpoint.rank, endpoint.workers, endpoint.rrefs
        self.lifetime, self.on_broken = endpoint.lifetime, endpoint.on_broken
        self.wait: Callable[[Latch, float | None], bool] = endpoint.scheduler.wait
        self.rpc_timeout = options.rpc_timeout
        self.on_unmapped: UnmappedCheck | None = None  # for the tensors of calls
        self._endpoint, self._pending, self._scheduler = endpoint, pending, endpoint.scheduler
        self._call_ids = itertools.count()
        # Nested calls have a queue of their own, and must never wait for those in the other.
        self.window = CreditWindow(options.max_calls_in_flight, self._scheduler)
        self._nested_window = CreditWindow(options.max_calls_in_flight, self._scheduler)
        self._devices = {
            self.workers.rank_of(name): {str(here): str(there) for here, there in pairs.items()}
            for name, pairs in options.device_maps.items()
            if pairs
        }

    def seconds(self, timeout: float | None) -> float:
        """A caller's timeout in seconds, with 0 for none."""
        if timeout is None or timeout == UNSET:
            return self.rpc_timeout
        if not timeout >= 0:
            raise ValueError(f"a timeout is in seconds, 0 for none; not {timeout!r}")
        return timeout

    def device_map(self, to: int) -> str:
        """Calls to workers for which this is equal are pickled alike."""
        return str(self._devices.get(to)) if self._devices else ""

    def new_call(
        self, to: int, function: object, timeout: float, address: rref.RRef[Any] | None = None
    ) -> Call:
        seconds = self.seconds(timeout)
        return Call(next(self._call_ids), to, wire.CALL, function, seconds, _now(), address)

    def call(
        self,
        to: int,
        function: object,
        args: Args,
        kwargs: Kwargs,
        timeout: float,
        kind: int = wire.CALL,
        address: rref.RRef[Any] | None = None,
    ) -> Any:
        seconds = self.rpc_timeout if timeout is UNSET else self.seconds(timeout)
        call = Call(next(self._call_ids), to, kind, function, seconds, _now(), address)
        if is_profiling():
            with self._endpoint.spans.calling("rpc_sync", call):
                self._send_and_wait(call, self.encode(call, args, kwargs, False, None))
        else:
            self._send_and_wait(call, self.encode(call, args, kwargs, False, None))
        value, failure = self._pending.read(call.outcome)
        if failure is not None:
            call.outcome = None  # the traceback keeps this frame
            failure.throw()
        return value

    @atomic_or_fatal
    def _send_and_wait(self, call: Call, encoded: Encoded) -> None:
        window = self._nested_window if call.depth else self.window
        if window.overdrawn and call.kind == wire.CALL and not window.await_room(call):
            self._hold_back(call)
            return
        self._send(call, encoded, 0)
        try:
            if self._scheduler.wait_in_critical_section(call, call.deadline, call.started):
                return
            is_unanswered = self._pending.mark_overdue(call)
            if not self._scheduler.wait_in_critical_section(call, call.deadline):
                self._pending.time_out(call)
                self._scheduler.wait_in_critical_section(
                    call, None
                )  # another thread may be settling it
            if is_unanswered:
                self._pay_late(call, window)
        except BaseException:
            if self._pending.calls.pop(call.id, None) is not None:
                self._pending.seal(call)
                self._pay_late(call, window)
                if call.kind == wire.CALL:
                    self._endpoint.post(call.to, wire.OVERDUE, call.id)
            raise

    def _pay_late(self, call: Call, window: CreditWindow) -> None:
        if call.kind == wire.CALL and window.pay_late(call):
            ask = (call.to, wire.ASK_CREDIT, call.id, b"", None, wire.RETURN_CREDIT, call.depth)
            self._endpoint.send(*ask)

    def call_async(
        self,
        to: int,
        function: object,
        args: Args,
        kwargs: Kwargs,
        timeout: float,
        copy: bool = True,
        kind: int = wire.CALL,
        shared: SharedEncodings | None = None,
        address: rref.RRef[Any] | None = None,
    ) -> Future[Any]:
        """Calls that differ only in `to`, given one dict as `shared`, are pickled once."""
        seconds = self.rpc_timeout if timeout is UNSET else self.seconds(timeout)
        call = Call(next(self._call_ids), to, kind, function, seconds, _now(), address)
        if is_profiling():
            with self._endpoint.spans.calling("rpc_async", call):
                encoded = self.encode(call, args, kwargs, copy, shared)
        else:
            encoded = self.encode(call, args, kwargs, copy, shared)
        return self.launch(call, encoded)

    @atomic_or_fatal
    def launch(self, call: Call, encoded: Encoded, may_wait: bool = True) -> Future[Any]:
        needs_credit = call.kind == wire.CALL and not call.depth
        flags = self.window.pay(call, may_wait) if needs_credit else 0
        future: Future[Any] = Future(call)
        call.future, call.completer = future, self._pending
        handler = call.lender = local.handler
        if handler is not None:
            self._scheduler.lend_slot(handler)
        if flags is None:
            self._hold_back(call)
        else:
            self._send_and_go_on(call, encoded, flags)
        if handler is not None and not handler.is_async:
            self._scheduler.wake_poller()  # it may wait where we cannot see, as in `wait_all`
        return future

    def call_remote(
        self,
        to: int,
        function: object,
        args: Args,
        kwargs: Kwargs,
        timeout: float,
        copy: bool = True,
        address: rref.RRef[Any] | None = None,
    ) -> rref.RRef[Any]:
        call = self.new_call(to, function, timeout, address)
        if is_profiling():
            with self._endpoint.spans.calling("remote", call):
                encoded = self.encode(call, args, kwargs, copy, None)
        else:
            encoded = self.encode(call, args, kwargs, copy, None)
        made = self.create(call, encoded)
        if made is None:  # an RRef to a value that will never be made is of no use
            assert isinstance(call.outcome, Failure)
            call.outcome.throw()
        return made

    @atomic_or_fatal
    def create(self, call: Call, encoded: Encoded, may_wait: bool = True) -> rref.RRef[Any] | None:
        # In a burst, the poller's turn would come too late.
        if self.rrefs.has_much_garbage and (freed := self._endpoint.release_rrefs()):
            self._scheduler.submit(list.clear, freed)  # their finalizers are users' code
            del freed
        flags = 0 if call.depth else self.window.pay(call, may_wait)
        if flags is None:
            self._hold_back(call)
            return None
        call.creates, owned = self.rrefs.create(call.to)
        made = rref.make_handle(self, call.creates, call.to, owned)
        made._creation = call
        self._send_and_go_on(call, encoded, flags)
        return made

    def notify(self, to: int, function: Callable[..., object], args: Args) -> None:
        """Have one of our own functions run on a rank, with no answer."""
        self._notify(to, self._endpoint.encode((function, args, None), "a notice"))

    @atomic_or_fatal
    def _notify(self, to: int, encoded: Encoded) -> None:
        self._endpoint.send(to, wire.NOTICE, next(self._call_ids), *encoded)

    def encode(
        self, call: Call, args: Args, kwargs: Kwargs, copy: bool, shared: SharedEncodings | None
    ) -> Encoded:
        context = recording.context
        if context is not None and not context.ended:
            call.context = context
        call.depth = local.depth
        if call.kind != wire.SERVICE:
            if not _is_grad_enabled():
                call.flags = wire.CONSTANT
            if running.is_replaying or (backward_task() >= 0 and is_repeated()):
                call.flags |= wire.REPLAY
        devices = self._devices.get(call.to) if self._devices and call.kind == wire.CALL else None
        value = (call.function, args or (), kwargs)
        if shared is None:
            encoded = self._endpoint.encode(
                value, "the call", call.context, devices, copy, self.on_unmapped
            )
        else:
            # In a context each callee needs sends of its own, since each returns a gradient.
            key = (call.context and call.id, str(devices))
            if key not in shared:
                shared[key] = self._endpoint.encode(
                    value, "the call", call.context, devices, copy, self.on_unmapped
                )
            encoded = shared[key]
        if call.address is not None:
            call.flags |= wire.ADDRESSED
            encoded = self._endpoint.codec.carrying(encoded, call.address)
        data, parts = encoded
        call.size = len(data)
        if parts is not None:
            call.size += parts.size
            call.loans = parts.loans if parts.is_borrowed else ()
        return encoded

    def _send(self, call: Call, encoded: Encoded, flags: int) -> None:
        to, context, devices = call.to, call.context, None
        if self._devices and call.kind != wire.SERVICE and to in self._devices:
            devices = {there: here for here, there in self._devices[to].items()}
        call.state = SENT
        self._pending.calls[call.id] = call
        data, parts = encoded
        if context is not None:
            context.called.add(to)
        self._endpoint.send(
            to,
            call.kind,
            call.id,
            data,
            parts,
            flags | call.flags,
            call.depth,
            None if context is None else context.id,
            call.creates,
            devices,
        )
        if context is not None and context.ended:  # another thread's word of it may have gone first
            self._endpoint.post(to, wire.CONTEXT_END, context.id)
        if self.lifetime.is_over or to in self._pending.lost:
            self._pending.abandon(call)

    def _send_and_go_on(self, call: Call, encoded: Encoded, flags: int) -> None:
        self._send(call, encoded, flags)
        if call.deadline is not None:
            self._pending.watch_deadline(call.id, call.deadline)
        if call.depth:
            self._scheduler.end_nap()
        else:
            self._scheduler.caller_polls()

    def send_now(self, call: Call, encoded: Encoded) -> None:
        """Inside a step or a route. It needs no credit: whoever sends it bounds such calls."""
        self._send(call, encoded, 0)
        if call.deadline is not None:
            self._pending.watch_deadline(call.id, call.deadline)
        self._scheduler.end_nap()

    def _hold_back(self, call: Call) -> None:
        """Time a call out that was never sent."""
        self._pending.calls[call.id], call.loans = call, ()
        self._pending.time_out(
            call,
            f", held back by {self.window.size} calls that have yet to start "
            "(max_calls_in_flight in Options). It was never sent.",
        )

    def on_credit(self, message: Message) -> None:
        if not self.window.take_back(message.source, message.call_id):
            self._nested_window.take_back(message.source, message.call_id)

    def stop_calling(self, ranks: Iterable[int]) -> None:
        """Calls to these ranks fail from now on, so none waits for credit."""
        for rank in ranks:
            self.window.waive(rank)
            self._nested_window.waive(rank)


class CreditWindow:
    def __init__(self, size: int, scheduler: Scheduler) -> None:
        self.size = size
        self.overdrawn: set[int] = set()  # workers to which blocking calls must wait too
        self._wait = scheduler.wait_in_critical_section
        self._lock = threading.RLock()
        self._accounts: defaultdict[int, Credit] = defaultdict(functools.partial(Credit, size))
        self._gone: set[int] = set()  # a call to these fails at once, so none waits
        self._changed = Latch()

    def pay(self, call: Call, may_wait: bool = True) -> int | None:
        """Wait for credit and pay. Returns the call's flags, or None if its time ran out."""
        while True:
            with self._lock:
                credit, changed = self._accounts[call.to], self._changed
                if credit.available > 0 or not may_wait:
                    return wire.RETURN_CREDIT if credit.spend(call.id, call.size) else 0
                if call.to in self._gone:
                    return 0
            if not self._wait(changed, call.deadline):
                return None

    def await_credit(self, call: Call) -> bool:
        """Wait as `pay` does, and pay nothing. False if its time ran out."""
        while True:
            with self._lock:
                if self._accounts[call.to].available > 0 or call.to in self._gone:
                    return True
                changed = self._changed
            if not self._wait(changed, call.deadline):
                return False

    def pay_late(self, call: Call) -> bool:
        """Pay for a call that nobody waits for any more. True if credit must be asked back."""
        with self._lock:
            credit = self._accounts[call.to]
            must_ask = credit.spend(call.id, call.size)
            if credit.available <= 0 and call.to not in self._gone:
                self.overdrawn.add(call.to)
            return must_ask

    def await_room(self, call: Call) -> bool:
        """For a blocking call. False if its time ran out."""
        while True:
            with self._lock:
                if call.to not in self.overdrawn:
                    return True
                changed = self._changed
            if not self._wait(changed, call.deadline):
                return False

    def take_back(self, callee: int, call_id: int) -> bool:
        """This call has started. False if it was not paid for here."""
        with self._lock:
            credit = self._accounts[callee]
            if not credit.started(call_id):
                return False
            if credit.available > 0:
                self._reopen(callee)
            return True

    def waive(self, callee: int) -> None:
        with self._lock:
            self._gone.add(callee)
            self._reopen(callee)

    def _reopen(self, callee: int) -> None:
        self.overdrawn.discard(callee)
        changed, self._changed = self._changed, Latch()
        changed.set()
