"""Shows calls and handlers in torch.profiler, and records them for `mpirpc run --trace`."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch

from mpirpc.rpc._handles.future import Call, name_of
from mpirpc.rpc._torch_private import is_profiling

if TYPE_CHECKING:
    from mpirpc.rpc._calls.caller import Caller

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


class Tracer:
    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.left_out = 0

    def add(self, span: Span) -> None:
        if len(self.spans) < MAX_SPANS:
            self.spans.append(span)
        else:
            self.left_out += 1


tracer: Tracer | None = None  # `init_rpc` reads this


def _profiled(name: str) -> contextlib.AbstractContextManager[object]:
    return torch.profiler.record_function(name) if is_profiling() else contextlib.nullcontext()


def calling(
    agent: Caller, how: str, function: object, to: int
) -> contextlib.AbstractContextManager[object]:
    route = f"{agent.workers.me.name} -> {agent.workers.all[to].name}"
    return _profiled(f"{how}#{name_of(function)}({route})")


def answered(agent: Caller, call: Call, answer_size: int) -> None:
    assert agent.tracer is not None
    key = (agent.epoch, agent.rank, call.id)
    names = (agent.workers.me.name, agent.workers.all[call.to].name)
    times = (call.started, time.monotonic())
    agent.tracer.add(
        Span(False, name_of(call.function), *times, key, *names, call.size + answer_size)
    )


@contextlib.contextmanager
def handling(
    agent: Caller, function: object, source: int, call_id: int = _NO_CALL, size: int = 0
) -> Iterator[None]:
    name, began = name_of(function), time.monotonic()
    names = (agent.workers.me.name, agent.workers.all[source].name)
    try:
        with _profiled(f"rpc_handler#{name}({names[1]} -> {names[0]})"):
            yield
    finally:
        if agent.tracer is not None:
            key = (agent.epoch, source, call_id)
            agent.tracer.add(Span(True, name, began, time.monotonic(), key, *names, size))
