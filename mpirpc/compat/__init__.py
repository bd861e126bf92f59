"""Runs programs written for torch.distributed.rpc on mpirpc. See docs/porting.md."""

from __future__ import annotations

import functools

__all__ = ["install"]


@functools.cache
def install() -> None:
    """Make torch's RPC names lead to mpirpc, and the job's ranks stand in for spawned processes.

    Every rank calls this, before the program takes names from those modules. It starts MPI, and a
    second call does nothing.

    Raises:
        LaunchError: MPI cannot start.
    """
    from mpirpc.compat import _environment, _group_start, _names, _spawn

    _names.replace()
    # A DataLoader worker imports the program again, and so comes here too, but is not a rank.
    if _environment.is_rank():
        _environment.fill()
        _spawn.replace()
        _group_start.replace()
