"""Makes an agent: the ranks compare what they were asked for, and all go on or all fail."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from mpirpc._memory.gpu import streams
from mpirpc._mpi.teams.members import open_team_of
from mpirpc._mpi.teams.team import Team
from mpirpc._mpi.transfer import routes
from mpirpc._mpi.transfer.routes import Pair, Routes
from mpirpc._text import name_ranks
from mpirpc.errors import LaunchError, MpirpcError
from mpirpc.rpc._agent.agent import Agent
from mpirpc.rpc._calls.endpoint import Topology
from mpirpc.rpc._options import Options
from mpirpc.rpc._tracing import timeline
from mpirpc.rpc._workers import Directory, WorkerInfo

if TYPE_CHECKING:
    from mpirpc._mpi.teams.members import Members

_next_epoch = 0
_PROBLEMS_SHOWN = 8

Maps = dict[str, dict[str, str]]  # one worker's, by callee
Entry = tuple[str, str, str, str]  # the caller and its device, then the callee and its device


class _Registration(NamedTuple):
    name: str
    rank: int
    epoch: int
    inline_bytes: int
    maps: Maps
    trace: str | None  # the file that is asked for, if any; None if this rank traces already


def make_agent(
    name: str | None, rank: int, world_size: int | None, options: Options, comm: Members | None
) -> Agent:
    global _next_epoch
    team = open_team_of("rpc", comm)
    try:
        rank = team.rank if rank is None or rank == -1 else rank
        name = f"worker{rank}" if name is None else name
        mine = _own_problem(team, name, rank, world_size)
        mine = mine or _Registration(
            name,
            rank,
            _next_epoch,
            options.inline_bytes,
            _device_maps(options),
            timeline.asked_for(),
        )
        registrations = team.allgather(mine, "init_rpc")
        _refuse(
            [registration for registration in registrations if isinstance(registration, str)]
            or _clashes(team, registrations)
        )
        order = sorted(range(team.size), key=lambda at: registrations[at].rank)
        workers = Directory([registrations[at].name for at in order], rank)
        strangers = options.device_maps.keys() - {
            registration.name for registration in registrations
        }
        mine = strangers and f"{name} has a device map for {sorted(strangers)}: no such worker"
        maps = {registration.name: registration.maps for registration in registrations}
        mine = mine or _device_problem(name, maps)
        _refuse([problem for problem in team.allgather(mine, "init_rpc") if problem])
        timeline.start_if_asked([registration.trace for registration in registrations], comm)
        epoch = max(registration.epoch for registration in registrations)
        _next_epoch = epoch + 1
        inline_bytes = min(registration.inline_bytes for registration in registrations)
        agent = Agent(Topology(team, workers, order, epoch, inline_bytes), options)
        _connect_devices(agent.endpoint.channel.routes, team, maps)
        return agent
    except BaseException:
        team.close()
        raise


def _own_problem(team: Team, name: Any, rank: Any, world_size: Any) -> Any:
    me = f"rank {team.job_ranks[team.rank]}"
    if world_size not in (None, -1, team.size):
        return (
            f"{me} gave world_size={world_size!r}, but MPI has {team.size} ranks here: launch with "
            f"-n {world_size}, leave world_size out, or pass comm= for a subset"
        )
    if not (isinstance(rank, int) and 0 <= rank < team.size):
        return f"{me} gave rank={rank!r}, which is not one of 0 to {team.size - 1}"
    try:
        WorkerInfo(name, rank)
    except MpirpcError as error:
        return f"{me}: {error}"
    return None


def _clashes(team: Team, registrations: list[_Registration]) -> list[str]:
    ranks_that_gave = defaultdict(list)
    for job_rank, registration in zip(team.job_ranks, registrations, strict=True):
        ranks_that_gave[f"the name {registration.name!r}"].append(job_rank)
        ranks_that_gave[f"rank={registration.rank}"].append(job_rank)
    return [
        f"{what} is not unique: {name_ranks(ranks)} gave it"
        for what, ranks in ranks_that_gave.items()
        if len(ranks) > 1
    ]


def _refuse(problems: list[str]) -> None:
    if problems:
        raise LaunchError("init_rpc: " + "; ".join(itertools.islice(problems, _PROBLEMS_SHOWN)))


def _device_maps(options: Options) -> Maps:
    return {
        callee: {str(here): str(there) for here, there in pairs.items()}
        for callee, pairs in options.device_maps.items()
    }


def _entries(all_maps: Mapping[str, Maps]) -> Iterator[Entry]:
    for caller, own in all_maps.items():
        for callee, pairs in own.items():
            for source, target in pairs.items():
                yield caller, source, callee, target


def _device_problem(me: str, all_maps: Mapping[str, Maps]) -> str | None:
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


def _connect_devices(paths: Routes, team: Team, all_maps: Mapping[str, Maps]) -> None:
    """Every worker calls this. `all_maps` is in the order of the team's ranks."""
    ranks = {name: rank for rank, name in enumerate(all_maps)}
    pairs: set[Pair] = set()
    for caller, source, callee, target in _entries(all_maps):
        if "cpu" not in (source, target):
            pairs.add(Pair(ranks[caller], source, ranks[callee], target))
            pairs.add(Pair(ranks[callee], target, ranks[caller], source))
    if pairs:
        paths.connect(team, sorted(pair for pair in pairs if pair.sender == team.rank), "init_rpc")
