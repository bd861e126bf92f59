"""What runs in a child: it takes its rank's calls one at a time, on its main thread.

The rank listens to a child only while a call is under way. So the main thread holds `_link_lock`
at all other times, and a question from another thread then waits for the next call.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import pickle
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch

from mpirpc._memory.gpu import streams
from mpirpc._memory.pool import StoragePool
from mpirpc._memory.segments import Segment
from mpirpc._process.fork_server import Link
from mpirpc.errors import MpirpcError, SerializationError
from mpirpc.rpc._calls.coroutines import OwnLoop
from mpirpc.rpc._children import frames, script
from mpirpc.rpc._grad.call_graphs import stranded
from mpirpc.rpc._grad.constants import Contextless
from mpirpc.rpc._handles.failure import Failure
from mpirpc.rpc._handles.future import UNSET
from mpirpc.rpc._handles.rref import RRef
from mpirpc.rpc._serialization import codec
from mpirpc.rpc._serialization.captured import Captured, captured_by
from mpirpc.rpc._serialization.encoder import ThroughHost, pickling
from mpirpc.rpc._serialization.flat import FlatValue
from mpirpc.rpc._serialization.packed import Packed, same_devices
from mpirpc.rpc._shared import as_asked_for
from mpirpc.rpc._threads.lifetime import not_running
from mpirpc.rpc._threads.thread_state import Baseline
from mpirpc.rpc._workers import Directory

_program: _Program  # in a child


def serve(link: Link) -> None:
    """The life of a child. It ends when the rank closes the link."""
    global _program
    # Every child has a copy of the server's generators. Python reseeds only its own after a fork.
    np.random.seed()
    torch.default_generator.seed()
    with contextlib.suppress(EOFError):
        _program = _Program(link)
        _program.serve()


def use_rules(rules: Any) -> None:
    """Pickle results with the reducers of the rank's `Options.pickler`."""
    _program.codec.use(rules)


class ChildRRef(RRef[Any]):
    """An RRef as a child sees it. The rank keeps the real one for as long as this lives."""

    _copy: tuple[FlatValue, Any] | None = None  # once it has been read

    def __init__(self, host: Any, rref_id: int, owner: int) -> None:
        self._host, self._id, self._owner, self._owned = host, rref_id, owner, None

    def __reduce__(self) -> Any:
        if pickling.encoder is None:
            raise MpirpcError(f"{self} can be pickled only as part of a result")
        return pickling.encoder.carry(self)

    def _live_host(self, action: str) -> NoReturn:
        raise not_running(None)

    def to_here(self, timeout: float = UNSET) -> Any:
        """Read a value of `put` from the rank's own copy. For any other RRef, the rank refuses."""
        if self._copy is None:
            self._copy = self._open(timeout, needs_bytes=False) or self._open(timeout, True)
        assert self._copy is not None
        copy, devices = self._copy
        return as_asked_for(codec.decode(copy.message(self._owner, devices)), self)

    async def _fetch(self) -> Any:
        return self.to_here()

    def _open(self, timeout: float, needs_bytes: bool) -> tuple[FlatValue, Any] | None:
        """Return the copy and its device map, or None if the rank's memory cannot be opened."""
        reply = _program.ask("value", self._id, timeout, needs_bytes)
        location, data, layout, devices = pickle.loads(reply.body)
        segment = Segment.open(location, layout.size) if data is None else Segment.of(data.data)
        return None if segment is None else (FlatValue(segment, layout, reply.rrefs), devices)


