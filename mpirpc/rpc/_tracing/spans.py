"""Shows calls and handlers in torch.profiler, and records them for `mpirpc run --trace`.

A *span* is one call from its start until it is settled, or one run of a handler. Any thread may
record one. There is no lock, since each change is a single operation on a list or a dict.
"""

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
_NO_CALL = -1  # the call id of work that no arrow of the trace should point to


class Span(NamedTuple):
    is_handler: bool
    function: str
    began: float
    ended: float
    call: tuple[int, int, int]  # epoch, caller and call id: the same on both sides
    worker: str
    peer: str
    size: int  # bytes of the request, and on the caller's side of the answer too
    unanswered: str = ""  # for a call that has ended without its answer, the reason

    @property
    def name(self) -> str:
        return f"{self.function} (unanswered)" if self.unanswered else self.function


class Tracer:
    """This process's spans. It lasts until the program ends, over any number of `init_rpc`s."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.running: dict[int, Span] = {}  # the handlers that have not ended, by `id(span)`
        self.left_out = 0

    def add(self, span: Span) -> None:
        if len(self.spans) < MAX_SPANS:
            self.spans.append(span)
        else:
            self.left_out += 1


tracer: Tracer | None = None  # set by `timeline.start`, and read by each `init_rpc`


def _profiled(name: str) -> contextlib.AbstractContextManager[object]:
    return torch.profiler.record_function(name) if is_profiling() else contextlib.nullcontext()


class SpanRecorder:
    """Records the calls and handlers of one `init_rpc`."""

    def __init__(self, workers: Directory, epoch: int) -> None:
        self.tracer = tracer
        self._workers, self._epoch = workers, epoch

    def calling(self, how: str, call: Call) -> contextlib.AbstractContextManager[object]:
        """Return a context manager that shows its block in torch.profiler as making this call."""
        direction = f"{self._workers.me.name} -> {self._workers.all[call.to].name}"
        return _profiled(f"{how}#{name_of(call.function)}({direction})")

    def settled(self, call: Call, outcome: Message | Failure | None) -> None:
        """Record the span of a call that has just ended. There must be a tracer."""
        assert self.tracer is not None
        me = self._workers.me
        span = Span(
            is_handler=False,
            function=name_of(call.function),
            began=call.started,
            ended=time.monotonic(),
            call=(self._epoch, me.id, call.id),
            worker=me.name,
            peer=self._workers.all[call.to].name,
            size=call.size + (outcome.size() if isinstance(outcome, Message) else 0),
            unanswered=outcome.summary() if isinstance(outcome, Failure) else "",
        )
        self.tracer.add(span)

    @contextlib.contextmanager
    def handling(
        self, function: object, source: int, call_id: int = _NO_CALL, size: int = 0
    ) -> Iterator[None]:
        """Show the block as a handler, in the profiler and in the trace."""
        name, began = name_of(function), time.monotonic()
        me, peer = self._workers.me.name, self._workers.all[source].name
        span = Span(
            is_handler=True,
            function=name,
            began=began,
            ended=began,
            call=(self._epoch, source, call_id),
            worker=me,
            peer=peer,
            size=size,
        )
        try:
            if self.tracer is not None:
                self.tracer.running[id(span)] = span
            with _profiled(f"rpc_handler#{name}({peer} -> {me})"):
                yield
        finally:
            if self.tracer is not None:
                self.tracer.running.pop(id(span), None)
                self.tracer.add(span._replace(ended=time.monotonic()))
