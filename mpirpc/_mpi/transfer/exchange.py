"""The two exchanges that sharding and checkpoints need beyond a team's own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from mpirpc._memory import views
from mpirpc._mpi import library

if TYPE_CHECKING:
    from mpirpc._mpi.teams.team import Team

Transfer = tuple[int, torch.Tensor]  # a rank of the team, and a contiguous CPU tensor


def all_to_all(
    team: Team, sends: Sequence[Transfer], receives: Sequence[Transfer], operation: str
) -> None:
    """Move tensors between ranks. Each pair of ranks must list its transfers in the same order."""
    team.enter(operation)
    requests, peers = [], []
    for start, transfers in ((team.comm.Irecv, receives), (team.comm.Isend, sends)):
        for peer, tensor in transfers:
            for piece in views.pieces(views.bytes_of(tensor), views.PIECE_BYTES):
                requests.append(start(piece, peer, 0))
                peers.append(peer)
    team.wait(requests, operation, peers=peers, keep=(sends, receives))


def greatest(team: Team, number: int, operation: str) -> int:
    """The greatest of the ranks' numbers, on every rank."""
    mine, result = np.array([number], np.int64), np.zeros(1, np.int64)
    team.enter(operation)
    request = team.comm.Iallreduce(mine, result, library.start().MAX)
    team.wait([request], operation, keep=(mine, result))
    return int(result[0])
