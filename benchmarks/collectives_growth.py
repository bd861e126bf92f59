"""Collectives beside gloo, on 2, 4, 8, ... ranks from the middle of the job.

    mpiexec -n 32 python benchmarks/collectives_growth.py [--ranks N ...]

On two hosts, half of them are on each. A call's time is that of the slowest rank, from
a barrier to the end of a few calls in a row.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

import mpirpc.distributed  # noqa: F401
from mpirpc._mpi import library
from mpirpc.cli.bench.timing import duration, markdown

ROUNDS = 3
SECONDS = 0.02  # what the calls of one round should take at least
KIB, MIB = 1 << 10, 1 << 20


def calls(size: int, rank: int, root: int) -> Iterator[tuple[str, Callable[..., object]]]:
    """Each call lacks only its group. A size is that of all ranks' blocks together."""
    partial = functools.partial
    for text, length in (("128 B", 128), ("256 KiB", 256 * KIB), ("8 MiB", 8 * MIB)):
        whole = torch.zeros(max(length // 4 // size, 1) * size)
        other, part = torch.zeros_like(whole), torch.zeros(len(whole) // size)
        parts = list(whole.chunk(size)) if rank == root else None
        narrow = whole.view(torch.bfloat16)
        yield f"all_reduce, {text}", partial(dist.all_reduce, whole)
        yield f"all_reduce of bfloat16, {text}", partial(dist.all_reduce, narrow)
        yield f"reduce, {text}", partial(dist.reduce, whole, root)
        yield f"broadcast, {text}", partial(dist.broadcast, whole, root)
        yield f"reduce_scatter, {text}", partial(dist.reduce_scatter_single, part, whole)
        yield f"all_gather, {text}", partial(dist.all_gather_single, whole, part)
        yield f"gather, {text}", partial(dist.gather, part, parts, root)
        yield f"scatter, {text}", partial(dist.scatter, part, parts, root)
        yield f"all_to_all, {text}", partial(dist.all_to_all_single, other, whole)


def timed(call: Callable[[], object], repeats: int, ours: dist.ProcessGroup) -> float:
    dist.barrier(ours)
    began = time.perf_counter_ns()
    for _ in range(repeats):
        call()
    taken = torch.tensor([time.perf_counter_ns() - began])
    dist.all_reduce(taken, dist.ReduceOp.MAX, ours)
    return taken.item() / 1e9 / repeats


def cell(call: Callable[..., object], groups: list[dist.ProcessGroup]) -> str:
    """Our time, and gloo's over ours."""
    contenders = [functools.partial(call, group=group) for group in groups]
    repeats = [min(int(SECONDS / timed(each, 1, groups[0])) + 1, 50) for each in contenders]
    taken = [
        [timed(each, count, groups[0]) for each, count in zip(contenders, repeats, strict=True)]
        for _ in range(ROUNDS)
    ]
    ours, gloo = map(statistics.median, zip(*taken, strict=True))
    return f"{duration(ours)} ({gloo / ours:.1f}x)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", metavar="N")
    parser.add_argument("--only", default="", metavar="TEXT", help="the rows that contain this")
    options = parser.parse_args()
    dist.init_process_group("mpi")
    world = library.start().COMM_WORLD
    root = (world.size - 1) // 2  # it is in every group
    sizes = options.ranks or [2**power for power in range(1, world.size.bit_length())]
    rows: dict[str, list[str]] = {}
    for size in sizes:
        members = list(range((world.size - size) // 2, (world.size + size) // 2))
        groups = [dist.new_group(members, backend=name) for name in ("mpi", "gloo")]
        if world.rank in members:
            for work, call in calls(size, world.rank, root):
                if options.only in work:
                    rows.setdefault(work, [work]).append(cell(call, groups))
            dist.barrier(groups[0])
            for group in groups:
                dist.destroy_process_group(group)
        arrived = world.Ibarrier()
        while not arrived.Test():  # ranks that sit out must leave the cores to the others
            time.sleep(0.1)
    if world.rank == root:
        print(markdown([["work", *(f"{size} ranks" for size in sizes)], *rows.values()]))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
