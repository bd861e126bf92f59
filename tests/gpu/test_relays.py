"""The backend's relayed collectives pack blocks, which may be a GPU's memory."""

import pytest
import torch.distributed as dist

import mpirpc.distributed  # noqa: F401  (registers the backend)
from tests.support.gpus import SMALL, holds, late, on

pytestmark = pytest.mark.mpi


@pytest.mark.parametrize("route", ["host", "mpi"], indirect=True)
def test_blocks_on_a_gpu_are_packed_and_unpacked(route):
    dist.init_process_group("mpi")
    try:
        rank, transport = dist.get_rank(), dist.group.WORLD._transport
        transport.relays = transport._rounds.relays = transport._trees.relays = True
        with on():
            gathered, swapped, parts = ([late(SMALL, 9), late(SMALL, 9)] for _ in range(3))
            dist.all_gather(gathered, late(SMALL, rank))
            dist.all_to_all(swapped, [late(SMALL, 2 * rank + peer) for peer in range(2)])
            dist.gather(late(SMALL, rank), parts if rank else None, 1)
            dist.scatter(back := late(SMALL, 9), parts if rank else None, 1)
            assert all(holds(gathered[peer], SMALL, peer) for peer in range(2))
            assert all(holds(swapped[peer], SMALL, 2 * peer + rank) for peer in range(2))
            assert holds(back, SMALL, rank)
    finally:
        dist.destroy_process_group()
