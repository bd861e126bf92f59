"""Whether one `init_rpc` still works, and why not.

An exception that leaves a step of sending or polling halfway may have lost a message. RPC never
goes on from there: it fails on this rank, as a whole, and every later call says why.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from mpirpc._process import ending
from mpirpc._protocol.status import Record
from mpirpc.errors import MpirpcError
from mpirpc.rpc._threads.events import Wakeup


class Lifetime:
    def __init__(self) -> None:
        self.is_over = False
        self.failure: BaseException | None = None
        self.supervisor = Wakeup()

    def on_broken(self, error: BaseException) -> None:
        """Leaves the rest to the supervisor, since this thread may be out of stack."""
        if not self.is_over:
            self.failure, self.is_over = error, True
            self.supervisor.ring()

    @property
    def ending(self) -> str:
        """How it ended. This reads well after "RPC"."""
        if self.failure is None:
            return "has been shut down"
        return f"has failed, since {self.failure!r} stopped it halfway through sending or polling"

    def error(self) -> MpirpcError:
        error = MpirpcError(f"RPC {self.ending}")
        error.__cause__ = self.failure
        return error


def not_running(last: Lifetime | None) -> MpirpcError:
    """The error for a use of RPC while it does not run."""
    if ending.is_forked():
        state = "a forked child, such as a DataLoader worker, cannot make calls"
    elif last is None:
        state = "call mpirpc.init_rpc() first"
    elif last.failure is None:
        state = "it has been shut down"
    else:
        return last.error()
    return MpirpcError(f"RPC has not been initialized: {state}")


class BackgroundWork:
    """Such as an actor. Any thread may call these, and only `join` may run users' code or wait."""

    @property
    def is_idle(self) -> bool:
        """Whether a graceful shutdown may end now."""
        return True

    def records(self) -> Iterable[Record]:
        """TraceRows for `diagnose`."""
        return ()

    def counts(self) -> Mapping[str, int]:
        """What to add to `stats`."""
        return {}

    def lose(self, rank: int) -> None:
        """A worker has been lost."""

    def stop(self) -> None:
        """RPC is over."""

    def join(self, seconds: float) -> None:
        """After `stop`, clear up, and wait about so long for that."""
