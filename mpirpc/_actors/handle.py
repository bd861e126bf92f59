"""Actor: a handle to an object that takes its calls in order."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

from mpirpc import WorkerInfo
from mpirpc._actors import mailbox, outcomes
from mpirpc._public import exported_by
from mpirpc._streams.consumer import AHEAD, check_ahead, open_stream
from mpirpc._text import name_of
from mpirpc.errors import MpirpcError, WorkerLostError
from mpirpc.rpc.internal import (
    UNSET,
    Address,
    Args,
    Future,
    Kwargs,
    Worker,
    check_call,
    current_mailbox,
    hooks,
    is_encoding,
    wait_for_all,
)


class Proxy:
    """Its attributes are functions that call `invoke(target, method, args, kwargs, timeout)`."""

    def __init__(
        self, invoke: Callable[..., Any], target: object, name: str, timeout: float
    ) -> None:
        self.__terms = (invoke, target, name, timeout)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method == "_Proxy__terms":  # as `copy` asks of an object that it has not filled yet
            raise AttributeError(method)
        invoke, target, name, timeout = self.__terms
        return lambda *args, **kwargs: invoke(target, f"{name}.{method}", args, kwargs, timeout)


@exported_by("mpirpc")
class Actor:
    """Builds `cls(*args, **kwargs)` on a worker, on a thread of its own, and waits for that.

    The thread runs the object's methods one at a time, and each worker's calls in the order sent. A
    handle can be passed in calls. The object lives until `close`, or until no handle is left.

    Args:
        to: The worker's name, id or `WorkerInfo`.
        cls: A class, or any callable that returns the object.
        args, kwargs: Its arguments.
        timeout: Seconds to wait for it; -1 for `Options.rpc_timeout`, and 0 for no limit.

    Raises:
        Exception: Whatever `cls` raised, or an error of the call, as in `mpirpc.rpc_sync`.
    """

    def __init__(
        self,
        to: Worker,
        cls: Callable[..., object],
        args: Args = None,
        kwargs: Kwargs = None,
        timeout: float = UNSET,
    ) -> None:
        name, (address,) = build([to], cls, args, kwargs, timeout)
        self._bind(address, name)

    def _bind(self, address: Address, name: str) -> None:
        self._address, self._name, self._hooks = address, name, hooks()

    def __reduce__(self) -> Any:
        if not is_encoding():
            raise MpirpcError(f"{self} can be pickled only as part of a call or a result")
        return handle, (self._address, self._name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Actor) and self._address == other._address

    def __hash__(self) -> int:
        return hash(self._address)

    def __repr__(self) -> str:
        return f"Actor({self._name}, owner={self.owner().name})"

    def owner(self) -> WorkerInfo:
        """Say where the object is.

        Returns:
            Its worker's name and id.
        """
        return self._address.owner()

    def rpc_sync(self, timeout: float = UNSET) -> Any:
        """Call the object's methods, as `mpirpc.rpc_sync` does.

        Args:
            timeout: Seconds for each call, with its time in the queue; -1 for
                `Options.rpc_timeout`, and 0 for no limit.

        Returns:
            A proxy whose methods return the result. They raise `MpirpcError` if the actor is
            closed, or would wait for itself.
        """
        return Proxy(self._hooks.call, self._address, self._name, timeout)

    def rpc_async(self, timeout: float = UNSET) -> Any:
        """Call the object's methods, as `mpirpc.rpc_async` does.

        Args:
            timeout: As in `rpc_sync`.

        Returns:
            A proxy whose methods return a future.
        """
        return Proxy(self._hooks.call_async, self._address, self._name, timeout)

    def remote(self, timeout: float = UNSET) -> Any:
        """Call the object's methods, as `mpirpc.remote` does.

        Args:
            timeout: As in `rpc_sync`.

        Returns:
            A proxy whose methods return an RRef to the result itself, which is not copied.
        """
        return Proxy(self._hooks.call_remote, self._address, self._name, timeout)

    def rpc_stream(self, timeout: float = UNSET, *, ahead: int = AHEAD) -> Any:
        """Call the object's generator methods, as `mpirpc.rpc_stream` does.

        Args:
            timeout, ahead: As there.

        Returns:
            A proxy whose methods return an iterator of the items.

        Raises:
            ValueError: `ahead` is not a whole number of at least 1.
        """
        invoke = functools.partial(open_stream, ahead=check_ahead(ahead))
        return Proxy(invoke, self._address, self._name, timeout)

    def close(self) -> None:
        """Wait for the earlier calls, end the actor's streams and tasks, and drop the object.

        Later calls raise `MpirpcError`. An actor that closes itself does not wait.

        Raises:
            DeadlineError: That took longer than `Options.rpc_timeout`.
        """
        close_all([self])


def handle(address: Address, name: str) -> Actor:
    made = object.__new__(Actor)
    made._bind(address, name)
    return made


def build(
    workers: Iterable[Worker],
    cls: Callable[..., object],
    args: Args,
    kwargs: Kwargs,
    timeout: float,
) -> tuple[str, list[Address]]:
    """All mailboxes are opened first, so that the constructors reach all of them or none."""
    rpc = hooks()
    check_call(cls, args)
    ranks, name = [*map(rpc.workers.rank_of, workers)], name_of(cls)
    terms = (name, _has_async_methods(cls))
    addresses = wait_for_all(
        [rpc.open_mailbox(rank, mailbox.open_mailbox, terms, timeout) for rank in ranks]
    )
    try:
        call = (mailbox.Constructor(cls, name), args, kwargs, timeout)
        rpc.call_together(addresses, call, wait=outcomes.waiter(addresses, name))
    except BaseException:
        addresses.clear()  # the traceback would keep the actors
        raise
    return name, addresses


def _has_async_methods(cls: object) -> bool:
    while isinstance(cls, functools.partial):
        cls = cls.func
    return any(
        inspect.iscoroutinefunction(it) or inspect.isasyncgenfunction(it)
        for base in getattr(cls, "__mro__", ())
        for it in vars(base).values()
    )


def close_all(actors: Iterable[Actor]) -> None:
    closings: list[Future[None]] = []
    for actor in actors:
        rpc, address = actor._hooks, actor._address
        if rpc.lifetime.is_over or actor.owner().id in rpc.lost:
            continue
        closing = rpc.call_async(address, mailbox.close, None, None, UNSET)
        if not (address.is_owner() and address.local_value().mailbox is current_mailbox()):
            closings.append(closing)
    for closing in closings:
        with contextlib.suppress(WorkerLostError):
            closing.wait()
