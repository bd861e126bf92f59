"""Shows calls and handlers in torch.profiler, and records them for a trace."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch

from mpirpc._protocol.wire import Message
from mpirpc._text import name_of
from mpirpc.rpc._handles.failure import Failure
from mpirpc.rpc._handles.future import Call
from mpirpc.rpc._torch_private import is_profiling
from mpirpc.rpc._workers import Directory

MAX_SPANS = 1_000_000  # for each rank; later ones are only counted
_NO_CALL = -1


class Span(NamedTuple):
    is_handler: bool
    function: str
    began: float
    ended: float
    call: tuple[int, int, int]  # epoch, caller and call id: the same on both sides
    worker: str
    peer: str
    size: int  # bytes of the request, and on the caller's side of the answer too
    unanswered: str = ""  # why a call has ended without its answer

    @property
    def name(self) -> str:
        return f"{self.function} (unanswered)" if self.unanswered else self.function


class Tracer:
    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.running: dict[int, Span] = {}  # handlers, by the id of their span so far
        self.left_out = 0

    def add(self, span: Span) -> None:
        if len(self.spans) < MAX_SPANS:
            self.spans.append(span)
        else:
            self.left_out += 1


tracer: Tracer | None = None  # `init_rpc` reads this


def _profiled(name: str) -> contextlib.AbstractContextManager[object]:
    return torch.profiler.record_function(name) if is_profiling() else contextlib.nullcontext()


class SpanRecorder:
    """Those of one `init_rpc`."""

    def __init__(self, workers: Directory, epoch: int) -> None:
        self.tracer = tracer
        self._workers, self._epoch = workers, epoch

    def calling(self, how: str, call: Call) -> contextlib.AbstractContextManager[object]:
        direction = f"{self._workers.me.name} -> {self._workers.all[call.to].name}"
        return _profiled(f"{how}#{name_of(call.function)}({direction})")

    def settled(self, call: Call, outcome: Message | Failure | None) -> None:
        assert self.tracer is not None
        me, times = self._workers.me, (call.started, time.monotonic())
        key, peer = (self._epoch, me.id, call.id), self._workers.all[call.to].name
        size = call.size + (outcome.size() if isinstance(outcome, Message) else 0)
        why = outcome.summary() if isinstance(outcome, Failure) else ""
        self.tracer.add(Span(False, name_of(call.function), *times, key, me.name, peer, size, why))

    @contextlib.contextmanager
    def handling(
        self, function: object, source: int, call_id: int = _NO_CALL, size: int = 0
    ) -> Iterator[None]:
        name, began = name_of(function), time.monotonic()
        me, peer = self._workers.me.name, self._workers.all[source].name
        span = Span(True, name, began, began, (self._epoch, source, call_id), me, peer, size)
        try:
            if self.tracer is not None:
                self.tracer.running[id(span)] = span
            with _profiled(f"rpc_handler#{name}({peer} -> {me})"):
                yield
        finally:
            if self.tracer is not None:
                self.tracer.running.pop(id(span), None)
                self.tracer.add(span._replace(ended=time.monotonic()))
