"""Makes `init_process_group` return only once every member has its default group.

torch's returns on one rank while another may still be a millisecond from setting its own group. A
program for torch RPC can call that rank at once, with a function that uses the group, and get away
with it because torch's calls are slow. Ours are quick enough to find the group missing.

torch has such a barrier, under TORCH_DIST_INIT_BARRIER=1. But that also applies to `new_group`, and
fails on slow ranks if rank 0, which may serve the store, destroys its group right afterwards.
"""

from __future__ import annotations

import functools
from typing import Any

import torch.distributed as dist


def replace() -> None:
    original = dist.init_process_group

    @functools.wraps(original)
    def init_process_group(*args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        _wait_for_members()

    dist.init_process_group = dist.distributed_c10d.init_process_group = init_process_group


def _wait_for_members() -> None:
    """A barrier through the store, since one of NCCL's would pick a GPU before the program has."""
    world: Any = dist.group.WORLD
    rank, size, backend = world.rank(), world.size(), dist.get_backend()
    if size == 1 or backend == "fake":  # torch's fake backend only pretends to have other ranks
        return
    if backend == "mpi":  # torch's own backend of that name has no store
        dist.barrier()
        return
    store = dist.PrefixStore("mpirpc start", world.get_group_store())
    turn, place = divmod(store.add("arrivals", 1) - 1, size)  # a store may outlive its group
    if place == size - 1:
        store.set(f"{turn} all here", "1")
    store.wait([f"{turn} all here"])
    if rank == 0:
        store.wait([f"{turn} left by {other}" for other in range(1, size)])
    else:
        store.set(f"{turn} left by {rank}", "1")
