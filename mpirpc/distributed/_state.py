"""Whether a group has failed. After that its ranks' operations no longer pair up, so none may run.

There is no lock: the fields only ever change from sound to failed.
"""

from __future__ import annotations

from typing import NoReturn

from mpirpc._mpi.transfer import failures
from mpirpc._mpi.transfer.collectives import Collectives
from mpirpc._process.interrupts import uninterruptible
from mpirpc.errors import MpirpcError


class Refusal(MpirpcError):
    """A failure after which the ranks' operations still pair up, so that the group lives on."""


class GroupState:
    def __init__(self, wire: Collectives, who: str) -> None:
        self.who = who
        self.failure: str | None = None
        self.stops_messages = False  # sends and receives outlive a collective that was waited out
        self._wire = wire

    @uninterruptible
    def fail(self, name: str, error: BaseException) -> BaseException:
        """Record that an operation broke off, and tell the other ranks. Returns what to raise."""
        title = f"{self.who}: {name}"
        ours = failures.explained(error, title)
        is_urgent = not failures.is_waited_out(ours)
        if self.failure is None:
            is_ours = isinstance(ours, MpirpcError)
            self.failure = str(ours) if is_ours else f"{title} was stopped by {ours!r}"
        if is_urgent and not self._wire.aborted:
            self.stops_messages = self._wire.aborted = True
        self._wire.notices.send(is_urgent)
        return ours

    def refuse(self, name: str) -> NoReturn:
        kind = "operation" if self.stops_messages else "collective"
        raise MpirpcError(
            f"{self.who}: cannot run {name}, because an earlier {kind} of this group failed. "
            f"Destroy the group and make a new one. The failure was: {self.failure}"
        )
