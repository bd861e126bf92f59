"""The values that `put` makes, and how each reaches the ranks that read it.

A rank's first read of a value goes like this. `_protocol/spread.py` chooses the source.

    reader                     owner                       source
      | --- fetch_shared ------> |                           |
      | <------- copy_shared --- |  once a source is free    |
      | --- read_piece, ... -------------------------------> |  unless the reader can open the
      | ---- an RRef to its ---> |                           |  source's segment
      |      FlatValue           |
      | <------- the answer ---- |

The thread that reads only makes the first call. The pool does the rest, in callbacks, so a reader
that times out or is interrupted does not hold up the ranks that wait for its copy. Every wait is
for a call, and fails when that call's worker is lost.

A rank must keep its copy while it has no RRef to the value, since its next task may bring one. So
the owner holds the only RRef to each rank's copy, and all copies die when the owner's does.

A tiny value skips all this: the owner answers `fetch_shared` with the bytes, each time.

`SharedValues.lock` guards every `_Readers` and `_Download`. Only the pool's threads take it.
"""

from __future__ import annotations

import contextlib
import functools
import socket
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from mpirpc._memory.gpu.buffers import Shortage
from mpirpc._memory.segments import Location, Segment
from mpirpc._memory.views import is_out_of_memory
from mpirpc._process.interrupts import came_from_handler
from mpirpc._protocol import wire
from mpirpc._protocol.spread import Move, Spread
from mpirpc.errors import LimitError, SerializationError, WorkerLostError
from mpirpc.rpc._calls.caller import Caller
from mpirpc.rpc._calls.endpoint import Endpoint
from mpirpc.rpc._grad.constants import Contextless, Detached
from mpirpc.rpc._handles.failure import Failure, error_of
from mpirpc.rpc._handles.future import UNSET, Future
from mpirpc.rpc._handles.rref import RRef, own
from mpirpc.rpc._handles.rref_table import FROM_PUT
from mpirpc.rpc._options import Options
from mpirpc.rpc._serialization.flat import FlatValue, Layout, flatten
from mpirpc.rpc._threads.events import Latch
from mpirpc.rpc._torch_private import fail_with

_T = TypeVar("_T")

_FREEING_SECONDS = 0.25  # by then, the copies of a value that was just dropped are gone
_TINY_BYTES = 16 << 10
_PIECE_BYTES = 8 << 20
_LANES = 2  # pieces that a download has under way, so that it writes one while another arrives

# What a rank that has a copy tells others: an RRef to it, its place, and the bytes of its pieces.
Source = tuple[RRef[FlatValue], Location | None, int]


