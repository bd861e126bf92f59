"""Whether one `init_rpc` still works, and why not.

An exception that leaves a step of sending or polling halfway may have lost a message. RPC never
goes on from there: it fails on this rank, as a whole, and every later call says why.
"""

from __future__ import annotations

from mpirpc._process import ending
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
        return f"has failed, since {self.failure!r} stopped it in the middle of a step"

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
