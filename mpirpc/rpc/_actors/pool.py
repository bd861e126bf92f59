"""`ActorGroup.map`: gives each item to whichever member is free.

The thread that reads the results also reads the items and makes the calls, so there is no lock. It
gives a member its next item before it yields that member's result.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from mpirpc._process.interrupts import came_from_handler
from mpirpc.rpc._handles.failure import error_of
from mpirpc.rpc._handles.future import Future, on_failure
from mpirpc.rpc._handles.waits import FinishedFutures

Member = Callable[[tuple[Any, ...]], Future[Any]]  # starts a call with these arguments


class PoolMap:
    """It starts the first calls when it is made."""

    def __init__(
        self, members: Iterable[Member], items: Iterable[tuple[Any, ...]], buffersize: float
    ) -> None:
        self._items: Iterator[tuple[int, tuple[Any, ...]]] = enumerate(items)
        self._free, self._buffersize = deque(members), buffersize
        self._finished = FinishedFutures()
        # These three are by the number of the item.
        self._running: dict[int, Member] = {}
        self._unread: dict[int, Future[Any]] = {}
        self._ready: deque[int] = deque()  # the unread ones that have ended, for `unordered`
        self._error: Exception | None = None  # from reading or sending an item
        self._start_calls()

    def _start_calls(self) -> None:
        try:
            while self._free and len(self._unread) < self._buffersize:
                number, arguments = next(self._items)
                self._unread[number] = future = self._free[0](arguments)
                self._running[number] = self._free.popleft()
                self._finished.watch(number, future)
        except StopIteration:
            pass
        except Exception as error:
            if came_from_handler(error):
                raise
            self._items, self._error = iter(()), error

    def _note_ends(self, unordered: bool) -> None:
        while self._finished.numbers:
            number = self._finished.numbers.popleft()
            self._free.append(self._running.pop(number))
            if unordered:
                self._ready.append(number)
            if error_of(self._unread[number]) is not None:
                self._items = iter(())  # the map ends at this item
        self._start_calls()

    def results(self, unordered: bool) -> Iterator[Any]:
        try:
            for number in itertools.count():
                self._note_ends(unordered)
                if not self._unread:
                    break
                while not self._ready if unordered else number in self._running:
                    self._finished.wait(None)
                    self._note_ends(unordered)
                # The result passes through a list, so that this frame does not hold it.
                result = [self._unread.pop(self._ready.popleft() if unordered else number).wait()]
                self._start_calls()
                yield result.pop()
            if self._error is not None:
                raise self._error
        finally:
            self._error = None
            while self._unread:  # do not warn of failures that nobody has waited for
                on_failure(self._unread.popitem()[1], lambda: None)