class _Program:
    def __init__(self, link: Link) -> None:
        (names, self._rank, inline_bytes, file, (dtype, threads, gpu)), _ = link.receive()
        streams.choose_on_start(gpu)
        torch.set_default_dtype(getattr(torch, dtype))
        torch.set_num_threads(threads)
        script.install(file, functools.partial(self.ask, "name"))
        workers = Directory(names, self._rank)
        self._label = f"{workers.label(self._rank)}, in its child process {os.getpid()}"
        self._host = types.SimpleNamespace(workers=workers)
        self._link, self._link_lock, self._pid = link, threading.Lock(), os.getpid()
        self._allocate = (pool := StoragePool(0)).take
        self.codec = codec.Codec({}, inline_bytes, pool)
        self._rrefs: weakref.WeakValueDictionary[int, ChildRRef] = weakref.WeakValueDictionary()
        self._has_had_rref = False
        self._baseline = Baseline()
        self._loop = OwnLoop()
        self._link_lock.acquire()

    def serve(self) -> None:
        while True:
            kind, (is_constant, devices), request = self._receive()
            self._link_lock.release()
            run = self._baseline.run_and_undo if kind == frames.TASK else self._baseline.run
            answer, summary = run(self._answer, request, is_constant, devices)
            del request
            for stream in (sys.stdout, sys.stderr):
                try:
                    stream.flush()
                except (AttributeError, OSError, ValueError):
                    pass
            self._link_lock.acquire()
            held = [*self._rrefs] if self._has_had_rref else []
            frames.send(self._link, frames.ANSWER, (held, summary), answer)
            del answer

    def _receive(self) -> tuple[int, Any, Packed]:
        return frames.receive(self._link, self._allocate, self._rref)

    def _rref(self, rref_id: int, owner: int) -> ChildRRef:
        self._has_had_rref = True
        return self._rrefs.setdefault(rref_id, ChildRRef(self._host, rref_id, owner))

    def ask(self, question: str, *arguments: object) -> Packed:
        """Return the rank's reply to one of `Child`'s questions. Any thread may call this."""
        if os.getpid() != self._pid:
            raise MpirpcError("a fork of a rank's child process cannot reach the rank")
        with self._link_lock:
            frames.send(self._link, frames.QUESTION, (question, arguments))
            _, has_failed, reply = self._receive()
        if has_failed:
            pickle.loads(reply.body).throw()
        return reply

    def _answer(
        self, request: Packed, is_constant: bool, devices: Any
    ) -> tuple[Packed, str | None]:
        """Run a call. Return its result and None, or its failure and the summary of that."""
        try:
            function, args, kwargs, captured = self._decode(request)
            result = self._finish(function, function(*args, **(kwargs or {})))
            if captured is not None:
                captured.check(result, self._label)
            linking = Contextless.CONSTANT if is_constant else Contextless.STRANDED
            devices = same_devices() if devices is None else ThroughHost(devices)
            try:
                return self._pack(result, linking, devices), None
            except Exception as error:
                raise self._error("cannot pickle the result", error) from error
        except BaseException as error:
            failure = Failure.caught(error, self._label, self._rank)
        sent = failure.without(self._cannot_pack) if self._cannot_pack(failure) else failure
        return frames.NOTHING if self._cannot_pack(sent) else self._pack(sent), failure.summary()

    def _decode(self, request: Packed) -> tuple[Any, Any, Any, Captured | None]:
        message = request.message(self._rank)
        try:
            call: Any = codec.decode(message)
        except SerializationError:  # from `script.export`, and clear as it is
            raise
        except Exception as error:
            raise self._error("cannot unpickle a call", error) from error
        for tensor, is_leaf in message.arrivals:
            if is_leaf:
                tensor.requires_grad_()
            else:
                stranded(tensor)  # in place
        return call[0], call[1], call[2], captured_by(message.code, call[0])

    def _finish(self, function: Callable[..., Any], result: Any) -> Any:
        """Wait for the result of an `async def` function, or of one under `async_execution`."""
        if getattr(function, "_mpirpc_async", False) is True:
            return result.wait()
        return self._loop.run(result) if inspect.iscoroutine(result) else result

    def _pack(self, value: object, linking: Any = None, devices: Any = None) -> Packed:
        devices = ThroughHost() if devices is None else devices
        return Packed.copy_of(self.codec.encode(value, linking, devices), self._allocate)

    def _cannot_pack(self, value: object) -> bool:
        try:
            self._pack(value)
        except Exception:
            return True
        return False

    def _error(self, problem: str, cause: Exception) -> SerializationError:
        return SerializationError(f"{self._label}: {problem}: {type(cause).__name__}: {cause}")
