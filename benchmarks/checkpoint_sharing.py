"""A replicated state, loaded by each rank for itself, and read once and shared over MPI.

    mpiexec -n 2 python benchmarks/checkpoint_sharing.py [--quick]

Both ways are forced, wherever the ranks are. Files go in a temporary folder inside the working
directory. Bytes are those that all ranks' system calls read, which needs Linux.
"""

from __future__ import annotations

import argparse
import re
import shutil
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
from mpi4py import MPI

from mpirpc import checkpoint

WORLD = MPI.COMM_WORLD


def bytes_read() -> int:
    return int(re.findall(r"rchar: (\d+)", Path("/proc/self/io").read_text())[0])


def load(state: object, folder: str, is_shared: bool) -> tuple[float, int]:
    with mock.patch("mpirpc.checkpoint._sharing.pays", return_value=is_shared):
        WORLD.Barrier()
        start, before = time.perf_counter(), bytes_read()
        checkpoint.load(state, folder)
        seconds, count = time.perf_counter() - start, bytes_read() - before
    return WORLD.allreduce(seconds, MPI.MAX), WORLD.allreduce(count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="one round and small sizes")
    mebibytes, rounds = (32, 1) if parser.parse_args().quick else (512, 5)
    state = [torch.ones(2 << 20) for _ in range(mebibytes // 8)]
    folder = WORLD.bcast(None if WORLD.rank else tempfile.mkdtemp(dir=Path.cwd()))
    lines = [f"| {mebibytes} MiB on {WORLD.size} ranks | copies read | time |", "|---|---|---|"]
    try:
        checkpoint.save(state, folder)
        taken = [[load(state, folder, way) for way in (False, True)] for _ in range(rounds)]
        for name, samples in zip(("each reads", "shared"), zip(*taken, strict=True), strict=True):
            seconds, count = map(statistics.median, zip(*samples, strict=True))
            lines.append(f"| {name} | {count / (mebibytes << 20):.2f} | {seconds * 1e3:.0f} ms |")
    finally:
        if WORLD.rank == 0:
            shutil.rmtree(folder)
    if WORLD.rank == 0:
        print("\n".join(lines))


if __name__ == "__main__":
    main()
