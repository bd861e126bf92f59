"""Work beside the scheduler's, which lives and ends with an `init_rpc`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from mpirpc._protocol.status import Record


class Tenant:
    """Such as an actor. Any thread may call these, and only `join` may run users' code or wait."""

    @property
    def is_idle(self) -> bool:
        """Whether a graceful shutdown may end now."""
        return True

    def records(self) -> Iterable[Record]:
        """Rows for `diagnose`."""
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
