"""Exchanges among a team's ranks: flows to and from many peers at once, and a maximum."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from mpirpc._mpi import library
from mpirpc._mpi.transfer import bulk

if TYPE_CHECKING:
    from mpirpc._memory.views import Loan
    from mpirpc._mpi.teams.team import Team

TESTS_BEFORE_YIELDING = range(32)


class Exchange:
    """At most one flow to each peer, and one from it.

    Call `post` and then `finish`, or after any exception `abandon`.
    A team runs one exchange at a time, and none after a failure. So the same `tag` serves them all.
    Both ranks of a pair list the same sizes in the same order, and choose the same `is_guarded`.
    """

    def __init__(
        self,
        team: Team,
        tag: int,
        sends: Mapping[int, Sequence[Loan]],
        receives: Mapping[int, Sequence[Loan]],
        is_guarded: bool = False,
    ) -> None:
        comm, piece, rank, size = team.comm, bulk.PIECE_BYTES, team.rank, team.size
        self._team = team
        self.inflows = [
            bulk.Inflow(comm, peer, tag, loans, piece, is_guarded)
            for peer, loans in receives.items()
        ]
        # Each rank starts with the one after it, so that they do not all send to rank 0 at once.
        outflows = [
            bulk.Outflow(comm, peer, tag, sends[peer], piece, is_guarded, may_buffer=not is_guarded)
            for peer in sorted(sends, key=lambda peer: (peer - rank) % size)
        ]
        self._flows: list[bulk.Inflow | bulk.Outflow] = [*self.inflows, *outflows]

    def post(self) -> None:
        """With no test, which might copy a piece that has arrived and so hold up the sends."""
        for flow in self._flows:
            flow.post()

    def finish(
        self,
        operation: str,
        check: Callable[[], None],
        timeout: float | None = None,
        names_peers: bool = False,
    ) -> None:
        """Move everything. `check` may raise to end a wait.

        A timeout names the ranks that have not entered the team's collective, or with `names_peers`
        those whose flows are unfinished.
        """
        for _ in TESTS_BEFORE_YIELDING:
            if self._advance():
                return
        while self._flows:
            peers = [flow.peer for flow in self._flows] if names_peers else None
            has_moved = self._test_of_progress(check)
            self._team.wait_for(has_moved, operation, timeout=timeout, peers=peers)

    def abandon(self) -> None:
        for flow in self._flows:
            flow.abandon()

    def _advance(self) -> bool:
        self._flows = [flow for flow in self._flows if not flow.advance()]
        return not self._flows

    def _test_of_progress(self, check: Callable[[], None]) -> Callable[[], bool]:
        """A wait naps longer as it lasts, which would starve a flow of many pieces."""
        flows = self._flows
        moved = sum(flow.pieces_moved for flow in flows)

        def has_moved() -> bool:
            check()
            return self._advance() or sum(flow.pieces_moved for flow in flows) > moved

        return has_moved


def greatest(team: Team, number: int, operation: str) -> int:
    """The greatest of the ranks' numbers, on every rank."""
    mine, result = np.array([number], np.int64), np.zeros(1, np.int64)
    team.enter(operation)
    request = team.comm.Iallreduce(mine, result, library.start().MAX)
    team.wait([request], operation, keep=(mine, result))
    return int(result[0])
