"""Turns the `comm=` argument of a public function into a team of the right ranks.

`comm` may be an mpi4py communicator, a process group of torch, or a list of ranks of the job. A
process group needs translating, since torch.distributed may number its ranks differently from MPI.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import torch.distributed as dist

from mpirpc._mpi import library
from mpirpc._mpi.teams.create import open_team
from mpirpc._mpi.teams.team import DEFAULT_TIMEOUT, Team

if TYPE_CHECKING:
    from mpirpc._mpi.library import Comm

Members: TypeAlias = "Comm | dist.ProcessGroup | Sequence[int]"


def in_job(torch_ranks: Sequence[int]) -> list[int]:
    """Translate ranks of torch's default group into ranks of the job.

    The two differ under `mpi://?ranks=`. A default group that was made without mpirpc's help is
    taken to number its ranks as MPI does.
    """
    world: Any = dist.group.WORLD if dist.is_initialized() else None
    team = getattr(world, "_team", None)  # of mpirpc's own backend
    if world is not None and team is None:
        store = world.get_group_store()
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        team = getattr(store, "team", None)  # of gloo or NCCL, through mpi://
    return list(torch_ranks) if team is None else [team.job_ranks[rank] for rank in torch_ranks]


def check_own(torch_rank: int, job_rank: int) -> None:
    """Raise a ValueError if `in_job` gets this rank wrong, and so cannot be trusted for others."""
    if in_job([torch_rank]) != [job_rank]:
        raise ValueError(
            f"rank {job_rank} of the job is rank {torch_rank} to torch.distributed, and mpirpc "
            "cannot tell who the others are. Keep the process group alive, and start it with "
            'init_method="mpi://" or "mpi://?ranks=1,2".'
        )


def listed(comm: object, job_rank: int, job_size: int) -> list[int] | None:
    """Return the job's ranks in a process group or a list, or None if `comm` is neither."""
    if isinstance(comm, dist.ProcessGroup):
        check_own(dist.get_rank(), job_rank)
        return in_job(dist.get_process_group_ranks(comm))
    if comm is dist.GroupMember.NON_GROUP_MEMBER or type(comm) is int:
        raise ValueError(
            f"rank {job_rank}: comm is {comm}, as new_group gives to ranks outside the group. Only "
            "members may use a group, and a list of ranks needs brackets."
        )
    if not isinstance(comm, list | tuple | range):
        return None
    ranks = [operator.index(rank) for rank in comm]
    if len(set(ranks)) < len(ranks) or not all(0 <= rank < job_size for rank in ranks):
        raise ValueError(f"rank {job_rank}: comm={ranks} are not distinct ranks below {job_size}")
    if job_rank not in ranks:
        raise ValueError(f"rank {job_rank} is not in comm={ranks}; only members may use it")
    return ranks


def open_team_of(
    purpose: str,
    comm: Members | None,
    timeout: float | None = DEFAULT_TIMEOUT,
    *,
    may_retry: bool = False,
) -> Team:
    """Like `open_team`, for any kind of `comm`."""
    job = library.start().COMM_WORLD
    if (ranks := listed(comm, job.rank, job.size)) is not None:
        return open_team(purpose, None, timeout, ranks=ranks, may_retry=may_retry)
    return open_team(purpose, cast(Any, comm), timeout, may_retry=may_retry)
