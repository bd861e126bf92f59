"""Tracks this rank's calls from the moment they are sent until their futures are complete.

A call is in one of four states:

                 credit                deadline passes
    QUEUED ----------------> SENT -----------------------> OVERDUE
      |                       |                               |
      | no credit before      | RESULT or FAILURE arrives,    | STATE or the answer arrives,
      | the deadline          | CANCEL drops the call,        | 0.1 s pass with neither,
      |                       | the callee is lost,           | the callee is lost,
      |                       | or RPC ends                   | or RPC ends
      |                       v                               |
      +------------------> SETTLED <--------------------------+

`caller.py` takes a call from QUEUED to SENT, and this file makes the other transitions. An OVERDUE
call has already timed out. The state exists so that the error can say whether the handler had
started: the caller sends OVERDUE, and the callee replies with STATE. Only a coroutine's result is
still accepted before that reply, since it may be an item that the coroutine has taken from a queue.
Only users' calls go through it. A fetch or a service goes straight to SETTLED when its time is up.

Several threads may race to settle a call, say one with its answer and one with its deadline. The
one that removes it from `calls` wins, and the others do nothing. Two kinds of call leave `calls`
without being settled: the call that opens a stream, and an `rpc_sync` whose wait was interrupted.

Settling only stores the outcome and wakes the waiters, because it usually happens in a receive
callback, where no user's code may run. Completing the call's future is a second act, which
unpickles the result and runs the future's callbacks. That is done by the thread that waits for the
future, or else by the pool.

Nearly every call is answered in time, so a heap of deadlines would cost each call an insertion and
a removal for nothing. Only the earliest deadline is kept, and an answer leaves it as it is. When it
passes, `expire` searches the calls that are left.

`_lock` guards that deadline, the transition to OVERDUE, and the choice of the thread that completes
a future.
"""

from __future__ import annotations

import math
import operator
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any

import torch

from mpirpc._memory.gpu import streams
from mpirpc._process.interrupts import atomic_or_fatal, came_from_handler, interruptible
from mpirpc._protocol import wire
from mpirpc._protocol.wire import Message
from mpirpc._text import name_of
from mpirpc.errors import (
    DeadlineError,
    LimitError,
    MpirpcError,
    RemoteError,
    SerializationError,
    WorkerLostError,
)
from mpirpc.rpc._calls.endpoint import Endpoint
from mpirpc.rpc._grad.contexts import recording
from mpirpc.rpc._handles.failure import Failure
from mpirpc.rpc._handles.future import SECONDS_FOR_REPLY, Call, Future, PostponedWork, Reply
from mpirpc.rpc._threads.events import Latch
from mpirpc.rpc._threads.thread_state import local
from mpirpc.rpc._torch_private import AnyFuture, fail_with, on_each_read

_SECONDS_TO_SAY_WHY = SECONDS_FOR_REPLY  # how long an OVERDUE call waits for its callee's STATE
# After `expire` has searched n calls, the next search waits at least n times this long. Otherwise,
# many calls that time out one after another would keep the poller searching.
_SECONDS_PER_SEARCHED = 1e-6
_WHY_LATE = {
    wire.WAITING: ". The call had not started, and will still run.",
    wire.STARTED: ". The call had started. The worker is alive, but the function is slow or stuck.",
    wire.WITHDRAWN: ". The call was waiting for an item of a queue, and has been cancelled.",
    None: ". The worker did not say whether the call had started.",
}

_deadline_of = operator.attrgetter("deadline")


