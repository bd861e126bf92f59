"""Runs the requests that arrive, and answers them."""

from __future__ import annotations

import functools
import time
from typing import TYPE_CHECKING, Any

import torch

from mpirpc._protocol import wire
from mpirpc.errors import LimitError, MpirpcError, SerializationError
from mpirpc.rpc._handles.failure import Failure, error_of, log
from mpirpc.rpc._handles.future import name_of
from mpirpc.rpc._handles.rref import Method
from mpirpc.rpc._threads.local import local
from mpirpc.rpc._torch_private import AnyFuture, is_profiling
from mpirpc.rpc._tracing import spans

if TYPE_CHECKING:
    from mpirpc.rpc._agent.agent import Agent
    from mpirpc.rpc._handles.rref_table import Cell

_now = time.monotonic


class Request:
    """A call from its arrival to its answer."""

    def __init__(self, message: wire.Message) -> None:
        self.message: Any = message  # dropped once it is decoded, with its buffers
        self.source = message.source
        self.call_id = message.call_id
        self.kind = message.kind
        self.devices = message.envelope.devices
        self.function: Any = None
        self.context: Any = None
        self.cell: Cell | None = None  # for `remote`, where the result goes
        self.is_running = False
        self.is_async = False
        self.waits = 0
        self.seconds = 0.0  # in the function itself


class Server:
    def __init__(self, agent: Agent, max_depth: int) -> None:
        self._agent = agent
        self._label = agent.workers.label(agent.rank)
        self._max_depth = max_depth
        # Calls that nobody waits for may hop on for ever. Calls nested past the limit leave at
        # least this many handlers blocked on some rank.
        self._blocked_when_nested = max(1, max_depth // len(agent.workers.all))
        self.on_error: Any = None  # called with each exception that a handler raises

    def handle(self, request: Request) -> None:
        agent, message = self._agent, request.message
        if message.flags & wire.RETURN_CREDIT:
            agent.post(request.source, wire.CREDIT, message.call_id)
        if request.kind == wire.CALL:
            local.handler = request
        local.depth = min(message.depth + 1, wire.MAX_DEPTH)
        local.context = request.context
        try:
            self._run(request)
        except BaseException as error:
            self._fail(request, error)
        finally:
            local.handler = local.context = request.function = None
            local.depth = 0
            if not torch.is_grad_enabled():
                torch.set_grad_enabled(True)

    def _run(self, request: Request) -> None:
        agent, depth = self._agent, request.message.depth
        message, request.message = request.message, None
        function, args, kwargs = agent.decode(message, "a call")
        size = message.size() if agent.tracer is not None else 0
        del message
        request.function = function
        if request.kind == wire.FETCH:
            answer = functools.partial(self._answer_fetch, request, args[0])
            agent.references.when_filled(args[0]._cell, answer)
            return
        if depth >= self._max_depth and agent.scheduler.blocked >= self._blocked_when_nested:
            raise LimitError(
                f"{self._label}: calls are nested more than {self._max_depth} deep, at "
                f"{name_of(function)}. If that is meant, raise max_nesting_depth in Options."
            )
        if type(function) is Method:
            function = function.resolve()
        request.is_async = is_async = getattr(function, "_mpirpc_async", False) is True
        began = _now()
        if agent.tracer is not None or is_profiling():
            with spans.handling(agent, request.function, request.source, request.call_id, size):
                result = function(*args, **kwargs) if kwargs else function(*args)
        else:
            result = function(*args, **kwargs) if kwargs else function(*args)
        request.seconds = _now() - began
        if not is_async:
            self._succeed(request, result)
        elif isinstance(result, AnyFuture):
            result.add_done_callback(functools.partial(self._answer_later, request))
        else:
            raise MpirpcError(
                "Functions decorated with @rpc.async_function must return a torch.futures.Future "
                f"object, and {name_of(function)} returned {type(result).__name__}"
            )

    def _answer_later(self, request: Request, future: Any) -> None:
        error = error_of(future)
        if error is None:
            self._succeed(request, future.value())
        else:
            self._fail(request, error)

    def _answer_fetch(self, request: Request, rref: Any) -> None:
        cell = rref._cell
        if cell.failure is None:
            self._succeed(request, cell.value)
        else:
            cell.failure.unseen = None
            self._send_failure(request, cell.failure)

    def _succeed(self, request: Request, value: Any) -> None:
        agent = self._agent
        if request.cell is not None:
            self._store(request, value, None)
        elif request.kind != wire.NOTICE:
            try:
                encoded = agent.encode(value, "the result", request.context, request.devices)
            except (SerializationError, LimitError) as error:
                self._fail(request, error)
            else:
                agent.send(request.source, wire.RESULT, request.call_id, *encoded)

    def _fail(self, request: Request, error: BaseException) -> None:
        if self.on_error is not None:
            self.on_error(error)
        failure = Failure.caught(error, self._label)
        if request.cell is not None:
            failure.unseen = f"remote() of {name_of(request.function)}"
            self._store(request, None, failure)
        elif request.kind != wire.NOTICE:
            self._send_failure(request, failure)
        elif not self._agent.closed:
            log.error("a notice from rank %d failed %s", request.source, failure.story)

    def _store(self, request: Request, value: Any, failure: Failure | None) -> None:
        cell, request.cell = request.cell, None
        assert cell is not None
        self._agent.post(request.source, wire.RESULT, request.call_id)
        self._agent.references.fill(cell, value, failure)

    def _send_failure(self, request: Request, failure: Failure) -> None:
        agent = self._agent
        try:
            encoded = agent.encode(failure, "the exception")
        except (SerializationError, LimitError):
            try:
                encoded = agent.encode(failure.without(self._cannot_send), "the exception")
            except (SerializationError, LimitError):
                encoded = (b"", None)  # the caller falls back on the summary
        summary = failure.summary()
        agent.send(request.source, wire.FAILURE, request.call_id, *encoded, label=summary)

    def _cannot_send(self, value: Any) -> bool:
        try:
            self._agent.encode(value, "a field")
        except (SerializationError, LimitError):
            return True
        return False
