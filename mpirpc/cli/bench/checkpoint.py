"""Checkpoints beside torch.distributed.checkpoint (DCP), and beside what the hardware can do.

The files go in a temporary folder inside the working directory, which all ranks must share.
"""

from __future__ import annotations

import itertools
import os
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import xxhash
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

import mpirpc.distributed  # noqa: F401  (lets gloo start without a port)
from mpirpc import checkpoint
from mpirpc._memory import views
from mpirpc._mpi.teams.create import open_team
from mpirpc._mpi.teams.team import Team
from mpirpc.cli.bench.timing import OURS, Row, medians

_TENSORS = 64
_BLOCK_BYTES = 1 << 20


def run(quick: bool) -> list[Row]:
    team = open_team("the checkpoint benchmark")
    folder = team.broadcast(
        None if team.rank else tempfile.mkdtemp(prefix="mpirpc-bench-", dir=os.getcwd()), "bench"
    )
    dist.init_process_group("gloo", init_method="mpi://")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="torch.distributed.checkpoint")
            rows = _measure(team, folder, 16 if quick else 512, 1 if quick else 5)
            rows += _many_small(team, folder, 50 if quick else 10_000, 1 if quick else 3)
        team.barrier("bench")
    finally:
        if team.rank == 0:
            shutil.rmtree(folder, ignore_errors=True)
    dist.destroy_process_group()
    team.close()
    return rows


def _measure(team: Team, folder: str, mebibytes: int, rounds: int) -> list[Row]:
    mesh = init_device_mesh("cpu", (team.size,))
    local = [torch.rand(mebibytes * 256 // _TENSORS, 1024) for _ in range(_TENSORS)]
    state = {f"w{n}": DTensor.from_local(t, mesh, [Shard(0)]) for n, t in enumerate(local)}
    copies = [torch.empty_like(tensor) for tensor in local]
    ours, theirs, plain = (os.path.join(folder, n) for n in ("ours", "dcp", f"plain{team.rank}"))

    def plain_write() -> None:
        with open(plain, "wb") as file:
            for tensor in local:
                file.write(views.bytes_of(tensor))
            file.flush()
            os.fsync(file.fileno())

    def plain_read() -> None:
        with open(plain, "rb", buffering=0) as file:
            for tensor in local:
                for block in views.pieces(views.bytes_of(tensor), _BLOCK_BYTES):
                    file.readinto(block)
                    xxhash.xxh3_64_intdigest(block)

    def memory_copy() -> None:
        for copy, tensor in zip(copies, local, strict=True):
            copy.copy_(tensor)

    works: dict[str, dict[str, Callable[[], Any]]] = {
        "save": {
            OURS: lambda: checkpoint.save(state, ours),
            "DCP": lambda: dcp.save(state, checkpoint_id=theirs),
            "plain write": plain_write,
        },
        "load from a warm cache": {
            OURS: lambda: checkpoint.load(state, ours),
            "DCP": lambda: dcp.load(state, checkpoint_id=theirs),
            "checksummed read": plain_read,
        },
        "pause of async_save": {
            OURS: lambda: checkpoint.async_save(state, ours),
            "DCP": lambda: dcp.async_save(state, checkpoint_id=theirs),
            "memory copy": memory_copy,
        },
    }
    return [
        medians(f"{work}, {mebibytes} MiB a rank", _samples(team, contenders, rounds))
        for work, contenders in works.items()
    ]


def _many_small(team: Team, folder: str, count: int, rounds: int) -> list[Row]:
    mesh = init_device_mesh("cpu", (team.size,))
    state = {
        f"w{n}": DTensor.from_local(torch.rand(4, 256), mesh, [Shard(0)]) for n in range(count)
    }
    ours, theirs, run = (os.path.join(folder, name) for name in ("small", "small-dcp", "run"))
    manager, steps = checkpoint.CheckpointManager(run, keep=1), itertools.count()
    planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
    works: dict[str, dict[str, Callable[[], Any]]] = {
        "save": {
            OURS: lambda: checkpoint.save(state, ours),
            "DCP": lambda: dcp.save(state, checkpoint_id=theirs),
        },
        "load": {
            OURS: lambda: checkpoint.load(state, ours),
            "DCP": lambda: dcp.load(state, checkpoint_id=theirs),
        },
        "save with the last plan": {
            OURS: lambda: manager.save(next(steps), state),
            "DCP": lambda: dcp.save(state, checkpoint_id=theirs, planner=planner),
        },
    }
    return [
        medians(f"{work}, {count:,} tensors of 4 KiB a rank", _samples(team, contenders, rounds))
        for work, contenders in works.items()
    ]


def _samples(
    team: Team, contenders: Mapping[str, Callable[[], Any]], rounds: int
) -> dict[str, list[float]]:
    """Return the slowest rank's time for each call, without the wait for any future it returns."""
    taken: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + rounds):
        for name, work in contenders.items():
            team.barrier("bench")
            start = time.perf_counter()
            outcome = work()
            seconds = time.perf_counter() - start
            if hasattr(outcome, "result"):
                outcome.result()
            taken[name].append(max(team.allgather(seconds, "bench")))
    return {name: times[1:] for name, times in taken.items()}
