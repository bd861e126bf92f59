"""GPU tensors between ranks 0 and 1, by each route, beside what the hardware can do."""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

import mpirpc
from mpirpc import checkpoint
from mpirpc._memory.gpu import buffers, streams
from mpirpc._memory.views import bytes_of
from mpirpc._mpi.teams.create import open_team
from mpirpc._mpi.teams.team import Team
from mpirpc._mpi.transfer import routes
from mpirpc.cli.bench import workloads
from mpirpc.cli.bench.timing import OURS, Row, medians, sample_for
from mpirpc.rpc.internal import Runtime

Samples = Iterator[tuple[str, list[float]]]

SIZES, QUICK_SIZES = [4 << 10, 64 << 20, 1 << 30], [4 << 10, 4 << 20]

_SETTING = "MPIRPC_GPU_ROUTE"
_STATE_TENSORS = 64


def devices_of(team: Team) -> list[torch.device] | None:
    """Return a GPU for each rank, dealt out in turn on each host, or None if some rank has none."""
    count = torch.accelerator.device_count() if streams.KIND else 0
    found = team.allgather((socket.gethostname(), count), "counting GPUs")
    if not (streams.KIND and all(count for _, count in found)):
        return None
    before: dict[str, int] = defaultdict(int)
    devices = []
    for host, count in found:
        devices.append(torch.device(streams.KIND, before[host] % count))
        before[host] += 1
    return devices


@contextlib.contextmanager
def rpc_by(route: str, devices: Sequence[torch.device], peer: int) -> Iterator[int]:
    """Run RPC on every rank by this route, with a device map from rank 0 to `peer`.

    The block gets this rank's number.
    """
    outer, os.environ[_SETTING] = os.environ.get(_SETTING, ""), route
    try:
        team = open_team("bench")
        rank = team.rank
        team.close()
        maps = {f"worker{peer}": {devices[0]: devices[peer]}} if rank == 0 else {}
        with mpirpc.init_rpc(rpc_backend_options=mpirpc.Options(device_maps=maps)):
            yield rank
    finally:
        os.environ[_SETTING] = outer


def drop(_: torch.Tensor) -> None:
    pass


def sends(device: torch.device, peer: int, size: int, seconds: float) -> list[float]:
    """Return the times of calls that each take `size` bytes from this GPU to `peer`."""
    tensor = torch.ones(size, dtype=torch.uint8, device=device)
    return sample_for(lambda: mpirpc.rpc_sync(peer, drop, (tensor,)), seconds)


def echoes(rpc: Any, device: torch.device, sizes: Sequence[int], seconds: float) -> Samples:
    """Time echoes by mpirpc or torch RPC, each until the current stream could read its result."""
    stream = torch.accelerator.current_stream(device)
    for size in sizes:
        tensor = torch.ones(size // 4, device=device)

        def echo(tensor: torch.Tensor = tensor) -> None:
            rpc.rpc_sync("worker1", workloads.echo, (tensor,))
            stream.synchronize()

        yield workloads.echo_name(size), sample_for(echo, seconds)


def run(quick: bool) -> list[Row]:
    """Return no rows unless every rank has a GPU. The column "mpirpc" is the route that is set."""
    team = open_team("the GPU benchmark")
    devices = devices_of(team)
    rows = [] if devices is None else _measure(team, devices, quick)
    team.barrier("bench")
    team.close()
    return rows


def _measure(team: Team, devices: list[torch.device], quick: bool) -> list[Row]:
    rounds, seconds, sizes = (1, 0.02, QUICK_SIZES) if quick else (3, 0.3, SIZES)
    device, size, chosen = devices[team.rank], sizes[1], routes.asked_for()
    one_way = f"host route, one way, of {workloads.size_name(size)}"
    taken: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(rounds):
        for route in dict.fromkeys((chosen, routes.HOST, routes.IPC)):
            with rpc_by(route, devices, 1) as rank:
                if rank != 0:
                    continue
                found = Runtime().route_to(1, *map(str, devices[:2]))[0]
                if route == chosen or found == route:
                    for work, times in echoes(mpirpc, device, sizes, seconds):
                        taken[work][OURS if route == chosen else f"by {route}"] += times
                if route == routes.HOST:
                    taken[one_way][OURS] += sends(device, 1, size, seconds)
        if times := _bare_sends(team, size):
            taken[one_way]["bare MPI"] += times
            tensor = torch.ones(size, dtype=torch.uint8, device=device)
            taken[one_way]["pinned copy"] += sample_for(_pinned_copy([tensor]), seconds)
        team.barrier("bench")
    rows = [medians(work, times) for work, times in taken.items()]
    return [*rows, _save_pause(device, sizes[-1], seconds)] if team.rank == 0 else rows


def _bare_sends(team: Team, size: int) -> list[float]:
    """Time MPI's sends between reused host buffers, each until the receiver has acknowledged it."""
    if team.rank > 1:
        return []
    tensor, comm, other = torch.ones(size, dtype=torch.uint8), team.comm, 1 - team.rank
    if team.rank == 1:
        while comm.recv(source=other):
            comm.Recv(bytes_of(tensor), other)
            comm.send(None, other)
        return []

    def send() -> None:
        comm.send(True, other)
        comm.Send(bytes_of(tensor), other)
        comm.recv(source=other)

    times = sample_for(send, 0.1)
    comm.send(False, other)
    return times


def _pinned_copy(tensors: Sequence[torch.Tensor]) -> Callable[[], None]:
    hosts = [buffers.pinned(each.shape, each.dtype, each.device) for each in tensors]

    def copy() -> None:
        for host, tensor in zip(hosts, tensors, strict=True):
            host.copy_(tensor, non_blocking=True)
        streams.mark(tensors[0].device).hold_host()

    return copy


def _save_pause(device: torch.device, size: int, seconds: float) -> Row:
    """Time how long `async_save` holds up its caller, beside a bare copy to pinned memory."""
    state = [torch.ones(size // 4 // _STATE_TENSORS, device=device) for _ in range(_STATE_TENSORS)]
    folder = tempfile.mkdtemp(prefix="mpirpc-bench-", dir=os.getcwd())
    saves: list[Any] = []

    def finish() -> None:
        while saves:
            saves.pop().result()

    def start() -> None:
        saves.append(checkpoint.async_save(state, f"{folder}/state", collective=False))

    try:
        taken = {OURS: sample_for(start, seconds, before=finish)}
        finish()
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    taken["pinned copy"] = sample_for(_pinned_copy(state), seconds)
    return medians(f"pause of async_save of {workloads.size_name(size)}", taken)
