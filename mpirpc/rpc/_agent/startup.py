"""Makes the agent for `init_rpc`. The ranks compare their arguments, and all go on or all fail.

If a rank raised on its own bad argument, the others would wait for it until they time out. So a
rank sends its problem to the others in place of its data, and all raise the same LaunchError. That
takes two rounds: one for names and ranks, and one for device maps, which can be checked only once
all names and maps are known. Last, the GPUs that the maps pair up are connected.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from mpirpc._memory.gpu import streams
from mpirpc._mpi.teams.members import open_team_of
from mpirpc._mpi.teams.team import Team
from mpirpc._mpi.transfer import doorbell, routes
from mpirpc._mpi.transfer.routes import Pair, Routes
from mpirpc._text import name_ranks
from mpirpc.errors import LaunchError, MpirpcError, WorkerLostError
from mpirpc.rpc._agent.agent import Agent
from mpirpc.rpc._calls.endpoint import Topology
from mpirpc.rpc._options import Options
from mpirpc.rpc._tracing import timeline
from mpirpc.rpc._workers import Directory, WorkerInfo

if TYPE_CHECKING:
    from mpirpc._mpi.teams.members import Members

_next_epoch = 0  # numbers each `init_rpc`, so that messages of an earlier one can be dropped
_PROBLEMS_SHOWN = 8

Maps = dict[str, dict[str, str]]  # one worker's device maps, by the callee's name
Entry = tuple[str, str, str, str]  # the caller and its device, then the callee and its device


class _Registration(NamedTuple):
    """What a rank tells the others about itself."""

    name: str
    rank: int
    epoch: int
    inline_bytes: int
    has_one_thread: bool
    maps: Maps
    trace: str | None  # the file that MPIRPC_TRACE names, or ""; None if this rank traces already
    bells: doorbell.Offer | None


def make_agent(
    name: str | None, rank: int, world_size: int | None, options: Options, comm: Members | None
) -> Agent:
    """Agree with the other ranks, and return an agent that has not started polling yet."""
    global _next_epoch
    team = open_team_of("rpc", comm)
    offering = contextlib.ExitStack()
    try:
        rank = team.rank if rank is None or rank == -1 else rank
        name = f"worker{rank}" if name is None else name
        mine = _own_problem(team, name, rank, world_size) or _Registration(
            name=name,
            rank=rank,
            epoch=_next_epoch,
            inline_bytes=options.inline_bytes,
            has_one_thread=options.num_worker_threads == 1,
            maps=_device_maps(options),
            trace=timeline.asked_for(),
            bells=offering.enter_context(doorbell.offered(team.size)),
        )
        registrations = team.allgather(mine, "init_rpc")
        _refuse([each for each in registrations if isinstance(each, str)])
        _refuse(_clashes(team, registrations))
        order = sorted(range(team.size), key=lambda at: registrations[at].rank)
        workers = Directory([registrations[at].name for at in order], rank)

        maps = {each.name: each.maps for each in registrations}
        problem: str | None
        if unknown := options.device_maps.keys() - maps.keys():
            problem = f"{name} has a device map for {sorted(unknown)}: no such worker"
        else:
            problem = _device_problem(name, maps)
        bells = doorbell.Bells([registrations[at].bells for at in order], rank)
        problems, memories = zip(
            *team.allgather((problem, bells.memory_name), "init_rpc"), strict=True
        )
        _refuse([*filter(None, problems)])
        bells.reach_all = bells.own.can_wake and len(set(memories)) == 1
        timeline.start_if_asked([registration.trace for registration in registrations], comm)
        epoch = max(registration.epoch for registration in registrations)
        _next_epoch = epoch + 1
        inline_bytes = min(registration.inline_bytes for registration in registrations)
        serial = frozenset(each.rank for each in registrations if each.has_one_thread)
        streams.keep_device_for_handlers()
        agent = Agent(Topology(team, workers, order, epoch, inline_bytes, bells, serial), options)
        _connect_devices(agent.endpoint.channel.routes, team, maps)
        return agent
    except BaseException as error:
        # A death in the last rounds may fail them on only some ranks. The others go on, and must
        # not wait for these.
        ours = team.blame(error, "init_rpc") or error
        if isinstance(ours, WorkerLostError):
            team.tell_left()
        team.close()
        if ours is not error:
            raise ours from error
        raise
    finally:
        offering.close()


def _own_problem(team: Team, name: Any, rank: Any, world_size: Any) -> str | None:
    """Return what is wrong with this rank's own arguments, or None."""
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
    """Return a complaint for each name or rank that more than one process has given."""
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
    """Raise a LaunchError if there is any problem."""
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
    """Return what is wrong with the devices that the maps expect this worker to have, or None.

    Finding out opens no CUDA context.
    """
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
    """Return why this worker cannot use a device, as the rest of a sentence, or None if it can."""
    if device.type in ("cpu", "meta"):
        return None
    try:
        module = torch.get_device_module(device)
        count = module.device_count()
        if count and device.type == streams.KIND:
            # Futures and RRefs keep track of streams only once the accelerator has started.
            streams.start()
    except (AssertionError, RuntimeError) as error:
        return f"cannot use {device.type}: {error}"
    if device.index < count:
        return None
    return f"sees {count} {device.type} {'device' if count == 1 else 'devices'}"


def _connect_devices(paths: Routes, team: Team, all_maps: Mapping[str, Maps]) -> None:
    """Set up the route between each pair of GPUs that a map joins, in both directions.

    Every worker calls this. `all_maps` is in the order of the team's ranks.
    """
    ranks = {name: rank for rank, name in enumerate(all_maps)}
    pairs: set[Pair] = set()
    for caller, source, callee, target in _entries(all_maps):
        if "cpu" not in (source, target):
            pairs.add(Pair(ranks[caller], source, ranks[callee], target))
            pairs.add(Pair(ranks[callee], target, ranks[caller], source))
    if pairs:
        paths.connect(team, sorted(pair for pair in pairs if pair.sender == team.rank), "init_rpc")
