"""One outcome for a call to several actors.

If a member raises, the others may wait for it in a collective until they time out. So its error is
logged at once, and is the one that the caller gets.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mpirpc._process.interrupts import uninterruptible
from mpirpc._text import log
from mpirpc.rpc.internal import Address, AnyFuture, Future, error_of, gather, wait_until_done


class _Blame:
    """It must not hold the futures, which hold it from C++, where no cycle is collected."""

    @uninterruptible  # torch swallows what is raised in a callback that it runs at once
    def __init__(self, futures: Sequence[Future[Any]], owners: list[str], function: str) -> None:
        self.culprit: int | None = None  # the first to fail, other than by a timeout
        self._owners, self._function = owners, function
        self._unfinished = {id(future): at for at, future in enumerate(futures)}
        for future in futures:
            AnyFuture.add_done_callback(future, self._note(id(future)))

    def _note(self, key: int) -> Callable[[Any], None]:
        @uninterruptible
        def note(future: Any) -> None:
            at, error = self._unfinished.pop(key), error_of(future)
            if error is None or isinstance(error, TimeoutError) or self.culprit is not None:
                return
            self.culprit = at
            if others := len(self._unfinished):
                text = "%s failed on %s, and its caller waits for %d more of the group: %s"
                log.error(text, self._function, self._owners[at], others, error.__cause__ or error)

        return note


def _owners(addresses: Sequence[Address]) -> list[str]:
    return [address.owner_name() for address in addresses]


def waiter(addresses: Sequence[Address], function: str) -> Callable[[list[Future[Any]]], list[Any]]:
    """A function that waits for every member, and returns their results."""
    owners = _owners(addresses)

    def wait(futures: list[Future[Any]]) -> list[Any]:
        blame = _Blame(futures, owners, function)
        wait_until_done(futures)
        for future in futures[blame.culprit :] if blame.culprit is not None else ():
            future.wait()
        return [future.wait() for future in futures]

    return wait


def joined(
    futures: list[Future[Any]], addresses: Sequence[Address], function: str
) -> Future[list[Any]]:
    blame = _Blame(futures, _owners(addresses), function)
    future = gather(futures, lambda: None if blame.culprit is None else futures[blame.culprit])
    future.may_cancel = False  # some members would run it, and meet others' next call
    return future
