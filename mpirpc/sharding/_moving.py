"""Moves the parts of a tensor from the ranks that have them to the ranks that want them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import xxhash

from mpirpc._memory import views
from mpirpc._mpi.transfer import exchange
from mpirpc.sharding._boxes import Box
from mpirpc.sharding._layout import Cell

if TYPE_CHECKING:
    from mpirpc._mpi.teams.team import Team

T = TypeVar("T")
Part = tuple[Box, torch.Tensor]


def share(team: Team | None, operation: str, rank: int, step: Callable[[], T]) -> dict[int, T]:
    """Every member's result of `step`, by its rank in the job. If one fails, all raise."""
    cause = None
    try:
        mine: tuple[int, Any, str | None] = (rank, step(), None)
    except Exception as error:
        mine, cause = (rank, None, f"rank {rank}: {error}"), error
    replies = [mine] if team is None else team.allgather(mine, operation)
    if failures := [failure for _, _, failure in replies if failure]:
        raise ValueError(f"{operation}: {failures[0]}") from cause
    return {member: result for member, result, _ in replies}


def agree(team: Team | None, operation: str, rank: int, step: Callable[[], object]) -> list[int]:
    """The members' ranks in the job, once `step` has described the same call on each of them."""
    digests = share(team, operation, rank, lambda: xxhash.xxh3_64_digest(repr(step()).encode()))
    first, *others = digests
    for other in others:
        if digests[other] != digests[first]:
            raise ValueError(
                f"{operation}: ranks {first} and {other} were given different sizes, dtypes, specs "
                "or ranks. Every rank must make the same call."
            )
    return list(digests)


def check_memory(tensors: Iterable[torch.Tensor]) -> None:
    if any(not tensor.is_meta and views.is_freed(tensor) for tensor in tensors):
        raise ValueError("a tensor's storage has been freed")


@torch.no_grad()
def move(
    team: Team | None,
    operation: str,
    members: Sequence[int],
    sources: Sequence[Cell],
    targets: Sequence[Cell],
    held: Sequence[Part],
    wanted: Sequence[Part],
) -> None:
    """Fill `wanted`, this rank's part of `targets`, from `held`, its part of `sources`."""
    peers = {rank: peer for peer, rank in enumerate(members)}
    for box, rank in (*sources, *targets):
        if rank not in peers and box.volume:
            raise ValueError(f"{operation}: {box} is on rank {rank}, which is not in `comm`")
    me = 0 if team is None else team.rank
    # Both ends of a pair go through the sources in sorted order, and for each through the targets.
    held, wanted = (sorted(parts, key=lambda part: part[0]) for parts in (held, wanted))
    sends, receives, unpack = [], [], []
    targets = sorted(targets)
    for source, tensor in held:
        packed: dict[Box, torch.Tensor] = {}
        for target, rank in targets:
            if (common := source.overlap(target)) and peers[rank] != me:
                if common not in packed:
                    packed[common] = _on_host(common.view(tensor, source), copy=True)
                sends.append((peers[rank], packed[common]))
        for target, into in wanted:
            if common := source.overlap(target):
                common.view(into, target).copy_(common.view(tensor, source))
    for source, rank in sorted(sources):
        for target, into in wanted:
            if (common := source.overlap(target)) and peers[rank] != me:
                view = common.view(into, target)
                receives.append((peers[rank], _on_host(view, copy=False)))
                if receives[-1][1] is not view:
                    unpack.append((view, receives[-1][1]))
    if team is not None:
        exchange.all_to_all(team, sends, receives, operation)
    for view, received in unpack:
        view.copy_(received)


def _on_host(view: torch.Tensor, copy: bool) -> torch.Tensor:
    if views.is_plain_memory(view):
        return view
    buffer = torch.empty(view.shape, dtype=view.dtype, device="cpu")
    return buffer.copy_(view) if copy else buffer
