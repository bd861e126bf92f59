"""The caller's side of a call: pickling it, paying credit for it, and sending it.

There are three forms. `call` waits for the answer, `call_async` returns a future, and `call_remote`
returns an RRef. Once a call is sent, `pending.py` takes over; its docstring draws a call's life.

Each form first pickles the call. That runs users' code, and any exception may stop it, since
nothing has been counted or sent yet. All the rest is one critical section, so a signal's handler
runs only before it, after it, or while it sleeps.

`Caller` has no lock, and any thread may use it.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch

from mpirpc._process.interrupts import atomic_or_fatal
from mpirpc._protocol import wire
from mpirpc._protocol.wire import Message
from mpirpc.rpc._calls.credit_window import CreditWindow
from mpirpc.rpc._calls.endpoint import Endpoint, UnmappedCheck
from mpirpc.rpc._calls.pending import Pending
from mpirpc.rpc._grad.call_graphs import as_they_are_now
from mpirpc.rpc._grad.contexts import Linking, recording
from mpirpc.rpc._grad.nodes import running
from mpirpc.rpc._grad.replay import is_repeated
from mpirpc.rpc._handles import rref
from mpirpc.rpc._handles.failure import Failure
from mpirpc.rpc._handles.future import UNSET, Args, Call, Future, Kwargs
from mpirpc.rpc._options import Options
from mpirpc.rpc._serialization.parts import Encoded, carrying
from mpirpc.rpc._threads.events import Latch
from mpirpc.rpc._threads.thread_state import local
from mpirpc.rpc._torch_private import backward_task, is_profiling

# Lets one call to several workers be pickled once. The key says what an encoding depends on.
SharedEncodings = dict[Hashable, Encoded]

# Once there are stand-ins, this has the function that sends their queued operations first.
before_calls: list[Callable[[], object]] = []

_now, _is_grad_enabled = time.monotonic, torch.is_grad_enabled


def seal(shared: SharedEncodings) -> None:
    """Seal the memory that these calls are sent from, as `Pending.seal` does for one call.

    Their caller has been interrupted while waiting, and may now change the arguments.
    """
    for _, parts in shared.values():
        for loan in parts.loans if parts else ():
            loan.seal()


class Caller:
    shared: rref.Reader  # the agent sets this

    def __init__(self, endpoint: Endpoint, pending: Pending, options: Options) -> None:
        self.rank, self.workers, self.rrefs = endpoint.rank, endpoint.workers, endpoint.rrefs
        self.lifetime, self.on_broken = endpoint.lifetime, endpoint.on_broken
        self.wait: Callable[[Latch, float | None], bool] = endpoint.scheduler.wait
        self.rpc_timeout = options.rpc_timeout
        self.calls_outside_contexts = 0  # only such calls can take a backward pass to a `.grad`
        self.on_unmapped: UnmappedCheck | None = None  # for the tensors of calls
        self._endpoint, self._pending, self._scheduler = endpoint, pending, endpoint.scheduler
        self._call_ids = itertools.count(1)
        # The id of the latest call from a handler or a callback, and not from a stream's generator.
        self.latest_nested_call = 0
        # A callee has a separate queue for nested calls, so they have a separate window. They must
        # never wait for credit that fresh calls have used up.
        self.window = CreditWindow(options.max_calls_in_flight, endpoint)
        self._nested_window = CreditWindow(options.max_calls_in_flight, endpoint)
        pending.on_dropped = self.window.refund
        # The device map for each callee that has one.
        self._devices = {
            self.workers.rank_of(name): {str(here): str(there) for here, there in pairs.items()}
            for name, pairs in options.device_maps.items()
            if pairs
        }

    def seconds(self, timeout: float | None) -> float:
        """Check a user's timeout, and fill in the default. The result is 0 for no limit."""
        if timeout is None or timeout == UNSET:
            return self.rpc_timeout
        if not timeout >= 0:
            raise ValueError(
                f"timeout must be a number of seconds, or 0 for no limit; got {timeout!r}"
            )
        return timeout

    def device_map(self, to: int) -> str:
        """Return a key for the device map to a worker. Calls with equal keys are pickled alike."""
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
        """Make a call, wait for it, and return its result or raise its error.

        The arguments are not copied. With an `address`, the call goes to that actor's mailbox.
        """
        seconds = self.rpc_timeout if timeout is UNSET else self.seconds(timeout)
        call = Call(next(self._call_ids), to, kind, function, seconds, _now(), address)
        if is_profiling():
            with self._endpoint.spans.calling("rpc_sync", call):
                self._send_and_wait(call, self.encode(call, args, kwargs, False, None))
        else:
            self._send_and_wait(call, self.encode(call, args, kwargs, False, None))
        value, failure = self._pending.read(call.outcome)
        if failure is not None:
            # The traceback keeps this frame alive, but need not keep the message.
            call.outcome = None
            failure.throw()
        return value

    @atomic_or_fatal
    def _send_and_wait(self, call: Call, encoded: Encoded) -> None:
        """Send a blocking call, and return once it is settled."""
        window = self._nested_window if call.depth else self.window
        if window.overdrawn and call.kind == wire.CALL and not window.await_room(call):
            self._hold_back(call)
            return
        self._send(call, encoded, 0)
        try:
            if self._scheduler.wait_in_critical_section(call, call.deadline):
                return
            # The deadline has passed. Wait a little longer, for the callee's STATE.
            is_unanswered = self._pending.mark_overdue(call)
            if not self._scheduler.wait_in_critical_section(call, call.deadline):
                self._pending.time_out(call)
                # Another thread may have won the race to settle it, and not have finished yet.
                self._scheduler.wait_in_critical_section(call, None)
            if is_unanswered:
                self._pay_late(call, window)
        except BaseException:
            # Such as Ctrl-C. Nobody will read the answer, so forget the call, and tell its callee.
            if self._pending.calls.pop(call.id, None) is not None:
                self._pending.seal(call)
                self._pay_late(call, window)
                if call.kind == wire.CALL:
                    self._endpoint.post(call.to, wire.OVERDUE, call.id)
            raise

    def _pay_late(self, call: Call, window: CreditWindow) -> None:
        """Charge for a blocking call that its caller has given up on, and that may still be queued.

        The call has gone without the RETURN_CREDIT flag. So an ASK_CREDIT follows it through the
        callee's queue, and asks in its place.
        """
        if call.kind == wire.CALL and window.pay_late(call):
            self._endpoint.send(
                call.to,
                wire.ASK_CREDIT,
                call.id,
                data=b"",
                parts=None,
                flags=wire.RETURN_CREDIT,
                depth=call.depth,
            )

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
        """Start a call, and return its future.

        Calls that differ only in `to` are pickled once, if all are given the same dict as `shared`.
        """
        seconds = self.rpc_timeout if timeout is UNSET else self.seconds(timeout)
        call = Call(next(self._call_ids), to, kind, function, seconds, _now(), address)
        if is_profiling():
            with self._endpoint.spans.calling("rpc_async", call):
                encoded = self.encode(call, args, kwargs, copy, shared)
        else:
            encoded = self.encode(call, args, kwargs, copy, shared)
        if call.inputs:
            call.inputs = as_they_are_now(call.inputs)
        return self.launch(call, encoded)

    @atomic_or_fatal
    def launch(self, call: Call, encoded: Encoded, may_wait: bool = True) -> Future[Any]:
        """Pay for a call that has been pickled, send it, and return its future.

        Unless it `may_wait` for credit, the account may be overdrawn.
        """
        needs_credit = call.kind == wire.CALL and not call.depth
        flags = self.window.pay(call, may_wait) if needs_credit else 0
        future: Future[Any] = Future(call)
        call.future, call.completer = future, self._pending
        # A handler may wait for this future where we cannot see it, such as in torch's `wait_all`.
        # So it counts as waiting from now on: it lends its slot until the future is complete, and
        # another thread takes over the polling.
        handler = call.lender = local.handler
        if handler is not None:
            self._scheduler.lend_slot(handler)
        if flags is None:
            self._hold_back(call)
        else:
            self._send_and_go_on(call, encoded, flags)
        if handler is not None and not handler.is_async:
            self._scheduler.wake_poller()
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
        """Start a call whose result stays on the callee, and return an RRef to that result."""
        call = self.new_call(to, function, timeout, address)
        if is_profiling():
            with self._endpoint.spans.calling("remote", call):
                encoded = self.encode(call, args, kwargs, copy, None)
        else:
            encoded = self.encode(call, args, kwargs, copy, None)
        call.inputs = ()
        made = self.create(call, encoded)
        if made is None:  # it was never sent, so raise now rather than return a useless RRef
            assert isinstance(call.outcome, Failure)
            call.outcome.throw()
        return made

    @atomic_or_fatal
    def create(self, call: Call, encoded: Encoded, may_wait: bool = True) -> rref.RRef[Any] | None:
        """Like `launch`, but return an RRef. Return None if no credit came before the deadline."""
        # While a program makes and drops RRefs in a tight loop, the poller gets few turns, and dead
        # values would pile up on their owners. So release them from here.
        if self.rrefs.has_much_garbage and (freed := self._endpoint.release_rrefs()):
            # The values' finalizers are users' code, so let the pool drop the last references.
            self._scheduler.submit(list.clear, freed)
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
        """Have one of mpirpc's own functions run on a rank, with no answer."""
        self._notify(to, self._endpoint.encode((function, args, None), "a notice"))

    @atomic_or_fatal
    def _notify(self, to: int, encoded: Encoded) -> None:
        self._endpoint.send(to, wire.NOTICE, next(self._call_ids), *encoded)

    def encode(
        self, call: Call, args: Args, kwargs: Kwargs, copy: bool, shared: SharedEncodings | None
    ) -> Encoded:
        """Pickle a call, and record in it this thread's autograd context, depth and grad mode.

        With `copy`, later changes to large arguments cannot reach the message.
        """
        if before_calls:
            before_calls[0]()
        context = recording.context
        linking: Linking = None
        if context is not None and not context.ended:
            call.context = linking = context
            if context.deferred:
                context.run_deferred()
        else:
            self.calls_outside_contexts += 1
        call.depth = local.depth
        if call.depth:
            request: Any = local.handler or local.request
            if request is not None and request.stream_listener is not None:
                call.is_for_stream = True
            else:
                self.latest_nested_call = max(self.latest_nested_call, call.id)
        if call.kind != wire.SERVICE:
            if not _is_grad_enabled():
                call.flags = wire.CONSTANT
            elif linking is None:
                linking = self._endpoint.for_arguments
            if running.is_replaying or (backward_task() >= 0 and is_repeated()):
                call.flags |= wire.REPLAY
        devices = self._devices.get(call.to) if self._devices and call.kind == wire.CALL else None
        value = (call.function, args or (), None if kwargs == {} else kwargs)
        if shared is None:
            encoded = self._endpoint.encode(
                value, "the call", linking, devices, copy, self.on_unmapped
            )
        else:
            # In an autograd context nothing is shared. Each callee returns a gradient of its own,
            # and so needs Send nodes of its own.
            key = (None if call.context is None else call.id, str(devices))
            if key not in shared:
                shared[key] = self._endpoint.encode(
                    value, "the call", linking, devices, copy, self.on_unmapped
                )
            encoded = shared[key]
        if call.address is not None:
            call.flags |= wire.ADDRESSED
            encoded = carrying(encoded, call.address)
        data, parts = encoded
        call.size = len(data)
        if parts is not None:
            call.size, call.inputs = call.size + parts.size, parts.linked
            call.loans = parts.loans if parts.is_borrowed else ()
        return encoded

    def _send(self, call: Call, encoded: Encoded, flags: int) -> None:
        to, context, devices = call.to, call.context, None
        if self._devices and call.kind != wire.SERVICE and to in self._devices:
            # The answer comes back through the inverse map.
            devices = {there: here for here, there in self._devices[to].items()}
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
            call.label,
        )
        # If another thread has ended the context meanwhile, its CONTEXT_END may have gone before
        # this call, which would then revive the context on the callee for good.
        if context is not None and context.ended:
            self._endpoint.post(to, wire.CONTEXT_END, context.id)
        # Check only now that the call is in `calls`. A loss after this point will find it there.
        if self.lifetime.is_over or to in self._pending.lost:
            self._pending.abandon(call)

    def _send_and_go_on(self, call: Call, encoded: Encoded, flags: int) -> None:
        """Send a call that nobody waits for yet, so that the poller must watch its deadline."""
        self._send(call, encoded, flags)
        self._pending.watch(call)
        if call.depth:
            self._scheduler.end_nap()
        else:
            self._scheduler.caller_polls()

    def send_now(self, call: Call, encoded: Encoded) -> None:
        """Send a call without paying for it. Streams and executors bound their calls themselves.

        Call this only from a critical section, a receive callback or one of mpirpc's threads.
        """
        self._send(call, encoded, 0)
        self._pending.watch(call)
        self._scheduler.end_nap()

    def _hold_back(self, call: Call) -> None:
        """Time out a call that got no credit before its deadline, and so was never sent."""
        self._pending.calls[call.id], call.loans = call, ()
        self._pending.time_out(
            call,
            f", held back by {self.window.size} calls that have yet to start "
            "(max_calls_in_flight in Options). It was never sent.",
        )

    def on_credit(self, message: Message) -> None:
        if not self.window.take_back(message.call_id):
            self._nested_window.take_back(message.call_id)

    def stop_calling(self, ranks: Iterable[int]) -> None:
        """Wake the calls that wait for credit with these ranks, and let none wait in future.

        The ranks are lost, or RPC is over, so such calls fail as soon as they are sent.
        """
        for rank in ranks:
            self.window.waive(rank)
            self._nested_window.waive(rank)
