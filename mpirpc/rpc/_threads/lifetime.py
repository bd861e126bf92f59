"""The lifetime of one `init_rpc`: whether it has ended and why, and the work that ends with it.

Sending and polling happen in critical sections, which hold signals back (see
`_process/interrupts.py`). Another exception, such as a RecursionError, can still leave one halfway,
and a message may then have been lost. To go on would risk a hang or a wrong result. So RPC fails as
a whole on this rank, and every later call says why.

There is no lock: `is_over` and `failure` are set once, and any thread may read them.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping

from mpirpc._process import ending, launcher
from mpirpc._protocol.status import Record
from mpirpc.errors import MpirpcError
from mpirpc.rpc._threads.events import Wakeup


class Lifetime:
    def __init__(self) -> None:
        self.is_over = False
        self.failure: BaseException | None = None  # the exception that broke a critical section
        self.supervisor = Wakeup()  # the scheduler's supervisor thread sleeps on this

    def on_broken(self, error: BaseException) -> None:
        """End RPC, because an exception has left a critical section halfway.

        The supervisor does the closing, since this thread may be out of stack.
        """
        if not self.is_over:
            self.failure, self.is_over = error, True
            self.supervisor.ring()

    @property
    def ending(self) -> str:
        """How RPC ended, as the rest of a sentence that begins with "RPC"."""
        if self.failure is None:
            return "has been shut down"
        return f"has failed, since {self.failure!r} stopped it halfway through sending or polling"

    def error(self) -> MpirpcError:
        error = MpirpcError(f"RPC {self.ending}")
        error.__cause__ = self.failure
        return error


def not_running(last: Lifetime | None) -> MpirpcError:
    """Return the error for using RPC while it is not running, given the latest lifetime if any."""
    if ending.is_forked():
        state = "a forked child, such as a DataLoader worker, cannot make calls"
    elif last is None and not ending.is_rank() and (rank := os.environ.get(launcher.PARENT_RANK)):
        state = f"this process is a child of rank {rank}, and only ranks can use mpirpc"
    elif last is None:
        state = "call mpirpc.init_rpc() first"
    elif last.failure is None:
        state = "it has been shut down"
    else:
        return last.error()
    return MpirpcError(f"RPC has not been initialized: {state}")


class BackgroundWork:
    """Work that the scheduler does not see, and that must end with its `init_rpc`.

    Actors, streams, executors and the loop for `async def` handlers are such work. Each puts itself
    in `Endpoint.background_work`, where `shutdown`, `diagnose` and `stats` find it. Any thread may
    call these methods, and only `join` may wait or run users' code.
    """

    @property
    def is_idle(self) -> bool:
        """Whether this has nothing under way that a graceful shutdown must wait for."""
        return True

    @property
    def may_read_streams(self) -> bool:
        """Whether this has work under way that is neither a call's nor a generator's.

        A graceful shutdown closes no stream while any such work is left.
        """
        return False

    @property
    def is_open_stream(self) -> bool:
        """Whether this runs a generator that `close_stream` has yet to close."""
        return False

    def close_stream(self) -> None:
        """Close this generator, if it is one, because a graceful shutdown has found no reader."""

    def records(self) -> Iterable[Record]:
        """Return what `diagnose` should say about this."""
        return ()

    def counts(self) -> Mapping[str, int]:
        """Return the numbers to add to those of `stats`."""
        return {}

    def lose(self, rank: int) -> None:
        """React to the loss of a worker."""

    def stop(self) -> None:
        """Begin to end, because RPC is over."""

    def join(self, seconds: float) -> None:
        """After `stop`, finish cleaning up. Wait about `seconds` at most."""
