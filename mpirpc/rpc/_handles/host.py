"""What an RRef needs of the RPC that it lives in."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from mpirpc._protocol import wire
from mpirpc.rpc._handles.future import Future
from mpirpc.rpc._handles.rref_table import RRefTable
from mpirpc.rpc._threads.events import Latch
from mpirpc.rpc._threads.lifetime import Lifetime, not_running
from mpirpc.rpc._workers import Directory

Args = Sequence[Any] | None
Kwargs = Mapping[str, Any] | None

UNSET = -1.0  # as a timeout: use the one in Options


class Host(Protocol):
    rank: int
    workers: Directory
    lifetime: Lifetime
    rrefs: RRefTable
    wait: Callable[[Latch, float | None], bool]

    def seconds(self, timeout: float | None) -> float: ...

    def call(
        self,
        to: int,
        function: object,
        args: Args,
        kwargs: Kwargs,
        timeout: float,
        kind: int = wire.CALL,
    ) -> Any: ...

    def call_async(
        self,
        to: int,
        function: object,
        args: Args,
        kwargs: Kwargs,
        timeout: float,
        copy: bool = True,
        kind: int = wire.CALL,
    ) -> Future[Any]: ...

    def call_remote(
        self, to: int, function: object, args: Args, kwargs: Kwargs, timeout: float
    ) -> object: ...


last: Host | None = None  # that of the last `init_rpc`


def current() -> Host:
    if last is None or last.lifetime.is_over:
        raise not_running(last.lifetime if last else None)
    return last
