"""`Child`, a child process that lasts, and runs calls for its rank.

    the rank's thread                            the child's main thread
         | ------------- CALL or TASK ---------------> |  unpickles it, and runs it
         | <------------ QUESTION -------------------- |  for a name of the script, or for an RRef
         | ------------- REPLY ----------------------> |
         | <------------ ANSWER ---------------------- |

`forward` passes a request on as it came from its caller, and gives the answer still encoded. So no
code of the user's runs in the rank, not even to unpickle. `call` takes and gives plain values.

A child runs one call at a time. It runs a coroutine to its end before it answers, and a generator
in a result raises SerializationError. An object that is to last, such as an actor or a generator,
can stay in a global of the child, and be used through further calls.

One thread owns a `Child`, and it must be one of mpirpc's. Any thread may `kill` it.
"""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from mpirpc._memory.gpu import streams
from mpirpc._process.children import ChildProcess
from mpirpc._protocol import wire
from mpirpc._protocol.wire import Message
from mpirpc.errors import LimitError, MpirpcError, RemoteError, SerializationError, WorkerLostError
from mpirpc.rpc._calls.endpoint import Endpoint
from mpirpc.rpc._children import frames, program, script
from mpirpc.rpc._handles.failure import Failure
from mpirpc.rpc._handles.future import Args, Kwargs
from mpirpc.rpc._handles.rref import RRef
from mpirpc.rpc._handles.rref_table import FROM_PUT
from mpirpc.rpc._serialization.packed import Packed
from mpirpc.rpc._shared import values_of

SECONDS_TO_EXIT = 10.0  # for a child to run its exit handlers and close its files


class ChildDiedError(WorkerLostError):
    """A child has ended, or could not start. Its `Child` is of no further use."""

    has_read_call = True  # False if the child had died before the call came, which so never ran


class Answer(NamedTuple):
    value: Packed  # the result, or the `Failure`
    summary: str | None  # of the failure, or None for a result


