"""The callee's side of a call: queueing the request, running its function, and answering it.

`on_request` is the receive callback. It puts a request in one of the scheduler's queues, in an
executor's slot, or in an actor's mailbox, where a group's call goes by way of `group_callee.py`. A
thread later calls `handle`, which unpickles the request and runs it. The answer usually follows at
once. It comes later if the function is `async def`, returns a future under `async_execution`, or
returns a `DeferredReply`.

There is no lock. `follow_ups.py` may drop a request at any time until its function starts, and
`Request.unread` decides that race.
"""

from __future__ import annotations

import asyncio
import functools
import inspect
import marshal
import time
import types
from collections.abc import Callable, Sized
from typing import Any
from weakref import WeakKeyDictionary

import torch

from mpirpc._memory.gpu.collectives import fellows
from mpirpc._memory.gpu.streams import Fence
from mpirpc._memory.gpu.streams import is_started as uses_gpu
from mpirpc._memory.reach import ATOMS, is_lone_tensor
from mpirpc._process.interrupts import atomic_or_fatal
from mpirpc._protocol import wire
from mpirpc._protocol.wire import Message
from mpirpc._text import log, name_of
from mpirpc.errors import LimitError, MpirpcError, SerializationError
from mpirpc.rpc._calls.awaited import AwaitedCall
from mpirpc.rpc._calls.coroutines import Coroutines
from mpirpc.rpc._calls.endpoint import Endpoint, UnmappedCheck
from mpirpc.rpc._calls.group_callee import GroupCallee
from mpirpc.rpc._calls.nccl_order import NcclOrder
from mpirpc.rpc._calls.request import DeferredReply, Request
from mpirpc.rpc._grad.call_graphs import CallGraph
from mpirpc.rpc._grad.constants import Contextless, Detached
from mpirpc.rpc._grad.contexts import Linking, recording
from mpirpc.rpc._grad.replay import replay
from mpirpc.rpc._handles.failure import Failure, error_of
from mpirpc.rpc._handles.rref import AWAIT_VALUE, Method, RRef
from mpirpc.rpc._serialization.captured import METHODS, captured_by
from mpirpc.rpc._serialization.frozen import frozen
from mpirpc.rpc._serialization.parts import carrying
from mpirpc.rpc._serialization.returned import Returned
from mpirpc.rpc._threads.thread_state import GeneratorState, local, reset_torch_modes
from mpirpc.rpc._torch_private import (
    AnyFuture,
    count_function_modes,
    is_any_autocast_enabled,
    is_profiling,
)

_FEW_ELEMENTS = 4096  # copying such a tensor takes less time than asking whether it is shared
# Two kinds of result need none of the care in `returned.py`. A small one is copied by merely
# encoding it. A lone one is a tensor that nothing else can reach, so nothing can change it.
_SMALL, _LONE = "small", "lone"

_now, _Tensor = time.monotonic, torch.Tensor
_is_grad_enabled, _is_inference = torch.is_grad_enabled, torch.is_inference_mode_enabled
_BUILTIN_METHODS = (types.BuiltinMethodType, types.MethodWrapperType)
# The types of result that are not simply sent back.
_UNFINISHED = frozenset(
    (DeferredReply, types.CoroutineType, types.GeneratorType, types.AsyncGeneratorType)
)


