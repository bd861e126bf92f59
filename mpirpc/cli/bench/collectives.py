"""Collectives and a DDP step through torch.distributed, beside gloo and bare mpi4py."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import mpirpc.distributed  # noqa: F401
from mpirpc._memory.views import bytes_of
from mpirpc._mpi import library
from mpirpc.cli.bench.timing import OURS, Row, medians, samples

_BARE = "bare MPI"
# Each is a name, the bytes, and the number of calls in a round.
_SIZES = [
    ("4 B", 4, 200),
    ("16 KiB", 16 << 10, 50),
    ("1 MiB", 1 << 20, 20),
    ("64 MiB", 64 << 20, 3),
]


def run(quick: bool) -> list[Row]:
    dist.init_process_group("mpi")
    comm = library.start().COMM_WORLD.Dup()
    try:
        return _measure(comm, quick)
    finally:
        comm.Free()
        dist.destroy_process_group()


def _measure(comm: Any, quick: bool) -> list[Row]:
    mpi = library.start()
    groups = {OURS: dist.group.WORLD, "gloo": dist.new_group(backend="gloo")}
    rows = []

    def measure(
        work: str, repeats: int, call: Callable[..., object], bare: Callable[[], object] | None
    ) -> None:
        contenders: dict[str, Callable[[], object]] = {
            name: functools.partial(call, group=group) for name, group in groups.items()
        }
        if bare is not None:
            contenders[_BARE] = bare
        # After any other work, a small collective takes about ten calls to regain its speed. So
        # even a quick run makes dozens of the cheap calls, or their median would time cold code.
        rounds, repeats = (1, max(repeats // 5, 3)) if quick else (8, repeats)
        rows.append(medians(work, samples(contenders, rounds, repeats, dist.barrier)))

    measure("barrier", 200, dist.barrier, comm.Barrier)
    for size, length, repeats in _SIZES[:3] if quick else _SIZES:
        tensor = torch.zeros(length // 4)
        buffer = (bytes_of(tensor), mpi.FLOAT)
        ours = functools.partial(dist.all_reduce, tensor)
        bare = functools.partial(comm.Allreduce, mpi.IN_PLACE, buffer)
        measure(f"all_reduce, {size}", repeats, ours, bare)
        if length == 4:
            polled = functools.partial(_polled, comm.Iallreduce, mpi.IN_PLACE, buffer)
            measure("the same, beside MPI's nonblocking call", repeats, ours, polled)

    part, parts = torch.zeros(1 << 18), [torch.zeros(1 << 18) for _ in range(comm.size)]
    joined = torch.cat(parts)
    one, whole = (bytes_of(part), mpi.FLOAT), (bytes_of(joined), mpi.FLOAT)
    for work, call, bare in [
        (
            "broadcast, 1 MiB",
            functools.partial(dist.broadcast, part, 0),
            functools.partial(comm.Bcast, one),
        ),
        (
            "all_gather, 1 MiB a rank",
            functools.partial(dist.all_gather, parts, part),
            functools.partial(comm.Allgather, one, whole),
        ),
        (
            "reduce_scatter, 1 MiB a rank",
            functools.partial(dist.reduce_scatter, part, parts),
            functools.partial(comm.Reduce_scatter_block, whole, one),
        ),
    ]:
        measure(work, 20, call, bare)

    models = {group: _model(group) for group in groups.values()}
    batch = torch.randn(32, 512)

    def step(group: Any) -> None:
        model = models[group]
        model.zero_grad()
        model(batch).square().mean().backward()

    measure("DDP step, 4 x Linear(512, 512)", 10, step, None)
    dist.barrier()
    return rows


def _polled(start: Callable[..., Any], sent: object, received: object) -> None:
    """Start a collective and test it until it ends, as any wait with a deadline must."""
    test = start(sent, received).Test
    while not test():
        pass


def _model(group: Any) -> DistributedDataParallel:
    layers = (torch.nn.Linear(512, 512) for _ in range(4))
    return DistributedDataParallel(torch.nn.Sequential(*layers), process_group=group)
