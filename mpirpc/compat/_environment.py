"""The variables that torchrun would have set."""

from __future__ import annotations

import multiprocessing
import os
import socket
from collections.abc import Sequence

from mpirpc._mpi import library
from mpirpc._mpi.teams.create import open_team
from mpirpc._process import ending, launcher

hosts: list[str] = []  # each rank's
at_start: dict[str, str] = {}  # the environment as `fill` left it
_ours: set[str] = set()  # the variables that were unset


def is_rank() -> bool:
    if multiprocessing.current_process().name != "MainProcess" or ending.is_forked():
        return False
    return launcher.PARENT_RANK not in os.environ or library.load().Is_initialized()


def fill() -> None:
    """Every rank calls this."""
    team = open_team("mpirpc.compat.install")
    process = multiprocessing.current_process()
    try:
        hosts[:] = team.allgather(socket.gethostname(), "install")
        first = (_meeting_point(), bytes(process.authkey)) if team.rank == 0 else None
        # A parent's key lets its children open its managers, pipes and shared tensors.
        meeting_point, process.authkey = team.broadcast(first, "install")
    finally:
        team.close()
    variables = meeting_point | _place(team.rank, range(team.size))
    _ours.update(variables.keys() - os.environ.keys())
    os.environ.update({name: variables[name] for name in _ours})
    at_start.update(os.environ)


def for_child(rank: int, children: Sequence[int]) -> dict[str, str]:
    """The variables that differ for a rank while it is one of the `children` of a spawn."""
    return {name: value for name, value in _place(rank, children).items() if name in _ours}


def _place(rank: int, members: Sequence[int]) -> dict[str, str]:
    neighbours = [member for member in members if hosts[member] == hosts[rank]]
    return {
        "RANK": str(members.index(rank)),
        "WORLD_SIZE": str(len(members)),
        "LOCAL_RANK": str(neighbours.index(rank)),
        "LOCAL_WORLD_SIZE": str(len(neighbours)),
    }


def _meeting_point() -> dict[str, str]:
    is_one_host = len(set(hosts)) == 1
    with socket.socket() as probe:
        probe.bind(("127.0.0.1" if is_one_host else "", 0))
        port = probe.getsockname()[1]
    found = {"MASTER_ADDR": "127.0.0.1" if is_one_host else hosts[0], "MASTER_PORT": str(port)}
    return {name: os.environ.get(name, value) for name, value in found.items()}
