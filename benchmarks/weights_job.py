"""Moves matrices from two ranks' rows to two ranks' columns, by mpirpc.weights and by its peers.

mpiexec -n 4 python benchmarks/weights_job.py
"""

import functools
import shutil
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from mpi4py import MPI
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import mpirpc
import mpirpc.distributed
from mpirpc.cli.bench.timing import duration, markdown
from mpirpc.weights import Publisher, Subscriber

WORLD = MPI.COMM_WORLD
IS_TRAINER = WORLD.rank < 2
HALF = WORLD.Split(int(not IS_TRAINER), WORLD.rank)
TURNS = 7

State = dict[str, DTensor]


def meet() -> None:
    """Unlike MPI's barrier, it leaves the cores to the ranks that still work."""
    request = WORLD.Ibarrier()
    while not request.Test():
        time.sleep(0.0002)


def seconds(work: Callable[[], object]) -> float:
    meet()
    began = time.perf_counter()
    work()
    took = time.perf_counter() - began
    meet()
    return WORLD.allreduce(took, MPI.MAX)


def in_turns(*works: Callable[[], object]) -> list[float]:
    """Medians, after a turn to warm up."""
    turns = [[seconds(work) for work in works] for _ in range(TURNS + 2)][2:]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def make(mesh: DeviceMesh, count: int, rows: int, columns: int) -> State:
    shape, dim = ((rows // 2, columns), 0) if IS_TRAINER else ((rows, columns // 2), 1)
    return {
        f"w{at}": DTensor.from_local(torch.ones(shape), mesh, [Shard(dim)]) for at in range(count)
    }


class Ours:
    def __init__(self, state: State, name: str) -> None:
        self.state, self.version = state, 0
        if IS_TRAINER:
            self.publisher = Publisher(name, comm=HALF)
        else:
            self.subscriber = Subscriber(0, name, comm=HALF)

    def publish(self) -> None:
        self.version += 1
        if IS_TRAINER:
            self.publisher.publish(self.version, self.state)

    def move(self) -> None:
        self.publish()
        if not IS_TRAINER:
            self.subscriber.pull(self.state, at_least=self.version)


def by_broadcast(state: State, group: dist.ProcessGroup, buffer: torch.Tensor) -> None:
    for value in state.values():
        whole = value.full_tensor() if IS_TRAINER else buffer
        if WORLD.rank != 1:
            dist.broadcast(whole, 0, group)
        if not IS_TRAINER:
            value.to_local().copy_(whole.chunk(2, 1)[HALF.rank])


def by_dcp(state: State, group: dist.ProcessGroup, folder: str) -> None:
    if IS_TRAINER:
        dcp.save(state, checkpoint_id=folder, process_group=group)
    meet()
    if not IS_TRAINER:
        dcp.load(state, checkpoint_id=folder, process_group=group)


def one_copy(state: State, copies: list[torch.Tensor]) -> None:
    for value, copy in zip(state.values(), copies, strict=True) if IS_TRAINER else ():
        copy.copy_(value.to_local())


def peak_mib() -> float:
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def main() -> None:
    dist.init_process_group("mpi")
    halves = [dist.new_group(ranks, backend="gloo") for ranks in ([0, 1], [2, 3])]
    readers = dist.new_group([0, 2, 3], backend="gloo")
    mesh = DeviceMesh.from_group(halves[not IS_TRAINER], "cpu")
    folder = WORLD.bcast(tempfile.mkdtemp() if WORLD.rank == 0 else None)
    state = make(mesh, 128, 512, 1024)
    before, ours = peak_mib(), Ours(state, "main")
    in_turns(ours.move)
    shares = WORLD.allgather((peak_mib() - before) / 128)

    rows = [["work", "mpirpc", "peer", "its time", "ratio"]]
    times = in_turns(
        ours.move,
        functools.partial(by_broadcast, state, readers, torch.empty(512, 1024)),
        functools.partial(by_dcp, state, halves[not IS_TRAINER], folder),
    )
    for peer, took in zip(("full_tensor and gloo", "DCP"), times[1:], strict=True):
        figures = duration(times[0]), peer, duration(took), f"{took / times[0]:.1f}x faster"
        rows.append(["256 MiB in 128 matrices", *figures])
    copies = [value.to_local().clone() for value in state.values()]
    pause, copy = in_turns(ours.publish, functools.partial(one_copy, state, copies))
    rows.append(
        [
            "pause in publish",
            duration(pause),
            "one copy",
            duration(copy),
            f"{pause / copy:.2f}x the time",
        ]
    )
    for name, small, large in (
        ("ten times the bytes, 400 MiB", (100, 128, 800), (100, 1280, 800)),
        ("ten times the tensors, 10,000", (1000, 16, 16), (10_000, 16, 16)),
    ):
        pair = [Ours(make(mesh, *sizes), str(sizes)) for sizes in (small, large)]
        tenth, whole = in_turns(pair[0].move, pair[1].move)
        rows.append(
            [name, duration(whole), "a tenth", duration(tenth), f"{whole / tenth:.1f}x the time"]
        )
    if WORLD.rank == 0:
        shutil.rmtree(folder)
        print(markdown(rows))
        trainer, reader = max(shares[:2]), max(shares[2:])
        print(f"\nPeak memory grew by {trainer:.1f} shares on a trainer, {reader:.1f} on a reader.")
    dist.destroy_process_group()


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Detected an existing checkpoint")
    with mpirpc.init_rpc():
        main()
