"""Moves the parts of a tensor from the ranks that have them to the ranks that want them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import xxhash

from mpirpc._memory import views
from mpirpc._memory.views import Loan
from mpirpc._mpi.transfer import failures
from mpirpc._mpi.transfer.exchange import Exchange
from mpirpc._process.interrupts import came_from_handler
from mpirpc.errors import MpirpcError
from mpirpc.sharding._boxes import Box
from mpirpc.sharding._layout import Cell

if TYPE_CHECKING:
    from mpirpc._mpi.teams.team import Team

T = TypeVar("T")
Part = tuple[Box, torch.Tensor]
Transfer = tuple[int, torch.Tensor]  # a rank of the team, and a contiguous tensor on the host

_FLOW_TAG, _NOTICE_TAG = 0, 1  # on a team that serves one operation


def share(team: Team | None, operation: str, rank: int, step: Callable[[], T]) -> dict[int, T]:
    """Every member's result of `step`, by its rank in the job. If one fails, all raise."""
    cause = None
    try:
        mine: tuple[int, T | None, str | None] = (rank, step(), None)
    except Exception as error:
        if came_from_handler(error):
            raise
        mine, cause = (rank, None, f"rank {rank}: {error}"), error
    replies: list[Any] = [mine] if team is None else team.allgather(mine, operation)
    if faults := [fault for _, _, fault in replies if fault]:
        raise ValueError(f"{operation}: {faults[0]}") from cause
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
    if team is None:
        _pack(0, peers, sources, targets, held, wanted)
        return
    notices = failures.Notices(team, _NOTICE_TAG)
    try:
        lent = [Loan.behind(tensor) for _, tensor in (*held, *wanted) if not tensor.is_meta]
        sends, receives, unpack = _pack(team.rank, peers, sources, targets, held, wanted)

        def check() -> None:
            views.check_intact(lent)
            notices.check(operation, only_urgent=True)

        _all_to_all(team, operation, sends, receives, check)
        views.check_intact(lent)
        for view, received in unpack:
            view.copy_(received)
    except BaseException as error:
        if not failures.is_waited_out(error):
            notices.send(is_urgent=True)
        team.close(clean=False)
        ours = failures.explained(error, f"rank {members[team.rank]}: {operation}")
        raise ours from ours.__cause__


def _pack(
    me: int,
    peers: Mapping[int, int],
    sources: Sequence[Cell],
    targets: Sequence[Cell],
    held: Sequence[Part],
    wanted: Sequence[Part],
) -> tuple[list[Transfer], list[Transfer], list[tuple[torch.Tensor, torch.Tensor]]]:
    """Copy what stays on this rank. Returns the sends, the receives, and the copies to follow."""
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
    return sends, receives, unpack


def _all_to_all(
    team: Team,
    operation: str,
    sends: Sequence[Transfer],
    receives: Sequence[Transfer],
    check: Callable[[], None],
) -> None:
    # Guarded, so that no rank finishes on the memory of one that has given up and gone on.
    exchange = Exchange(team, _FLOW_TAG, _by_peer(sends), _by_peer(receives), is_guarded=True)
    team.enter(operation)
    try:
        exchange.post()
        exchange.finish(operation, check, names_peers=True)
    except BaseException:
        exchange.abandon()
        raise
    if spoiled := [team.job_ranks[flow.peer] for flow in exchange.inflows if not flow.is_intact]:
        raise MpirpcError(
            f"rank {team.job_ranks[team.rank]}: {operation} failed: on rank {spoiled[0]}, "
            f"{views.resized()}"
        )


def _by_peer(transfers: Sequence[Transfer]) -> dict[int, list[Loan]]:
    loans = defaultdict(list)
    for peer, tensor in transfers:
        loans[peer].append(Loan.of(tensor))
    return loans


def _on_host(view: torch.Tensor, copy: bool) -> torch.Tensor:
    if views.is_plain_memory(view):
        return view
    buffer = views.host_tensor(view.shape, view.dtype)
    return buffer.copy_(view) if copy else buffer
