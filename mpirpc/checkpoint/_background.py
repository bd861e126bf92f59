"""The thread behind `async_save`, and the errors that nobody has seen yet.

A process has one background save at a time, so that it needs only one copy of the state. `_lock`
guards `_latest`.
"""

from __future__ import annotations

import atexit
import concurrent.futures
import functools
import os
import threading
from collections.abc import Callable

from mpirpc._mpi import library
from mpirpc._public import exported_by
from mpirpc.errors import CheckpointError

_lock = threading.Lock()
_latest: SaveFuture | None = None


@exported_by("mpirpc.checkpoint")
class SaveFuture(concurrent.futures.Future[None]):
    """Completes once the checkpoint is committed. It cannot be cancelled."""

    _seen = False
    _forget: Callable[[], object]  # cancels the check for an unseen error at exit

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Wait for the save. Its error then counts as seen, and the next save does not raise it.

        Args:
            timeout: Seconds; None for no limit.

        Returns:
            The error, or None.

        Raises:
            concurrent.futures.TimeoutError: The timeout ran out. The save goes on.
        """
        error = super().exception(timeout)
        self._seen = True
        return error

    def result(self, timeout: float | None = None) -> None:
        """Wait for the save.

        Args:
            timeout: Seconds; None for no limit.

        Raises:
            concurrent.futures.TimeoutError: The timeout ran out. The save goes on.
            Exception: The save's own error, as in `save`.
        """
        if (error := self.exception(timeout)) is not None:  # the base class tests its truth
            raise error

    def wait(self) -> None:
        """Wait as `result` does. This is the name that torch's futures use."""
        self.result()


def start(work: Callable[[], None]) -> SaveFuture:
    global _latest
    future = SaveFuture()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            work()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(None)

    _report_at_exit_without_mpi()
    with _lock:
        threading.Thread(target=run, name="mpirpc-async-save").start()
        _latest = future
        future._forget = library.at_exit(raise_unseen_error)
    return future


def wait() -> None:
    """Wait for the background save, if there is one. Its error stays for the next save."""
    if (future := _latest) is not None:
        concurrent.futures.wait([future])


def unseen_error() -> CheckpointError | None:
    """Wait for the background save. Return its error, unless the program has already seen it."""
    global _latest
    wait()
    with _lock:
        future, _latest = _latest, None
    if future is None:
        return None
    future._forget()
    if future._seen or (cause := future.exception()) is None:
        return None
    error = CheckpointError(f"an earlier async_save failed: {cause}")
    error.__cause__ = cause
    return error


def raise_unseen_error() -> None:
    if error := unseen_error():
        raise error


@functools.cache
def _report_at_exit_without_mpi() -> None:
    def report() -> None:
        if error := unseen_error():
            library.abort(1, str(error))  # an exception here would leave the exit status at 0

    def forget_in_child() -> None:
        global _latest, _lock
        _latest, _lock = None, threading.Lock()

    atexit.register(report)
    os.register_at_fork(after_in_child=forget_in_child)
