"""Picks who takes part in a save or a load: one process, a team, or a driver and its owners."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from mpirpc._state.stateful import Holding
from mpirpc._state.steps import Crew, MakeMember, TeamCrew
from mpirpc.checkpoint import _driver
from mpirpc.sharding.internal import current_world, open_team

if TYPE_CHECKING:
    from mpirpc._mpi.library import Comm


class Callers(NamedTuple):
    """Who calls a save or a load together, and how long each waits for the others."""

    collective: bool
    comm: Comm | None
    timeout: float | None


def assemble(make: MakeMember, state: Any, operation: str, callers: Callers) -> Crew:
    """The crew for one operation on a state. The caller closes it."""
    if not callers.collective:
        if callers.comm is not None:
            raise ValueError("with collective=False one rank calls alone, so there is no comm")
        return _driver.assemble(make, state, operation, callers.timeout)
    team = open_team(operation, callers.comm, callers.timeout)
    rank, job_size = current_world()
    holding = Holding([((), state)], rank=rank, job_size=job_size, collective=True)
    if team is None:
        return Crew(make(holding), operation)
    holding.position, holding.callers = team.rank, team.size
    return TeamCrew(make(holding), operation, team)
