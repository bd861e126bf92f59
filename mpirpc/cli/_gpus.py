"""What `mpirpc doctor` finds by sending a GPU tensor from rank 0.

This is a file of its own because it imports torch, without which the rest of the doctor must work.
"""

from __future__ import annotations

import contextlib
import logging
import statistics
from collections.abc import Iterator

from mpirpc._mpi.teams.team import Team
from mpirpc._mpi.transfer import routes
from mpirpc._text import log
from mpirpc.cli._advice import Finding
from mpirpc.cli.bench import gpu
from mpirpc.errors import MpirpcError
from mpirpc.rpc.internal import Runtime

_BYTES = 32 << 20
_SECONDS = 0.1

_NO_IPC = (
    "Each rank must see its peer's GPU: under SLURM, use --gpus-per-node and not --gpus-per-task "
    "or --gpu-bind. MIG instances and separate containers cannot share memory."
)


def examine(team: Team, hosts: list[str]) -> tuple[list[tuple[str, str]], list[Finding]]:
    """Send to one rank of rank 0's host and to one of another, and return rows and findings.

    All ranks call this, but only rank 0's result is complete. Within a host it also tries the ipc
    route, to show what choosing that would give.
    """
    rows: list[tuple[str, str]] = []
    findings: list[Finding] = []
    if (devices := gpu.devices_of(team)) is None:
        return rows, findings
    chosen = team.broadcast(_setting(), "the GPU check")
    if isinstance(chosen, Finding):
        return rows, [chosen]
    near = [rank for rank in range(1, team.size) if hosts[rank] == hosts[0]][:1]
    far = [rank for rank in range(team.size) if hosts[rank] != hosts[0]][:1]
    trials = [(peer, chosen) for peer in [*near, *far] or [0]]
    trials += [(peer, routes.IPC) for peer in near if chosen != routes.IPC]
    for peer, route in trials:
        with _quiet(), gpu.rpc_by(route, devices, peer) as rank:
            if rank != 0:
                continue
            path = f"{devices[0]} of rank 0 to {devices[peer]} of rank {peer}"
            found, refusal = Runtime().route_to(peer, str(devices[0]), str(devices[peer]))
            if refusal and route == chosen:
                findings.append(Finding(False, f"no CUDA IPC from {path}: {refusal}", _NO_IPC))
            if route != chosen and found != route:
                rows.append(("GPU route", f"{route} would not work: {refusal}"))
                continue
            try:
                seconds = statistics.median(gpu.sends(devices[0], peer, _BYTES, _SECONDS))
            except (MpirpcError, RuntimeError) as error:
                problem = f"a tensor cannot go from {path}: {error}"
                findings.append(Finding(True, problem, "Check the GPUs with nvidia-smi."))
                continue
            name = found if route == chosen else f"with MPIRPC_GPU_ROUTE={route}"
            rows.append(("GPU route", f"{name}, {_BYTES / seconds / 1e9:.2f} GB/s, {path}"))
    return rows, findings


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silence mpirpc's warnings, since a failed trial is in the report already."""
    outer = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(outer)


def _setting() -> str | Finding:
    """Return the route that MPIRPC_GPU_ROUTE asks for, or a finding if it cannot be used."""
    try:
        return routes.asked_for()
    except MpirpcError as error:
        return Finding(True, str(error), "With it unset, tensors travel through the host.")