class Pending:
    def __init__(self, endpoint: Endpoint, on_timeout: Callable[[Call], None]) -> None:
        self.calls: dict[int, Call] = {}
        # By call id, a receive callback for the call's ITEMs and its answer. Streams and executors
        # use these, since they need the answer even when the call is no longer in `calls`.
        self.listeners: dict[int, Callable[[Message], object]] = {}
        self.next_deadline = math.inf  # no watched call is to be timed out before this
        # By rank, the reason as the rest of a sentence: "has shut down".
        self.lost: dict[int, str] = {}
        self.on_broken = endpoint.on_broken
        self._endpoint, self._scheduler = endpoint, endpoint.scheduler
        self._lifetime, self._spans = endpoint.lifetime, endpoint.spans
        self._on_timeout = on_timeout
        self.on_dropped: Callable[[Call], object]  # `Caller` sets this, to get the credit back
        self._lock = threading.RLock()

    def watch(self, call: Call) -> None:
        """Have the poller time out a call that is in `calls`, if it has a deadline."""
        if (deadline := call.deadline) is not None:
            call.is_watched = True
            if deadline < self.next_deadline:
                with self._lock:
                    self.next_deadline = min(self.next_deadline, deadline)

    def watched(self) -> list[Any]:
        return [call for call in self.calls.copy().values() if call.is_watched]

    def on_answer(self, message: Message) -> None:
        if self.listeners and (listener := self.listeners.pop(message.call_id, None)):
            listener(message)
        if (call := self.calls.get(message.call_id)) is None:
            return
        if message.flags & wire.FROM_COROUTINE:
            if (future := call.future) is not None:
                future._is_from_coroutine = True
        elif call.is_overdue:
            self.time_out(call, _WHY_LATE[wire.STARTED])
            return
        if message.rrefs:  # the last may be to the call's graph
            message.graph_end = call.inputs, call.address, call.timeout
        call.inputs = ()
        self._settle(call, message if call.creates is None else None)

    def on_item(self, message: Message) -> None:
        if listener := self.listeners.get(message.call_id):
            listener(message)

    def on_state(self, message: Message) -> None:
        """Act on the callee's reply to a CANCEL, a HOLD or an OVERDUE."""
        state = bytes(message.body)
        if state == wire.DROPPED and (listener := self.listeners.pop(message.call_id, None)):
            listener(message)
        if (call := self.calls.get(message.call_id)) is None:
            return
        if state == wire.DROPPED:
            self._on_cancelled(call)
        elif call.is_overdue and state in _WHY_LATE:
            self.time_out(call, _WHY_LATE[state])
        elif call.replies is not None:
            kind = wire.HOLD if state in (wire.HELD, wire.NOT_HELD) else wire.CANCEL
            if (reply := call.replies.get(kind)) is not None:
                reply.state = state
                reply.set()

    def _on_cancelled(self, call: Call) -> None:
        self.on_dropped(call)
        if (future := call.future) is not None:
            future._is_cancelled = True
            problem = f"{name_of(call.function)} was cancelled"
            if not self._fail(call, CancelledError, problem):  # its deadline has come first
                future._is_cancelled = False
        elif call.on_settled is not None:
            self._fail(call, CancelledError, f"{name_of(call.function)} was cancelled")

    @atomic_or_fatal
    def follow_up(self, call: Call, kind: int, will_block: bool = False) -> Reply:
        """Send a CANCEL, a HOLD or a RESUME for a call, unless that has been done.

        Return a latch for the callee's reply. Say whether this thread `will_block` until then.
        """
        with self._lock:
            replies = call.replies or {}
            is_first = kind not in replies
            if is_first:  # a new dict, since `_settle` reads the old one without the lock
                call.replies = replies = {**replies, kind: Reply()}
        blocks_loop = will_block and kind == wire.CANCEL and self._runs_loop_of(call)
        if call.done:
            replies[kind].set()
        # A call that is held must be let go even if it has timed out meanwhile.
        if (is_first or blocks_loop) and (not call.done or wire.HOLD in replies):
            self._endpoint.post(call.to, kind, call.id, wire.BLOCKS_LOOP if blocks_loop else b"")
            self._scheduler.end_nap()
        return replies[kind]

    def _runs_loop_of(self, call: Call) -> bool:
        """Whether a coroutine of this call would run on the current thread."""
        if call.to != self._endpoint.rank:
            return False
        if (address := call.address) is None:
            return local.runs_shared_loop
        return address._owned.value.mailbox is local.mailbox

    def wait(self, latch: Latch, deadline: float | None) -> bool:
        return self._scheduler.wait(latch, deadline)

    def _settle(self, call: Call, outcome: Message | Failure | None) -> bool:
        """Store a call's outcome, wake its waiters, and see that its future will be completed.

        Return False if another thread has settled the call first.
        """
        try:
            if self.calls.pop(call.id, None) is None:
                return False
            if self._spans.tracer is not None:
                self._spans.settled(call, outcome)
            call.outcome, call.loans, call.address = outcome, (), None
            call.set()
            if call.replies is not None:
                for reply in call.replies.values():
                    reply.set()
            if call.creates is not None:
                # Its RRef keeps the call, but need not keep these.
                call.function = call.context = None
            elif call.on_settled is not None:
                call.on_settled(call)
            elif call.future is not None and not call.is_awaited:
                # Callbacks and a lent slot must not wait for someone to read the future.
                if call.has_callbacks or call.lender is not None:
                    self._scheduler.urgent.append((self.complete, call))
                else:
                    self._scheduler.settled.append(call)
            return True
        except BaseException:
            # RPC now fails as a whole. Put the call back, so that `close` fails its future too.
            self.calls[call.id] = call
            raise

    def _fail(self, call: Call, kind: type[Exception], problem: str) -> bool:
        """Settle a call with an error of this rank's own. Return False if it is settled already."""
        self.seal(call)
        failure = Failure.own(kind, f"{self._endpoint.label}: {problem}")
        if call.creates is not None and kind is DeadlineError:
            failure.warn_unless_seen(f"remote() of {name_of(call.function)}")
        if not self._settle(call, failure):
            failure.mark_seen()
            return False
        if call.future is not None:
            self._scheduler.wake_poller()
        return True

    def seal(self, call: Call) -> None:
        """Guard a call's arguments, now that its caller has stopped waiting for it.

        Large arguments are sent from the program's own memory, which the program may now change
        while the send is still under way. Sealing takes a hash of that memory. If the hash differs
        once the last byte has gone, the call fails on its callee, and the handler never sees the
        mixture.
        """
        endpoint = self._endpoint
        if call.loans and (call.to in endpoint.held or endpoint.channel.is_lending(call.to)):
            for loan in call.loans:
                loan.seal()

    def mark_overdue(self, call: Call) -> bool:
        """Note that a call's deadline has passed. Return False if it has been settled meanwhile.

        A user's call becomes OVERDUE, and gets a short new deadline for its callee's STATE. Any
        other kind of call stays as it is, and is timed out by the caller of this method.
        """
        with self._lock:
            if call.id not in self.calls:
                return False
            if call.kind != wire.CALL:
                return True
            call.is_overdue, call.deadline = True, time.monotonic() + _SECONDS_TO_SAY_WHY
        self._endpoint.post(call.to, wire.OVERDUE, call.id)
        self._scheduler.end_nap()
        return True

    def time_out(self, call: Call, why: str = "") -> bool:
        """Settle a call with a DeadlineError. Return False if another thread has settled it."""
        if call.is_overdue and not why:
            why = _WHY_LATE[None]
        if call.id not in self.calls:
            return False
        self._on_timeout(call)
        return self._fail(
            call,
            DeadlineError,
            f"RPC ran for more than its timeout of {call.timeout:g} s: no answer from "
            f"{self._endpoint.workers.label(call.to)} to {name_of(call.function)}{why}",
        )

    def expire(self) -> None:
        """Advance each call whose deadline has passed: to OVERDUE, or from there to SETTLED."""
        with self._lock:
            if (now := time.monotonic()) < self.next_deadline:
                return
            self.next_deadline = math.inf  # first, so that no `watch` skips a call that we miss
            watched = self.watched()
            expired = sorted((it for it in watched if it.deadline <= now), key=_deadline_of)
            for call in expired:
                call.is_watched = False
            earliest = min((it.deadline for it in watched if it.is_watched), default=math.inf)
            earliest = max(earliest, now + _SECONDS_PER_SEARCHED * len(watched))
            self.next_deadline = min(self.next_deadline, earliest)  # a finalizer may have set it
        for call in expired:
            if call.is_overdue or call.kind != wire.CALL:
                self.time_out(call)
            elif self.mark_overdue(call):
                self.watch(call)

    def abandon(self, call: Call) -> None:
        """Fail a call because its callee is lost, or because RPC is over on this rank."""
        name, callee = name_of(call.function), self._endpoint.workers.label(call.to)
        if call.to in self.lost:
            self._fail(call, WorkerLostError, f"{callee} {self.lost[call.to]}, so {name} failed")
        elif self._lifetime.failure is None:
            self._fail(call, MpirpcError, f"RPC was shut down before {callee} answered {name}")
        else:
            self._fail(call, MpirpcError, f"RPC {self._lifetime.ending}, so {name} failed")
        if self._lifetime.is_over and call.done:
            self.complete(call)

    def close(self) -> None:
        """Fail the remaining calls and complete every future, since the pool no longer will."""
        for call in self.calls.copy().values():
            self.abandon(call)
        settled: list[Any] = [*self._scheduler.settled.copy()]
        settled += [call for task, call in self._scheduler.urgent.copy() if task == self.complete]
        for call in settled:
            self.complete(call)
        self._scheduler.settled.clear()
        self._scheduler.urgent.clear()

    @interruptible
    def read(self, message: Message | Failure | None) -> tuple[Any, Failure | None]:
        """Unpickle a call's outcome. Return (the value, None), or (None, the failure).

        Raise if a result cannot be unpickled. An exception that cannot be becomes a RemoteError.
        """
        if not isinstance(message, Message):
            return None, message
        if message.kind == wire.RESULT:
            return self._endpoint.decode(message, "the result"), None
        try:
            return None, self._endpoint.decode(message, "the exception")
        except (SerializationError, LimitError):
            summary = str(message.envelope.label)
            return None, Failure(RemoteError, (summary,), summary, message.source)

    def try_read(self, outcome: Message | Failure | None) -> tuple[Any, Failure | None]:
        """Like `read`, but a result that cannot be unpickled is returned as a failure."""
        try:
            return self.read(outcome)
        except (SerializationError, LimitError) as error:
            return None, Failure.own(type(error), str(error))

    @atomic_or_fatal
    def await_future(self, call: Call, deadline: float | None = None) -> bool:
        """Wait for a call to be settled, and complete its future on this thread if that is safe.

        Return False if the deadline came first.
        """
        # Leave it to the pool if the future has callbacks, which may block or need the locks that
        # this thread holds. Likewise in inference mode, which would mark the result's tensors.
        completes_here = not (call.has_callbacks or torch.is_inference_mode_enabled())
        try:
            if not call.done:
                call.is_awaited = completes_here
                if not self._scheduler.wait_in_critical_section(call, deadline):
                    call.is_awaited = False
                    if not call.done:
                        return False
            if not completes_here:
                self._complete_elsewhere(call)
                return True
            self.complete(call)
            if not local.depth:
                self._scheduler.caller_polls()
            return True
        except BaseException:
            call.is_awaited = False
            if call.done:
                self._complete_elsewhere(call)
            else:
                self.seal(call)
            raise

    @atomic_or_fatal
    def expect_callback(self, call: Call) -> None:
        """Note that a call's future gets a callback, so that only the pool may complete it."""
        call.has_callbacks = True
        if call.done:
            self._complete_elsewhere(call)

    def _complete_elsewhere(self, call: Call) -> None:
        """Have the pool complete a call's future, or do it here if the pool has ended."""
        self._scheduler.submit(self.complete, call)
        if self._lifetime.is_over:
            self.complete(call)

    def complete(self, call: Call | PostponedWork) -> None:
        """Complete a settled call's future, unless another thread has. Or run postponed work.

        If a signal's exception stops this, the call is left as it was, and the caller of this
        method must see that it is tried again.
        """
        if isinstance(call, PostponedWork):
            work, call.future = call.future, None
            if work is not None:
                work()
            return
        outer, future = (recording.context, local.depth, local.handler), None
        try:
            with self._lock:
                future, call.future = call.future, None
            if future is None:
                return
            # The future's callbacks run in the call's autograd context. They hold no slot, and the
            # calls that they make count as nested.
            recording.context, local.depth, local.handler = call.context, call.depth or 1, None
            if torch.is_grad_enabled():
                self._resolve(future, call)
            else:
                with torch.enable_grad():
                    self._resolve(future, call)
            recording.context, local.depth, local.handler = outer
        except BaseException as error:
            recording.context, local.depth, local.handler = outer
            if future is not None and not AnyFuture.done(future):
                if came_from_handler(error):
                    call.future = future
                    raise
                future._call = None
                failure = Failure.caught(error, self._endpoint.label, self._endpoint.rank)
                fail_with(future, Failure.throw, failure)
            if future is not None and call.lender is not None:
                self._scheduler.reclaim_slot(call.lender)
            raise
        if call.lender is not None:
            self._scheduler.reclaim_slot(call.lender)

    def _resolve(self, future: Future[Any], call: Call) -> None:
        """Unpickle a call's outcome into its future, which runs the future's callbacks."""
        try:
            # This is `try_read`, spelled out to save a Python call for every future.
            value, failure = self.read(call.outcome)
        except (SerializationError, LimitError) as error:
            value, failure = None, Failure.own(type(error), str(error))
        message, future._call, call.outcome = call.outcome, None, None
        if AnyFuture.done(future):  # the user has called `set_result` on it
            return
        if failure is None:
            if type(message) is Message and (tensors := message.on_gpu):
                on_each_read(future, lambda _: streams.claim(tensors))
            del message  # free its buffers before any callback runs
            AnyFuture.set_result(future, value)
            return
        if not (self._lifetime.is_over or future._is_cancelled):
            failure.warn_unless_seen(f"rpc_async() of {name_of(call.function)}")
        fail_with(future, Failure.throw, failure)
