"""RPC beside a bare MPI ping-pong into reused buffers, between ranks 0 and 1."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch

import mpirpc
from mpirpc._mpi import library
from mpirpc._mpi.teams.create import open_team
from mpirpc.cli.bench import workloads
from mpirpc.cli.bench.timing import OURS, Row, medians, sample_for

BARE = "bare MPI"

_ECHO, _STOP = range(2)


def run(quick: bool) -> list[Row]:
    rounds, seconds, sizes = (1, 0.05, [4 << 10]) if quick else (3, 0.2, workloads.MAIN_SIZES)
    taken: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(rounds):
        for contender, measure in ((OURS, measure_ours), (BARE, measure_bare)):
            for work, times in measure(seconds, sizes):
                taken[work][contender] += times
    return [medians(work, times) for work, times in taken.items()]


def measure_ours(seconds: float, sizes: list[int]) -> Iterator[tuple[str, list[float]]]:
    with mpirpc.init_rpc() as me:
        if me.id == 0:
            yield from workloads.measure(workloads.own_api(), seconds, sizes)


def measure_bare(seconds: float, sizes: list[int]) -> Iterator[tuple[str, list[float]]]:
    team = open_team("bench")
    comm, status = team.comm, library.start().Status()
    for size in [0, *sizes]:
        tensor = torch.ones(size, dtype=torch.uint8)  # the same kind of memory as RPC sends
        there, back = tensor.numpy(), np.ones(size, np.uint8)

        def ping(there: np.ndarray = there, back: np.ndarray = back) -> None:
            comm.Send(there, 1, _ECHO)
            comm.Recv(back, 1)

        if team.rank == 0:
            times = sample_for(ping, seconds / 2)
            comm.Send(b"", 1, _STOP)
            yield workloads.echo_name(size) if size else workloads.EMPTY, times
        while team.rank == 1:
            comm.Recv(back, 0, status=status)
            if status.tag == _STOP:
                break
            comm.Send(back, 0)
    team.barrier("bench")
    team.close()