class Callee:
    def __init__(self, endpoint: Endpoint, max_depth: int) -> None:
        self._endpoint, self._scheduler, self._spans = endpoint, endpoint.scheduler, endpoint.spans
        self._label, self.on_broken = endpoint.label, endpoint.on_broken
        self._max_depth = max_depth
        # Depth alone does not prove a runaway recursion, since a chain of calls that nobody waits
        # for may hop from rank to rank for ever. Calls that really are nested past the limit leave
        # at least this many handlers waiting on some rank.
        self._waiting_when_nested = max(1, max_depth // len(endpoint.workers.all))
        self.on_error: Callable[[BaseException], object] | None = None  # is given handlers' errors
        self.on_unmapped: UnmappedCheck | None = None  # for the tensors of results
        # Bound once, because the scheduler recognizes a request by the identity of this object.
        self.handle: Callable[..., None] = self._handle
        self.unanswered: dict[tuple[int, int], Request] = {}  # users' calls, by caller and call id
        self.awaited: dict[tuple[int, int], AwaitedCall] = {}  # running `async def` handlers
        # `_slots.py` sets these: the receive callback for an executor's task, and the open slots.
        self.on_task: Callable[[Request, Any], object]
        self.slots: Sized = ()
        self.coroutines = Coroutines()
        self.nccl = NcclOrder(endpoint, self.unanswered)
        self.groups = GroupCallee(endpoint, self.queue)
        # For the generators that RRefs hold, each of whose items is a call of its own.
        self._generator_states: WeakKeyDictionary[object, GeneratorState] = WeakKeyDictionary()
        endpoint.background_work.add(self.coroutines)

    def on_request(self, message: Message) -> None:
        request, envelope = Request(message), message.envelope
        if envelope.context is not None:
            request.context = self._endpoint.contexts.join(envelope.context)
        if envelope.creates is not None:
            request.owned = self._endpoint.rrefs.promise(envelope.creates, message.source)
        if message.kind == wire.CALL:
            self.unanswered[request.key] = request
        if message.flags & wire.ADDRESSED:
            anchor: Any = message.rrefs[-1]
            request.anchor, request.mailbox = anchor, anchor._owned.value.mailbox
            if message.flags & wire.IN_GROUP or request.mailbox in self.groups.holding:
                self.groups.on_request(request, message)
            else:
                self.queue(request)
        elif message.kind not in wire.NEED_SLOT:
            self._scheduler.urgent.append((self.handle, request))
        elif envelope.label is not None:
            self.on_task(request, envelope.label)
        elif message.depth:
            self._scheduler.nested.append(request)
        else:
            self._scheduler.fresh.append(request)

    def queue(self, request: Request) -> None:
        """Queue a call to an actor, or the next turn of a stream."""
        if request.mailbox is None:
            (self._scheduler.nested if request.depth else self._scheduler.fresh).append(request)
        elif not request.mailbox.accept(request):
            # The actor has ended. The pool runs the request, which then fails with a clear error.
            self._scheduler.urgent.append((self.handle, request))

    def _handle(self, request: Request) -> None:
        """Run a request on this thread, with the thread's state set up for it and reset after."""
        if request.flags & wire.RETURN_CREDIT:
            self._endpoint.post(request.source, wire.CREDIT, request.call_id)
            if request.kind == wire.ASK_CREDIT:
                return
        mailbox, context = request.mailbox, request.context
        if mailbox is not None:
            local.request = request
        elif request.kind == wire.CALL:
            local.handler = request
        depth = request.depth
        local.depth = depth + 1 if depth < wire.MAX_DEPTH else depth
        if context is not None:
            recording.context = context
        visit = None
        try:
            if fellows:
                visit = self.nccl.begin(request)
            if request.resume is None:
                self._run(request, depth)
            else:
                request.resume()
        except BaseException as error:
            self._fail(request, error)
        finally:
            if visit is not None:
                self.nccl.end(visit)
            local.handler = recording.context = request.function = request.target = None
            local.depth = 0
            if mailbox is not None:  # an actor's torch modes last from one method to the next
                local.request = None
            elif (
                not _is_grad_enabled()
                or _is_inference()
                or is_any_autocast_enabled()
                or count_function_modes()
            ):
                reset_torch_modes()

    def _run(self, request: Request, depth: int) -> None:
        try:
            message, spans = request.unread[0], self._spans
        except IndexError:  # the request has been cancelled
            return
        function, args, kwargs = self._endpoint.decode(message, "a call")
        size = message.size() if spans.tracer is not None else 0
        request.arguments = message.graph_end
        if message.code or type(function) in METHODS:
            request.captured = captured_by(message.code, function)
        del message  # its buffers need not outlive the arguments
        request.function = function
        if request.kind == wire.FETCH:
            reply = self._answer_made if function == AWAIT_VALUE else self._answer_fetch
            answer = functools.partial(reply, request, args[0])
            self._endpoint.rrefs.when_filled(args[0]._owned, answer)
            return
        if (
            depth >= self._max_depth
            and self._scheduler.admission.waiting + len(self.slots) >= self._waiting_when_nested
        ):
            raise LimitError(
                f"{self._label}: calls are nested more than {self._max_depth} deep, at "
                f"{name_of(function)}. If that is meant, raise max_nesting_depth in Options."
            )
        if type(function) is Method:
            function = self._resolve(function)
        elif request.mailbox is not None:
            function = request.mailbox.resolve(function)
        request.target = function
        try:
            del request.unread[0]
        except IndexError:  # it has been cancelled while it was being unpickled
            return
        request.is_async = is_async = getattr(function, "_mpirpc_async", False) is True
        if request.flags & wire.REPLAY:
            function = functools.partial(replay, function)
        request.began = began = _now()
        if spans.tracer is not None or is_profiling():
            with spans.handling(request.function, request.source, request.call_id, size):
                result = function(*args, **kwargs) if kwargs else function(*args)
        else:
            result = function(*args, **kwargs) if kwargs else function(*args)
        request.seconds = _now() - began
        if not is_async:
            if (kind := type(result)) in _UNFINISHED:
                self._on_unfinished_result(request, result)
            elif kind in ATOMS or (kind is _Tensor and result.numel() <= _FEW_ELEMENTS):
                self._succeed(request, result, _SMALL)
            elif kind is _Tensor and is_lone_tensor(result, args, self._endpoint.pool):
                self._succeed(request, result, _LONE)
            else:
                returned = Returned(result, (args, kwargs))
                del result, args, kwargs  # or these variables would make it count as shared
                self._succeed(request, returned)
        elif isinstance(result, AnyFuture):
            result.add_done_callback(functools.partial(self._answer_later, request))
        else:
            raise MpirpcError(
                "Functions decorated with @rpc.async_function must return a torch.futures.Future "
                f"object, and {name_of(function)} returned {type(result).__name__}"
            )

    def _resolve(self, method: Method) -> Callable[..., Any]:
        """Return the method of an RRef's value. That of a generator runs in its own state."""
        function: Any = method.resolve()
        if type(function) in _BUILTIN_METHODS and inspect.isgenerator(function.__self__):
            state = self._generator_states.setdefault(function.__self__, GeneratorState())
            return functools.partial(state.run, function)
        return function

    def _on_unfinished_result(self, request: Request, result: Any) -> None:
        """Deal with a function that has returned a coroutine, a generator or a `DeferredReply`."""
        name = name_of(request.function)
        if inspect.iscoroutine(result):
            if request.context is not None:
                result.close()
                raise MpirpcError(
                    f"{self._label}: {name} is `async def`, and an autograd context cannot follow "
                    "a coroutine. Call it outside the context, or make it a plain function."
                )
            awaited = self.awaited[request.key] = AwaitedCall(self._endpoint, request, name, result)
            runner = request.mailbox or self.coroutines
            runner.spawn(self._await(awaited), is_call=True)
        elif type(result) is not DeferredReply:
            if request.owned is None:  # an RRef may hold a generator, which stays on its owner
                raise SerializationError(
                    f"{self._label}: {name} gives a generator, which cannot be sent. Use "
                    "rpc_stream to get its items one by one, or return a list."
                )
            self._succeed(request, result)

    async def _await(self, awaited: AwaitedCall) -> None:
        request = awaited.request
        request.function = awaited.name
        request.flags |= wire.FROM_COROUTINE
        try:
            if self._spans.tracer is None:
                value = await awaited
            else:
                with self._spans.handling(awaited.name, request.source):
                    value = await awaited
            value = Returned(value)
            self.answer(request, value)
        except BaseException as error:
            if awaited.is_cancelled and isinstance(error, asyncio.CancelledError):
                self.unanswered.pop(request.key, None)
                request.anchor = request.captured = request.arguments = None
                self._endpoint.post(request.source, wire.STATE, request.call_id, wire.DROPPED)
            else:
                self.answer(request, None, error)
        finally:
            del self.awaited[request.key]

    def answer(self, request: Request, value: object, error: BaseException | None = None) -> None:
        """Answer a request after its function has returned: with the error if any, or the value."""
        if self._endpoint.lifetime.is_over:
            return
        if error is None:
            self._succeed(request, value)
        else:
            self._fail(request, error)

    def cut_off(self, request: Request, error: BaseException) -> None:
        """Fail a request now, from any thread, even if its function is still running.

        If the function returns at that moment, both answers may leave. The caller takes the first.
        """
        request.unread.clear()
        self.answer(request, None, error)
        request.is_cut_off = request.is_cancelled = True

    def send_item(self, request: Request, item: object) -> None:
        """Send one item of a stream. It is copied, since the generator may go on to change it."""
        linking = self._endpoint.for_results and Contextless.STRANDED
        if request.flags & wire.CONSTANT:
            linking = Contextless.CONSTANT
        what = "a stream's item"
        if type(item) in ATOMS:
            encoded = self._endpoint.encode(item, what)
        else:
            encoded = self._endpoint.encode_result(Returned(item), what, linking, request.devices)
        self._endpoint.send(request.source, wire.ITEM, request.call_id, *encoded)

    @atomic_or_fatal
    def _answer_later(self, request: Request, future: torch.futures.Future[Any]) -> None:
        """Answer an `async_execution` function's call, on the thread that completes its future."""
        error = error_of(future)
        if error is None:
            self._succeed(request, future.value())
        else:
            self._fail(request, error)

    def _answer_fetch(self, request: Request, rref: RRef[Any]) -> None:
        """Answer a FETCH, now that the value has been made.

        This holds the RRef and not only its `OwnedValue`. A FETCH can overtake the `remote` call
        that makes the value, and until that call arrives, only this handle keeps the value's entry
        in the table.
        """
        owned = rref._owned
        assert owned is not None
        if owned.failure is None:
            if owned.is_constant or (rref._is_constant and rref._may_have_graph()):
                request.flags |= wire.CONSTANT
            if uses_gpu():
                owned.admit()
            self._succeed(request, owned.value, _SMALL if type(owned.value) in ATOMS else None)
        else:
            owned.failure.mark_seen()
            self._send_failure(request, owned.failure)

    def _answer_made(self, request: Request, _: RRef[Any]) -> None:
        """Like `_answer_fetch`, but say only that the value has been made, or has failed."""
        self._succeed(request, None, _SMALL)

    def _succeed(self, request: Request, value: Any, known_as: str | None = None) -> None:
        """`value` is the result or a `Returned`. `known_as` is `_SMALL` or `_LONE` if it is one."""
        if request.is_cut_off:
            return
        endpoint = self._endpoint
        self.unanswered.pop(request.key, None)
        if known_as is None and type(value) is not Returned:
            value = Returned(value, is_fetched=request.kind == wire.FETCH)
        try:
            if request.owned is not None:
                value = self._value_to_keep(request, Returned(value) if known_as else value)
            elif request.kind != wire.NOTICE:
                linking = request.context or endpoint.for_results
                if request.flags or request.kind == wire.SERVICE:
                    linking = self._linking(request)
                devices, check = request.devices, self.on_unmapped
                if known_as is None:
                    encoded = endpoint.encode_result(value, "the result", linking, devices, check)
                else:
                    copy = known_as is _SMALL
                    encoded = endpoint.encode(value, "the result", linking, devices, copy, check)
                    if known_as is _LONE and encoded[1] is not None:
                        encoded[1].is_borrowed = False
                if request.captured is not None:  # only now, since this releases the GIL
                    self._check_captured(request, value)
        except MpirpcError as error:
            self._fail(request, error)
            return
        arguments, request.anchor, request.captured = request.arguments, None, None
        request.arguments, flags = None, request.flags & wire.FROM_COROUTINE
        if request.owned is not None:
            self._store(request, value, None)
        elif request.kind == wire.NOTICE:
            pass
        elif encoded[1] is None or not encoded[1].linked:
            endpoint.send(request.source, wire.RESULT, request.call_id, *encoded, flags)
        else:
            graph = CallGraph(endpoint.rank, arguments, encoded[1].linked)
            if fellows:
                self.nccl.note_graph(graph, request)
            encoded = carrying(encoded, RRef(graph))
            label = marshal.dumps((*graph.needs,))
            endpoint.send(
                request.source, wire.RESULT, request.call_id, *encoded, flags, label=label
            )

    def _linking(self, request: Request) -> Linking:
        """Return what must become of the tensors in a request's result that require grad."""
        if request.flags & wire.CONSTANT:
            return Contextless.CONSTANT
        if request.context is not None or request.kind == wire.SERVICE:
            return request.context
        # Under `compat`, a call that a checkpoint repeats would otherwise lose its gradients.
        is_repeated = request.flags & wire.REPLAY
        return self._endpoint.for_results or (Contextless.STRANDED if is_repeated else None)

    def _check_captured(self, request: Request, result: object) -> None:
        assert request.captured is not None
        value = result.value if type(result) is Returned else result
        request.captured.check(value, self._label, request.mailbox and request.mailbox.instance)

    def _value_to_keep(self, request: Request, returned: Returned) -> object:
        """Return what the RRef of a `remote` call is to hold."""
        assert request.owned is not None
        if request.captured is not None:
            self._check_captured(request, returned)
        if request.arguments is not None:
            is_own_call = request.source == self._endpoint.rank
            request.owned.is_stranded = request.arguments.keep(returned.value) and is_own_call
        if request.mailbox is None:
            value = returned.value
        else:
            value = frozen(returned, request.mailbox.instance, self._endpoint.pool)
        if request.flags & wire.CONSTANT:
            detached = Detached(value)
            value, request.owned.is_constant = detached.value, detached.has_hidden
        if uses_gpu():
            request.owned.fence = Fence()
        return value

    def _fail(self, request: Request, error: BaseException) -> None:
        if request.is_cut_off:
            return
        self.unanswered.pop(request.key, None)
        request.anchor = request.captured = request.arguments = None
        if self.on_error is not None:
            self.on_error(error)
        failure = Failure.caught(error, self._label, self._endpoint.rank)
        if request.owned is not None:
            what = f"remote() of {name_of(request.function)}"
            # Log a member's error at once: the rest of its group may be waiting for it in a
            # collective, so that nobody ever gets as far as reading the RRef.
            if request.flags & wire.IN_GROUP:
                log.error("%s failed in a group: %s", what, failure.remote_traceback)
            else:
                failure.warn_unless_seen(what)
            self._store(request, None, failure)
        elif request.kind != wire.NOTICE:
            self._send_failure(request, failure)
        elif not self._endpoint.lifetime.is_over:
            log.error("a notice from rank %d failed %s", request.source, failure.remote_traceback)

    def _store(self, request: Request, value: object, failure: Failure | None) -> None:
        """Put the outcome of a `remote` call in its RRef, and send the caller an empty RESULT."""
        owned, request.owned = request.owned, None
        if owned is None:  # `cut_off` has raced with the function's return
            return
        self._endpoint.post(request.source, wire.RESULT, request.call_id)
        self._endpoint.rrefs.fill(owned, value, failure)

    def _send_failure(self, request: Request, failure: Failure) -> None:
        """Send an exception whole if possible, else without its unpicklable fields, else as
        text."""
        endpoint = self._endpoint
        try:
            encoded = endpoint.encode(failure, "the exception", copy=True)
        except (SerializationError, LimitError):
            try:
                encoded = endpoint.encode(failure.without(self._cannot_send), "the exception")
            except (SerializationError, LimitError):
                encoded = (b"", None)  # the caller falls back on the summary
        summary = failure.summary()
        endpoint.send(request.source, wire.FAILURE, request.call_id, *encoded, label=summary)

    def _cannot_send(self, value: object) -> bool:
        try:
            self._endpoint.encode(value, "a field")
        except (SerializationError, LimitError):
            return True
        return False
