"""Pretends a job, so that code which builds sharded state can be tested in one process."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from mpirpc.sharding.internal import World, pretended_world


@contextlib.contextmanager
def fake_world(rank: int, world_size: int) -> Iterator[None]:
    """Make `mpirpc.sharding` take this thread for one rank of a job, without starting MPI.

    Calls that need other ranks raise, unless `world_size` is 1.

    Args:
        rank: The rank to pretend.
        world_size: The number of ranks to pretend.

    Yields:
        Nothing. The pretence lasts for the `with` block.

    Raises:
        ValueError: `rank` is not below `world_size`, or is negative.
    """
    if not 0 <= rank < world_size:
        raise ValueError(f"there is no rank {rank} in a world of {world_size}")
    before = pretended_world.set(World(rank, world_size))
    try:
        yield
    finally:
        pretended_world.reset(before)