class SharedValues:
    def __init__(self, endpoint: Endpoint, caller: Caller, options: Options) -> None:
        self.endpoint, self.caller = endpoint, caller
        self.lock = threading.Lock()
        self.host = socket.gethostname()
        self.piece_bytes = min(_PIECE_BYTES, options.max_message_bytes // 2)
        self._device_maps = options.device_maps
        self._copies: dict[int, weakref.ref[FlatValue]] = {}  # by the id of the value's RRef

    @property
    def size(self) -> int:
        """The bytes of the values that this rank has made, or keeps a copy of."""
        copies = [reference() for reference in self._copies.copy().values()]
        return sum(copy.layout.size for copy in copies if copy is not None)

    def keep(self, rref: RRef[Any], copy: FlatValue) -> None:
        """Have reads find a copy, for as long as something else keeps it alive."""
        self._copies[rref._id] = weakref.ref(copy, functools.partial(self._copies.pop, rref._id))

    def put(self, value: object) -> RRef[Any]:
        endpoint = self.endpoint
        linking = Contextless.STRANDED if torch.is_grad_enabled() else Contextless.CONSTANT
        try:
            copy = self.allocating(flatten, endpoint.codec.encode(value, linking, None))
        except Exception as error:
            if came_from_handler(error):
                raise
            if isinstance(error, Shortage) or is_out_of_memory(error):
                raise self.no_memory("put the value", error) from None
            raise SerializationError(
                f"{endpoint.label}: cannot pickle the value of put: {type(error).__name__}: {error}"
            ) from error
        made = own(self.caller, _Original(copy), FROM_PUT)
        self.keep(made, copy)
        return made

    def allocating(self, make: Callable[[Any], _T], argument: object) -> _T:
        """Return `make(argument)`. If memory is short, first let dropped values be freed."""
        with contextlib.suppress(MemoryError):
            return make(argument)
        self.caller.wait(Latch(), time.monotonic() + _FREEING_SECONDS)
        return make(argument)

    def no_memory(self, action: str, error: BaseException) -> LimitError:
        why = str(error) or "an allocation has failed"
        return LimitError(f"{self.endpoint.label} has no memory to {action}: {why}")

    def fail(self, answer: Future[Any], error: BaseException) -> None:
        failure = Failure.caught(error, self.endpoint.label, self.endpoint.rank)
        fail_with(answer, Failure.throw, failure)

    def read(self, rref: RRef[Any], timeout: float) -> Any:
        return self._decode(rref, self.fetch(rref, timeout))

    def fetch(self, rref: RRef[Any], timeout: float) -> FlatValue:
        """Return this rank's copy of a value, which it may first have to get."""
        if (copy := self._find(rref)) is not None:
            return copy
        arguments = (rref, self.endpoint.rank, self.host)
        tiny = self.caller.call(rref._owner, fetch_shared, arguments, None, timeout, wire.SERVICE)
        return self._fetched(rref, tiny)

    async def read_async(self, rref: RRef[Any]) -> Any:
        if (copy := self._find(rref)) is None:
            future = self.start(
                rref._owner, fetch_shared, (rref, self.endpoint.rank, self.host), UNSET
            )
            future.may_cancel = False
            copy = self._fetched(rref, await future)
        return self._decode(rref, copy)

    def start(
        self, to: int, function: Callable[..., Any], args: Sequence[Any], timeout: float = 0
    ) -> Future[Any]:
        return self.caller.call_async(to, function, args, None, timeout, kind=wire.SERVICE)

    def _find(self, rref: RRef[Any]) -> FlatValue | None:
        reference = self._copies.get(rref._id)
        return None if reference is None else reference()

    def _fetched(self, rref: RRef[Any], tiny: tuple[bytes, Layout, Any] | None) -> FlatValue:
        if tiny is not None:
            data, layout, rrefs = tiny
            return FlatValue(Segment.of(memoryview(data)), layout, rrefs)
        if (copy := self._find(rref)) is None:  # RPC has just ended, and has dropped it
            raise self.endpoint.lifetime.error()
        return copy

    def devices(self, rref: RRef[Any], copy: FlatValue) -> Mapping[str, str]:
        """Return where the tensors from each of the owner's GPUs are to be, as for any RRef."""
        if rref._owned is not None or not copy.layout.devices:
            return {device: device for device in copy.layout.devices}
        pairs = self._device_maps.get(rref.owner_name(), {})
        return {str(there): str(here) for here, there in pairs.items()}

    def _decode(self, rref: RRef[Any], copy: FlatValue) -> Any:
        try:
            message = copy.message(rref._owner, self.devices(rref, copy))
        except (MemoryError, Shortage) as error:
            raise self.no_memory(f"read {rref}", error) from None
        return as_asked_for(self.endpoint.decode(message, "the value of put"), rref)


def as_asked_for(value: object, rref: RRef[Any]) -> Any:
    """Return a value that has just been read; as a constant, if gradients are off for it."""
    if rref._is_constant or not torch.is_grad_enabled():
        return Detached(value, copies_objects=True, keeps_leaves=False).value
    return value


class _Original:
    """What the RRef that `put` returns holds on its owner."""

    readers: _Readers | None = None  # made for the first of them

    def __init__(self, copy: FlatValue) -> None:
        self.copy = copy


class _Readers:
    """On the owner: the ranks that have asked for one value."""

    def __init__(self, values: SharedValues, copy: FlatValue) -> None:
        self._values, self._copy, me = values, copy, values.endpoint.rank
        self._spread = Spread(me, values.host)
        self._sources = {me: _offer(values, copy)}  # this keeps each rank's copy alive
        self._asked: dict[int, tuple[str, Future[None]]] = {}  # by rank: its host, and its answer

    def ask(self, rref: RRef[Any], rank: int, host: str) -> Future[None]:
        """Return a future that is done once a rank has its copy."""
        with self._values.lock:
            if rank in self._asked:
                return self._asked[rank][1]
            _, answer = self._asked[rank] = host, Future()
            moves = self._spread.ask(rank, host)
        self._start(rref, moves)
        return answer

    def _start(self, rref: RRef[Any], moves: list[Move]) -> None:
        for move in moves:
            arguments = (rref, self._copy.layout, self._copy.rrefs, self._sources[move.source])
            try:
                future = self._values.start(move.rank, copy_shared, arguments)
            except (LimitError, SerializationError) as error:
                self._on_end(rref, move, None, error)
            else:
                future.add_done_callback(functools.partial(self._on_answer, rref, move))

    def _on_answer(self, rref: RRef[Any], move: Move, future: Any) -> None:
        error = error_of(future)
        if not self._values.endpoint.lifetime.is_over:
            self._on_end(rref, move, future.value() if error is None else None, error)

    def _on_end(
        self, rref: RRef[Any], move: Move, made: Source | None, error: BaseException | None
    ) -> None:
        """A move has `made` a copy, or has failed. With neither, its source is lost."""
        rank, spread = move.rank, self._spread
        with self._values.lock:
            host, answer = self._asked[rank]
            if made is not None:
                self._sources[rank] = made
                moves = spread.arrive(rank)
            elif error is not None:
                del self._asked[rank]  # so that it can try again
                moves = spread.drop(rank)
            else:
                moves = spread.drop(move.source) + spread.drop(rank) + spread.ask(rank, host)
        self._start(rref, moves)
        if made is not None:
            answer.set_result(None)
        elif error is not None:
            self._values.fail(answer, error)


class _Download:
    """On a reader: fills a new segment with the pieces of a source."""

    def __init__(self, rref: RRef[Any], copy: FlatValue, source: Source) -> None:
        self._rref, self._copy, self._values = rref, copy, values_of(rref)
        self.answer: Future[Source | None] = Future()
        self._source, _, self._piece_bytes = source
        self._starts = iter(range(0, copy.layout.size, self._piece_bytes))
        self._lanes = _LANES  # those that have not ended
        self._error: BaseException | None = None
        for _ in range(_LANES):
            self._ask_next()

    def _ask_next(self) -> None:
        with self._values.lock:
            start = next(self._starts, None) if self._error is None else None
            self._lanes -= start is None
            is_last = not self._lanes
        if start is not None:
            arguments = (self._source, start, self._piece_bytes)
            future = self._values.start(self._source._owner, read_piece, arguments)
            future.add_done_callback(functools.partial(self._on_piece, start))
        elif is_last:
            self._finish()

    def _on_piece(self, start: int, future: Any) -> None:
        try:
            if (error := error_of(future)) is None:
                self._copy.segment.write(start, future.value().data)
        except OSError as problem:
            error = self._values.no_memory(f"keep a copy of {self._rref}", problem)
        if error is not None:
            self._error = error
        self._ask_next()

    def _finish(self) -> None:
        values, error, self._error = self._values, self._error, None
        if error is None:
            values.keep(self._rref, self._copy)
            self.answer.set_result(_offer(values, self._copy))
        elif isinstance(error, WorkerLostError) and self._source._owner != self._rref._owner:
            self.answer.set_result(None)
        else:
            values.fail(self.answer, error)


def values_of(rref: RRef[Any]) -> SharedValues:
    values = rref._host.shared
    assert isinstance(values, SharedValues)
    return values


def _offer(values: SharedValues, copy: FlatValue) -> Source:
    return own(values.caller, copy), copy.segment.location, values.piece_bytes


def _answers_later(function: _T) -> _T:
    """As `async_execution`, which is in a package that this one may not import."""
    vars(function)["_mpirpc_async"] = True
    return function


def _now(value: _T) -> Future[_T]:
    future: Future[_T] = Future()
    future.set_result(value)
    return future


@_answers_later
def fetch_shared(rref: RRef[Any], rank: int, host: str) -> Future[Any]:
    """On the owner: answer once the caller has a copy. For a tiny value, answer with the value."""
    assert rref._owned is not None
    original: _Original = rref._owned.value
    copy = original.copy
    if copy.layout.size <= _TINY_BYTES:
        return _now((copy.segment.view().tobytes(), copy.layout, copy.rrefs))
    with (values := values_of(rref)).lock:
        original.readers = original.readers or _Readers(values, copy)
    return original.readers.ask(rref, rank, host)


@_answers_later
def copy_shared(
    rref: RRef[Any], layout: Layout, rrefs: Sequence[Any], source: Source
) -> Future[Source | None]:
    """On a reader: get a copy, and answer with it as a `Source`. None says the source is lost."""
    values = values_of(rref)
    if (segment := Segment.open(source[1], layout.size)) is not None:
        values.keep(rref, copy := FlatValue(segment, layout, rrefs))
        return _now(_offer(values, copy))
    try:
        segment = values.allocating(Segment, layout.size)
    except MemoryError as error:
        raise values.no_memory(f"keep a copy of {rref}", error) from None
    return _Download(rref, FlatValue(segment, layout, rrefs), source).answer


def read_piece(copy: RRef[FlatValue], start: int, size: int) -> np.ndarray:
    return copy.local_value().segment.read(start, size)
