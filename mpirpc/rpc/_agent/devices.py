"""The GPUs that the device maps name, checked and connected as RPC starts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import torch

from mpirpc._memory.gpu import streams
from mpirpc._mpi.transfer import routes
from mpirpc._mpi.transfer.routes import Pair, Routes
from mpirpc.errors import LaunchError
from mpirpc.rpc._options import Options

if TYPE_CHECKING:
    from mpirpc._mpi.teams.team import Team

Maps = dict[str, dict[str, str]]  # one worker's, by callee
Entry = tuple[str, str, str, str]  # the caller and its device, then the callee and its device


def maps(options: Options) -> Maps:
    return {
        callee: {str(here): str(there) for here, there in pairs.items()}
        for callee, pairs in options.device_maps.items()
    }


def _entries(all_maps: Mapping[str, Maps]) -> Iterator[Entry]:
    for caller, own in all_maps.items():
        for callee, pairs in own.items():
            for source, target in pairs.items():
                yield caller, source, callee, target


def problem(me: str, all_maps: Mapping[str, Maps]) -> str | None:
    """What is wrong with this worker's part in the maps. Finding out opens no context."""
    try:
        routes.asked_for()
    except LaunchError as error:
        return f"{me}: {error}"
    for caller, source, callee, target in _entries(all_maps):
        for worker, name in ((caller, source), (callee, target)):
            if worker == me and (lack := _lack_of(torch.device(name))):
                entry = f"the device map of {caller} for {callee} has {source} -> {target}"
                return f"{entry}, but {me} {lack}"
    return None


def _lack_of(device: torch.device) -> str | None:
    if device.type in ("cpu", "meta"):
        return None
    try:
        # Once the accelerator has started, futures and RRefs keep track of streams.
        module = torch.get_device_module(device)
        count = module.device_count()
        if count and device.type == streams.KIND:
            streams.start()
    except (AssertionError, RuntimeError) as error:
        return f"cannot use {device.type}: {error}"
    if device.index < count:
        return None
    return f"sees {count} {device.type} device{'s' * (count != 1)}"


def connect(paths: Routes, team: Team, all_maps: Mapping[str, Maps]) -> None:
    """Every worker calls this. `all_maps` is in the order of the team's ranks."""
    ranks = {name: rank for rank, name in enumerate(all_maps)}
    pairs: set[Pair] = set()
    for caller, source, callee, target in _entries(all_maps):
        if "cpu" not in (source, target):
            pairs.add(Pair(ranks[caller], source, ranks[callee], target))
            pairs.add(Pair(ranks[callee], target, ranks[caller], source))
    if pairs:
        paths.connect(team, sorted(pair for pair in pairs if pair.sender == team.rank), "init_rpc")
