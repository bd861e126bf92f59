"""Two collectives beyond a team's own: an all-to-all of flows for resharding, and a maximum.

Like the team's own, they are critical sections, and one thread at a time may run them.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from mpirpc._memory.views import Loan, resized
from mpirpc._mpi import library
from mpirpc._mpi.transfer import staged
from mpirpc._mpi.transfer.flows import Flow, open_inflow, open_outflow
from mpirpc._mpi.waiting import Check, checking
from mpirpc._process.interrupts import uninterruptible
from mpirpc.errors import MpirpcError

if TYPE_CHECKING:
    from mpirpc._mpi.teams.team import Team


@uninterruptible
def all_to_all(
    team: Team,
    operation: str,
    tag: int,
    sends: Mapping[int, Sequence[Loan]],
    receives: Mapping[int, Sequence[Loan]],
    check: Check,
) -> None:
    """Send one flow to each peer in `sends`, and receive one from each peer in `receives`.

    Both ends of a flow must list the same sizes in the same order. The flows are guarded, so no
    rank takes a result from the memory of one that has given up and gone on. `check` may raise to
    end the wait. After any exception the team is of no further use.
    """
    comm, piece = team.comm, staged.PIECE_BYTES  # the other end may be on a GPU
    inflows = [
        open_inflow(comm, peer, tag, loans, piece, is_guarded=True)
        for peer, loans in receives.items()
    ]
    outflows = [
        open_outflow(comm, peer, tag, sends[peer], piece, is_guarded=True)
        for peer in in_turn(team, sends)
    ]
    flows: list[Flow] = [*inflows, *outflows]
    team.enter(operation)
    try:
        _finish(team, operation, flows, check)
    except BaseException:
        for flow in flows:
            flow.abandon()
        raise
    if spoiled := [team.job_ranks[flow.peer] for flow in inflows if not flow.is_intact]:
        raise MpirpcError(
            f"rank {team.job_ranks[team.rank]}: {operation} failed: on rank {spoiled[0]}, "
            f"{resized()}"
        )


def _finish(team: Team, operation: str, flows: list[Flow], check: Check) -> None:
    """Advance the flows until all have ended. Each is removed from the list as it ends.

    The loop has a function of its own, so that the caller's `try` covers every point in it at which
    an exception can arrive.
    """
    for flow in flows:
        flow.post()  # all first: a test might copy a piece that has arrived, and delay the sends
    while True:
        flows[:] = [flow for flow in flows if not flow.advance()]
        if not flows:
            return
        check()
        has_moved = checking(_test_of_progress(flows), check)
        team.wait_for(has_moved, operation, peers=[flow.peer for flow in flows])


def in_turn(team: Team, peers: Iterable[int]) -> list[int]:
    """Order the peers from the rank after this one, so that not all send to rank 0 at once."""
    ordered = sorted(peers)
    after = bisect.bisect(ordered, team.rank)
    return ordered[after:] + ordered[:after]


def _test_of_progress(flows: Sequence[Flow]) -> Callable[[], bool]:
    """Return a test that passes as soon as any piece has moved.

    One wait for a whole flow would nap for longer and longer, and starve a flow of many pieces.
    """
    moved = sum(flow.pieces_moved for flow in flows)

    def has_moved() -> bool:
        for flow in flows:
            flow.advance()
        return sum(flow.pieces_moved for flow in flows) > moved

    return has_moved


@uninterruptible
def greatest(team: Team, number: int, operation: str) -> int:
    """Return the greatest of the ranks' numbers, on every rank."""
    mine, result = np.array([number], np.int64), np.zeros(1, np.int64)
    team.enter(operation)
    request = team.for_collectives.Iallreduce(mine, result, library.start().MAX)
    team.wait([request], operation, keep=(mine, result))
    return int(result[0])