class Child:
    """The process starts with the first call. `close` must be called in the end."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._process: ChildProcess | None = None
        self._rrefs: dict[int, RRef[Any]] = {}  # those that the child holds, by id
        self._is_killed = False
        self._death: str | None = None  # the message of the error for every call after its end

    def call(self, function: Callable[..., Any], args: Args = None, kwargs: Kwargs = None) -> Any:
        """Return `function(*args, **kwargs)`, or raise its error or a ChildDiedError.

        Tensors keep their devices. No gradient goes back through the call.
        """
        request = self._endpoint.pack((function, args or (), kwargs), "a call to a child process")
        value, summary = self._exchange(frames.CALL, (False, None), request)
        message = value.message(self._endpoint.rank)
        if summary is None:
            return self._endpoint.decode(message, "the result of a child process")
        try:
            failure = self._endpoint.decode(message, "the exception")
        except (SerializationError, LimitError):
            raise RemoteError(summary) from None
        failure.throw()

    def forward(self, request: Message, kind: int) -> Answer:
        """Have the child run a request, as a `frames.CALL` or a `frames.TASK`.

        Raise ChildDiedError if it dies, and as `Endpoint.decode` does for a spoiled request.
        """
        envelope = request.envelope
        if envelope.gpu_layout or not request.is_intact:
            # Its tensors have arrived on this rank's GPU, and must go on through host memory.
            packed = self._endpoint.pack(self._endpoint.decode(request, "a call"), "a call")
        else:
            packed = Packed.of(request)
        is_constant = bool(request.flags & wire.CONSTANT)
        return self._exchange(kind, (is_constant, envelope.devices or {}), packed)

    def kill(self) -> None:
        """Kill the child without waiting. The call under way, and all later ones, then raise."""
        self._is_killed = True
        if (process := self._process) is not None:
            process.kill()

    def close(self) -> None:
        """Let the child exit, or kill it if that takes long. Return once it is gone."""
        if self._death is None:
            self._end("has been closed")

    def _exchange(self, kind: int, details: object, request: Packed) -> Answer:
        if self._death is not None:
            raise ChildDiedError(self._death)
        has_read: bool | None = False  # None where only the fork server can tell
        try:
            process = self._process or self._start()
            process.is_busy = True
            self._send(process, kind, details, request)
            has_read = None
            while True:
                kind, said, value = frames.receive(
                    process.link, self._endpoint.pool.take, self._rref
                )
                if kind == frames.ANSWER:
                    break
                has_read = True
                self._reply(process, *said)
        except EOFError:
            raise self._end(None, has_read) from None
        except (OSError, MemoryError) as error:  # the link may be in the middle of a frame
            self.kill()
            raise self._end(f"has been given up, after {error!r}") from error
        process.is_busy = False
        held, summary = said
        if self._rrefs:
            self._rrefs = {rref_id: self._rrefs[rref_id] for rref_id in held}
        return Answer(value, summary)

    def _start(self) -> ChildProcess:
        endpoint = self._endpoint
        self._process = process = ChildProcess()
        if self._is_killed:
            raise EOFError
        process.start(program.serve)
        names = [worker.name for worker in endpoint.workers.all]
        file = getattr(sys.modules["__main__"], "__file__", None)
        dtype = str(torch.get_default_dtype()).removeprefix("torch.")
        settings = dtype, torch.get_num_threads(), streams.handler_device
        process.link.send((names, endpoint.rank, endpoint.inline_bytes, file, settings))
        if endpoint.reducers:
            try:
                self.call(program.use_rules, (endpoint.reducers,))
            except SerializationError as error:
                raise self._end(f"cannot use the pickler of Options: {error}") from error
        return process

    def _send(self, process: ChildProcess, kind: int, details: object, value: Packed) -> None:
        for rref in value.rrefs:
            self._rrefs[rref._id] = rref
        frames.send(process.link, kind, details, value)

    def _rref(self, rref_id: int, _: int) -> RRef[Any]:
        return self._rrefs[rref_id]

    def _reply(self, process: ChildProcess, question: str, arguments: tuple[Any, ...]) -> None:
        has_failed = False
        try:
            if question == "name":
                reply = script.export(*arguments)
            else:
                reply = _describe_value(self._rrefs[arguments[0]], *arguments[1:])
        except Exception as error:
            kind = type(error) if isinstance(error, MpirpcError) else MpirpcError
            has_failed, reply = True, Packed(pickle.dumps(Failure.own(kind, str(error))))
        self._send(process, frames.REPLY, has_failed, reply)

    def _end(self, how: str | None, has_read: bool | None = True) -> ChildDiedError:
        """Wait for the child's end, and return the error for it. `how` replaces its exit status."""
        name = "its child process"
        if (process := self._process) is not None:
            ending = process.end(SECONDS_TO_EXIT)
            how = how or ("has been killed" if self._is_killed else ending.how)
            has_read = ending.has_read_all if has_read is None else has_read
            name += f" {process.pid}" if process.pid else ""
        self._rrefs, self._death = {}, f"{self._endpoint.label}: {name} {how}"
        error = ChildDiedError(self._death)
        error.has_read_call = bool(has_read)
        return error


def _describe_value(rref: RRef[Any], timeout: float, needs_bytes: bool) -> Packed:
    """Get this rank a copy of a value of `put`, and return what a child needs to read that copy."""
    if not rref._id & FROM_PUT:
        raise MpirpcError(
            f"a child process is no rank, and cannot fetch {rref}. Pass the value itself, or an "
            "RRef from mpirpc.put."
        )
    values = values_of(rref)
    copy = values.fetch(rref, timeout)
    segment = copy.segment
    data = segment.read(0, segment.size) if needs_bytes or segment.location is None else None
    described = segment.location, data, copy.layout, values.devices(rref, copy)
    return Packed(pickle.dumps(described, 5), rrefs=copy.rrefs)
