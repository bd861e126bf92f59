"""Sets the environment variables that torchrun would have set, such as RANK and MASTER_ADDR.

A variable that is set already is left as it is.
"""

from __future__ import annotations

import multiprocessing
import os
import socket
from collections.abc import Sequence

from mpirpc._mpi import library
from mpirpc._mpi.teams.create import open_team
from mpirpc._process import ending, launcher

hosts: list[str] = []  # the host name of each rank
at_start: dict[str, str] = {}  # the environment as `fill` left it
_ours: set[str] = set()  # the variables that `fill` has set


def is_rank() -> bool:
    """Return whether this process is a rank of the job, and not a child that a rank has started."""
    if multiprocessing.current_process().name != "MainProcess" or ending.is_forked():
        return False
    return launcher.PARENT_RANK not in os.environ or library.load().Is_initialized()


def fill() -> None:
    """Set the variables. Every rank calls this."""
    team = open_team("mpirpc.compat.install")
    process = multiprocessing.current_process()
    try:
        hosts[:] = team.allgather(socket.gethostname(), "install")
        first = (_meeting_point(), bytes(process.authkey)) if team.rank == 0 else None
        # All ranks take rank 0's key. A child needs its parent's key to open that parent's
        # managers, pipes and shared tensors, and the ranks will play the children of rank 0.
        meeting_point, process.authkey = team.broadcast(first, "install")
    finally:
        team.close()
    variables = meeting_point | _place(team.rank, range(team.size))
    _ours.update(variables.keys() - os.environ.keys())
    os.environ.update({name: variables[name] for name in _ours})
    at_start.update(os.environ)


def for_child(rank: int, children: Sequence[int]) -> dict[str, str]:
    """Return the variables for a rank while it is one of the `children` of a spawn."""
    return {name: value for name, value in _place(rank, children).items() if name in _ours}


def _place(rank: int, members: Sequence[int]) -> dict[str, str]:
    """Return the variables that give a rank's position among `members`."""
    neighbours = [member for member in members if hosts[member] == hosts[rank]]
    return {
        "RANK": str(members.index(rank)),
        "WORLD_SIZE": str(len(members)),
        "LOCAL_RANK": str(neighbours.index(rank)),
        "LOCAL_WORLD_SIZE": str(len(neighbours)),
    }


def _meeting_point() -> dict[str, str]:
    """Return an address and a free port on rank 0's host, for gloo and NCCL to meet at."""
    is_one_host = len(set(hosts)) == 1
    with socket.socket() as probe:
        probe.bind(("127.0.0.1" if is_one_host else "", 0))
        port = probe.getsockname()[1]
    found = {"MASTER_ADDR": "127.0.0.1" if is_one_host else hosts[0], "MASTER_PORT": str(port)}
    return {name: os.environ.get(name, value) for name, value in found.items()}
