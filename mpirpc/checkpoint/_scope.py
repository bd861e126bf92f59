"""Picks who takes part in a save or a load: one process, a team, or a driver and its owners."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from mpirpc._state.participants import P, Participants, TeamParticipants
from mpirpc._state.stateful import LocalState
from mpirpc.checkpoint import _driver
from mpirpc.sharding.internal import current_world, open_team

if TYPE_CHECKING:
    from mpirpc.sharding.internal import Members


class Scope(NamedTuple):
    """Who calls a save or a load together, and how long each waits for the others."""

    collective: bool
    comm: Members | None
    timeout: float | None


def assemble(
    make: Callable[[LocalState], P], state: object, operation: str, scope: Scope
) -> Participants[P]:
    """Return the participants for one operation on a state. The caller closes them."""
    if not scope.collective:
        if scope.comm is not None:
            raise ValueError("with collective=False one rank calls alone, so there is no comm")
        return _driver.assemble(make, state, operation, scope.timeout)
    team = open_team(operation, scope.comm, scope.timeout)
    rank, job_size = current_world()
    local_state = LocalState(
        [((), state)], rank=rank, job_size=job_size, collective=True, timeout=scope.timeout
    )
    if team is None:
        return Participants(make(local_state), operation)
    local_state.position, local_state.callers, local_state.team = team.rank, team.size, team
    return TeamParticipants(make(local_state), operation, team, release=team.close)
