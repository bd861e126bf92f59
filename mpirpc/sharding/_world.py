"""This process's rank and the job's size, for which `mpirpc.testing.fake_world` can stand in."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

from mpirpc._mpi import library
from mpirpc._mpi.teams.members import open_team_of
from mpirpc._mpi.teams.team import Team
from mpirpc.errors import MpirpcError

if TYPE_CHECKING:
    from mpirpc._mpi.teams.members import Members


class World(NamedTuple):
    rank: int
    size: int


pretended: ContextVar[World | None] = ContextVar("mpirpc.sharding.pretended", default=None)


def current() -> World:
    world = pretended.get()
    if world is None:
        job = library.start().COMM_WORLD
        world = World(job.rank, job.size)
    return world


def open_team(operation: str, comm: Members | None, timeout: float | None) -> Team | None:
    """Return a team for a collective operation, or None in a fake world of one rank."""
    world = pretended.get()
    if world is None:
        return open_team_of(operation, comm, timeout)
    if world.size > 1:
        raise MpirpcError(
            f"{operation} needs the other ranks, and inside fake_world({world.rank}, {world.size}) "
            "there are none. Test it under mpiexec, or in fake_world(0, 1)."
        )
    return None
