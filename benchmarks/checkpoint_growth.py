"""How the time of a save and a load grows with the data, and the extra memory that they take.

    mpiexec -n 2 python benchmarks/checkpoint_growth.py [--quick]

Files go in a temporary folder inside the working directory. Memory is the rise of a rank's peak
resident size during the call, which needs Linux.
"""

from __future__ import annotations

import argparse
import functools
import re
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from mpi4py import MPI

from mpirpc import checkpoint, sharding

WORLD = MPI.COMM_WORLD
PLACEMENTS = [f"rank:{rank}/cpu" for rank in range(WORLD.size)]


def say(text: str) -> None:
    if WORLD.rank == 0:
        print(text, flush=True)


def sharded(tensors: int, nbytes: int, dim: int = 0) -> dict[str, sharding.ShardedTensor]:
    """So many tensors, of which each rank holds `nbytes` in all."""
    spec, rows = sharding.ChunkShardingSpec(dim, PLACEMENTS), nbytes // tensors // 1024 * WORLD.size
    return {f"layer{number}": sharding.ones(spec, rows, 256) for number in range(tensors)}


def seconds(work: Callable[[], object]) -> float:
    WORLD.Barrier()
    start = time.perf_counter()
    work()
    return WORLD.allreduce(time.perf_counter() - start, MPI.MAX)


def growth(title: str, states: list[object], folder: Path, rounds: int) -> None:
    for call in (checkpoint.save, checkpoint.load):
        works = [functools.partial(call, s, folder / f"{title}{n}") for n, s in enumerate(states)]
        taken = [[seconds(work) for work in works] for _ in range(1 + rounds)][1:]
        small, large = map(statistics.median, zip(*taken, strict=True))
        times = f"{small * 1e3:.0f} ms | {large * 1e3:.0f} ms | {large / small:.1f}x"
        say(f"| {call.__name__}, {title} | {times} |")


def extra_mebibytes(work: Callable[[], object]) -> float:
    def peak() -> int:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    Path("/proc/self/clear_refs").write_text("5")  # starts the peak again from the present size
    before = peak()
    work()
    return WORLD.allreduce(peak() - before, MPI.MAX) / 1024


def memory(nbytes: int, folder: Path) -> None:
    say(f"\n| {nbytes >> 20} MiB a rank, in one tensor | extra memory |\n|---|---|")
    rows, columns = (functools.partial(sharded, 1, nbytes, dim) for dim in (0, 1))

    def transposed() -> object:
        return [torch.ones(nbytes // 4096, 1024, dtype=torch.float32).T]

    for title, call, build in [
        ("save row shards", checkpoint.save, rows),
        ("load them", checkpoint.load, rows),
        ("load them as column shards", checkpoint.load, columns),
        ("save a replicated, transposed tensor", checkpoint.save, transposed),
        ("load it", checkpoint.load, transposed),
    ]:
        extra = extra_mebibytes(functools.partial(call, build(), folder / "memory"))
        say(f"| {title} | {extra:.1f} MiB |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="one round and small sizes")
    nbytes, tensors, rounds = (1 << 20, 20, 1) if parser.parse_args().quick else (50 << 20, 1000, 3)
    folder = Path(WORLD.bcast(None if WORLD.rank else tempfile.mkdtemp(dir=Path.cwd())))
    try:
        memory(nbytes * 10, folder)
        say("\n| work | small | ten times as much | ratio |\n|---|---|---|---|")
        title = f"{nbytes >> 20} MiB a rank in 50 tensors"
        growth(title, [sharded(50, nbytes * scale) for scale in (1, 10)], folder, rounds)
        states = [sharded(tensors * scale, tensors * scale * 4096) for scale in (1, 10)]
        growth(f"{tensors:,} tensors of 4 KiB a rank", states, folder, rounds)
        WORLD.Barrier()
    finally:
        if WORLD.rank == 0:
            shutil.rmtree(folder)


if __name__ == "__main__":
    main()
