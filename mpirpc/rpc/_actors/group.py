"""`ActorGroup`: several actors that are called as one. `handle.py` makes the calls."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, overload

from mpirpc._public import exported_by
from mpirpc._text import name_of
from mpirpc.rpc._actors.handle import (
    Actor,
    ActorProxy,
    Isolation,
    Members,
    build,
    call_group,
    call_group_async,
    call_group_remote,
    close_all,
    make_handle,
)
from mpirpc.rpc._actors.mailbox import Constructor
from mpirpc.rpc._actors.pool import PoolMap
from mpirpc.rpc._handles.future import UNSET, Args, Kwargs, refuse_own_turn
from mpirpc.rpc._workers import Worker


@exported_by("mpirpc")
class ActorGroup(Sequence[Actor]):
    """Builds one actor on each of the workers, all at once, and waits for them.

    All members run the same calls in the same order, whichever workers make them, so methods may
    meet in collectives. An item is an `Actor`, and a slice is a group.

    Args:
        workers: Their names, ids or `WorkerInfo`s.
        cls, args, kwargs, timeout, isolate, max_restarts: As for an `Actor`. Isolated members are
            no ranks, and cannot meet in collectives.

    Raises:
        TypeError: `workers` is one name, and not a list.
        Exception: An error of any member, as for an `Actor`.
    """

    def __init__(
        self,
        workers: Iterable[Worker],
        cls: Callable[..., object],
        args: Args = None,
        kwargs: Kwargs = None,
        timeout: float = UNSET,
        *,
        isolate: bool = False,
        max_restarts: int = 0,
    ) -> None:
        if isinstance(workers, str):
            raise TypeError(f"workers must be a list of workers, such as [{workers!r}]")
        constructor, isolation = Constructor(cls, None), Isolation(isolate, max_restarts)
        addresses, self._history = build(
            workers, constructor, args, kwargs, timeout, isolation=isolation
        )
        self._name = name_of(cls)
        self._members = tuple(make_handle(address, self._name) for address in addresses)

    def _of(self, members: Iterable[Actor]) -> ActorGroup:
        group = object.__new__(ActorGroup)
        group._name, group._history, group._members = self._name, self._history, tuple(members)
        return group

    def __len__(self) -> int:
        return len(self._members)

    @overload
    def __getitem__(self, index: int) -> Actor: ...

    @overload
    def __getitem__(self, index: slice) -> ActorGroup: ...

    def __getitem__(self, index: int | slice) -> Actor | ActorGroup:
        return self._of(self._members[index]) if isinstance(index, slice) else self._members[index]

    def __repr__(self) -> str:
        return f"ActorGroup({self._name}, owners={[actor.owner().name for actor in self]})"

    def _targets(self) -> Members:
        return Members([actor._address for actor in self._members], self._history)

    def _proxy(self, invoke: Callable[..., Any], timeout: float) -> Any:
        return ActorProxy(functools.partial(invoke, self._targets()), self._name, timeout)

    def rpc_sync(self, timeout: float = UNSET) -> Any:
        """Call a method of every member, and wait for all.

        Args:
            timeout: As in `Actor.rpc_sync`.

        Returns:
            A proxy whose methods return a list of results. They raise a member's error once every
            member's call is over.
        """
        return self._proxy(call_group, timeout)

    def rpc_async(self, timeout: float = UNSET) -> Any:
        """Start a method of every member.

        Args:
            timeout: As in `Actor.rpc_sync`.

        Returns:
            A proxy whose methods return a future for the list of results. It cannot be cancelled.
        """
        return self._proxy(call_group_async, timeout)

    def remote(self, timeout: float = UNSET) -> Any:
        """Start a method of every member, and leave the results there.

        Args:
            timeout: As in `Actor.rpc_sync`.

        Returns:
            A proxy whose methods return a list of RRefs.
        """
        return self._proxy(call_group_remote, timeout)

    def map(
        self,
        method_name: str,
        *iterables: Iterable[Any],
        unordered: bool = False,
        buffersize: int | None = None,
    ) -> Iterator[Any]:
        """Call a method once for each item, on whichever member is free. Calls have no timeout.

        Each member gets its first item now. Further items are read while the results are.

        Args:
            method_name: The method.
            *iterables: One for each of its arguments.
            unordered: Give the results as they come.
            buffersize: The most items whose results are unread. By default there is no limit.

        Returns:
            An iterator of the results. It raises an item's error in place of that item's result,
            and then ends.

        Raises:
            TypeError: `method_name` is not a string, or there is no iterable.
            ValueError: The group is empty, or `buffersize` is less than 1.
        """
        if not (isinstance(method_name, str) and iterables):
            raise TypeError('map takes the name of a method and its items, as in map("f", items)')
        if not (buffersize is None or (isinstance(buffersize, int) and buffersize >= 1)):
            raise ValueError(f"buffersize must be a whole number, at least 1; not {buffersize!r}")
        if not self._members:
            raise ValueError("map needs a group with at least one member")
        method = f"{self._name}.{method_name}"
        for actor in self:
            refuse_own_turn(actor._address, method)
        members = [functools.partial(it._call_async, method, kwargs=None, timeout=0) for it in self]
        items = zip(*iterables, strict=False)
        return PoolMap(members, items, buffersize or math.inf).results(unordered)

    def alive(self) -> ActorGroup:
        """Return a group without the members whose workers are known to be lost."""
        return self._of(it for it in self._members if it.owner().id not in it._agent.pending.lost)

    def close(self) -> None:
        """Close every member, all at once.

        Raises:
            DeadlineError: As in `Actor.close`.
        """
        close_all(self.alive()._targets())
