"""Makes an agent: the ranks compare what they were asked for, and all go on or all fail."""

from __future__ import annotations

import itertools
from collections import defaultdict
from typing import TYPE_CHECKING, Any, NamedTuple

from mpirpc._mpi.teams.members import open_team_of
from mpirpc._mpi.teams.team import Team
from mpirpc._text import name_ranks
from mpirpc.errors import LaunchError, MpirpcError
from mpirpc.rpc._agent import devices
from mpirpc.rpc._agent.agent import Agent
from mpirpc.rpc._calls.endpoint import Topology
from mpirpc.rpc._options import Options
from mpirpc.rpc._tracing import timeline
from mpirpc.rpc._workers import Directory, WorkerInfo

if TYPE_CHECKING:
    from mpirpc._mpi.teams.members import Members

_next_epoch = 0
_PROBLEMS_SHOWN = 8


class _Claim(NamedTuple):
    name: str
    rank: int
    epoch: int
    inline_bytes: int
    maps: devices.Maps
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
        mine = mine or _Claim(
            name,
            rank,
            _next_epoch,
            options.inline_bytes,
            devices.maps(options),
            timeline.asked_for(),
        )
        claims = team.allgather(mine, "init_rpc")
        _refuse([claim for claim in claims if isinstance(claim, str)] or _clashes(team, claims))
        order = sorted(range(team.size), key=lambda at: claims[at].rank)
        workers = Directory([claims[at].name for at in order], rank)
        strangers = options.device_maps.keys() - {claim.name for claim in claims}
        mine = strangers and f"{name} has a device map for {sorted(strangers)}: no such worker"
        maps = {claim.name: claim.maps for claim in claims}
        mine = mine or devices.problem(name, maps)
        _refuse([problem for problem in team.allgather(mine, "init_rpc") if problem])
        timeline.start_if_asked([claim.trace for claim in claims], comm)
        epoch = max(claim.epoch for claim in claims)
        _next_epoch = epoch + 1
        inline_bytes = min(claim.inline_bytes for claim in claims)
        agent = Agent(Topology(team, workers, order, epoch, inline_bytes), options)
        devices.connect(agent.endpoint.channel.routes, team, maps)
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


def _clashes(team: Team, claims: list[_Claim]) -> list[str]:
    claimants = defaultdict(list)
    for job_rank, claim in zip(team.job_ranks, claims, strict=True):
        claimants[f"the name {claim.name!r}"].append(job_rank)
        claimants[f"rank={claim.rank}"].append(job_rank)
    return [
        f"{what} is not unique: {name_ranks(ranks)} gave it"
        for what, ranks in claimants.items()
        if len(ranks) > 1
    ]


def _refuse(problems: list[str]) -> None:
    if problems:
        raise LaunchError("init_rpc: " + "; ".join(itertools.islice(problems, _PROBLEMS_SHOWN)))
