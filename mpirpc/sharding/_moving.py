"""Moves the parts of a tensor from the ranks that have them to the ranks that want them.

Gathering, scattering and resharding are all this one operation. Every rank knows all cells before
and after, so each works out for itself what it sends and receives: the overlap of each old box with
each new one. All that goes to one peer travels as one flow.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import torch

from mpirpc._memory import views
from mpirpc._memory.gpu import buffers, streams
from mpirpc._memory.views import Loan
from mpirpc._mpi.transfer import exchange, staged
from mpirpc.sharding._boxes import Box
from mpirpc.sharding._layout import Cell
from mpirpc.sharding._meeting import FLOW_TAG, RankMeeting

Part = tuple[Box, torch.Tensor]  # a box of the whole, and the local tensor that holds it
Transfer = tuple[int, torch.Tensor]  # a rank of the team, and a contiguous tensor


def check_memory(tensors: Iterable[torch.Tensor]) -> None:
    if any(not tensor.is_meta and views.is_freed(tensor) for tensor in tensors):
        raise ValueError("a tensor's storage has been freed")


@torch.no_grad()
def move(
    meeting: RankMeeting,
    members: Sequence[int],
    sources: Sequence[Cell],
    targets: Sequence[Cell],
    held: Sequence[Part],
    wanted: Sequence[Part],
) -> None:
    """Fill this rank's `wanted` parts. Every member of the meeting calls this.

    Args:
        meeting: The collective call.
        members: The job's rank of each rank of the meeting's team.
        sources, targets: All ranks' cells, before and after.
        held, wanted: This rank's parts of those, with their tensors.
    """
    team, operation = meeting.team, meeting.operation
    peers = {rank: peer for peer, rank in enumerate(members)}
    for box, rank in (*sources, *targets):
        if rank not in peers and box.volume:
            problem = f"{operation}: {box} is on rank {rank}, which is not in `comm`"
            raise meeting.common(ValueError(problem))
    if team is None:
        _pack(0, peers, sources, targets, held, wanted)
        return
    lent = [Loan.behind(tensor) for _, tensor in (*held, *wanted) if not tensor.is_meta]
    sends, receives, unpack = _pack(team.rank, peers, sources, targets, held, wanted)

    def check() -> None:
        views.check_intact(lent)
        meeting.check()

    exchange.all_to_all(team, operation, FLOW_TAG, _by_peer(sends), _by_peer(receives), check)
    views.check_intact(lent)
    for view, received in unpack:
        view.copy_(received)


def _pack(
    me: int,
    peers: Mapping[int, int],
    sources: Sequence[Cell],
    targets: Sequence[Cell],
    held: Sequence[Part],
    wanted: Sequence[Part],
) -> tuple[list[Transfer], list[Transfer], list[tuple[torch.Tensor, torch.Tensor]]]:
    """Copy what stays on this rank, and return the sends, the receives, and the copies to follow.

    Each of those copies is a strided target, and the contiguous memory that receives its data.
    """
    # The two ends of a flow must list its buffers in the same order. So both go through the sources
    # in sorted order, and for each source through the sorted targets.
    held, wanted = (sorted(parts, key=lambda part: part[0]) for parts in (held, wanted))
    sends, receives, unpack = [], [], []
    targets = sorted(targets)
    for source, tensor in held:
        packed: dict[Box, torch.Tensor] = {}
        for target, rank in targets:
            if (common := source.overlap(target)) and peers[rank] != me:
                if common not in packed:
                    packed[common] = _as_block(common.view(tensor, source), copy=True)
                sends.append((peers[rank], packed[common]))
        for target, into in wanted:
            if common := source.overlap(target):
                common.view(into, target).copy_(common.view(tensor, source))
    for source, rank in sorted(sources):
        for target, into in wanted:
            if (common := source.overlap(target)) and peers[rank] != me:
                view = common.view(into, target)
                receives.append((peers[rank], _as_block(view, copy=False)))
                if receives[-1][1] is not view:
                    unpack.append((view, receives[-1][1]))
    return sends, receives, unpack


def _by_peer(transfers: Sequence[Transfer]) -> dict[int, list[Loan]]:
    loans = defaultdict(list)
    for peer, tensor in transfers:
        loans[peer].append(Loan.of(tensor) if tensor.is_cpu else _gpu_loan(tensor))
    return loans


def _gpu_loan(tensor: torch.Tensor) -> Loan:
    staged.prepare(tensor.device)
    return buffers.GpuLoan.of(tensor)


def _as_block(view: torch.Tensor, copy: bool) -> torch.Tensor:
    """Return the view itself if its bytes can be sent as they are, or else contiguous memory.

    With `copy`, that memory is filled with the view's values.
    """
    if views.is_plain_memory(view):
        return view
    if view.device.type != streams.KIND:
        buffer = views.host_tensor(view.shape, view.dtype)
    elif view.is_contiguous() and not (view.is_conj() or view.is_neg()):
        return view
    else:
        with buffers.room_on(view.device, view.nbytes):
            buffer = view.new_empty(view.shape)
    return buffer.copy_(view) if copy else buffer
