"""Replaces torch.multiprocessing.spawn, with the job's ranks in place of new processes.

A new process could not join the MPI job, so each index of a spawn is given to a rank that exists
already. Rank 0 plays the parent: its arguments, and its changes to the environment, go to the
children in a `_SpawnOrder`.

With `join=True`, every rank runs the whole program, so all of them reach the spawn. Ranks 0 to
nprocs - 1 are the children, and all ranks go on when those have returned.

With `join=False`, the parent goes on while its children run, so the children are ranks 1 to nprocs.
From then on only rank 0 runs the program. The other ranks stay in `_follow`, where they wait for
the orders of its later spawns, and exit when it ends.
"""

from __future__ import annotations

import importlib
import os
import pickle
import time
import traceback
import types
from collections.abc import Callable, Sequence
from multiprocessing import context, reduction, resource_sharer
from typing import Any, NamedTuple, NoReturn

import cloudpickle
import torch.distributed as dist
import torch.multiprocessing

import mpirpc
from mpirpc._mpi import library
from mpirpc._mpi.teams.create import open_team
from mpirpc._mpi.teams.team import Team
from mpirpc._mpi.waiting import backoff
from mpirpc.compat import _environment, _session
from mpirpc.compat._sharing import SharedObjects
from mpirpc.errors import LaunchError
from mpirpc.rpc.internal import is_running

_module: Any = importlib.import_module("torch.multiprocessing.spawn")
_torchs_own = _module.start_processes

_LONGEST_NAP = 0.05
_OPERATION = "torch.multiprocessing.spawn"

_team: Team | None = None
# On rank 0, once it runs the program alone: its latest spawn.
_detached: SpawnContext | None = None
_is_child = False  # this rank is inside a spawned function
children: Sequence[int] = ()  # the ranks of the spawn that is under way


class _SpawnOrder(NamedTuple):
    children: list[int]
    function: bytes | None  # pickled; None while every rank runs the program, and has its own
    arguments: list[bytes] | None  # pickled for each child; None if each is to use its own
    environment: dict[str, str]  # the variables that rank 0 has changed


class SpawnContext:
    """Stands in for torch's ProcessContext. It is a barrier that does not block.

    Each rank makes one when it has no more to do in a spawn, so the barrier is complete once all
    children have returned.
    """

    def __init__(self, team: Team, pids: Sequence[int] = ()) -> None:
        self._team, self._pids = team, list(pids)
        team.enter(_OPERATION)
        self._request = team.for_collectives.Ibarrier()

    def pids(self) -> list[int]:
        return list(self._pids)

    def join(self, timeout: float | None = None, grace_period: float | None = None) -> bool:
        """Wait for the children. Return False on a timeout. A child that fails ends the job."""
        global children
        began = time.monotonic()
        # Children may run for hours, and the team's own wait would soon report that as a hang.
        while not self._request.Test():
            waited = time.monotonic() - began
            if timeout is not None and waited >= timeout:
                return False
            if self._team.has_losses():
                self._team.wait([self._request], _OPERATION)
            time.sleep(backoff(waited, _LONGEST_NAP))
        children = ()
        return True


def replace() -> None:
    # torch's `spawn` looks this up as a global, so it works however `spawn` itself was imported.
    _module.start_processes = torch.multiprocessing.start_processes = start_processes


def start_processes(
    fn: Callable[..., object],
    args: Sequence[Any] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> Any:
    global _detached, children
    if _is_child or _session.is_native() or not _environment.is_rank():
        return _torchs_own(fn, args, nprocs, join, daemon, start_method)
    team = _open_team()
    ranks = list(range(nprocs) if join else range(1, nprocs + 1))
    if ranks and ranks[-1] >= team.size:
        needed = ranks[-1] + 1
        need = f"spawn(nprocs={nprocs}) needs {needed} ranks"
        if not join:
            need = f"spawn(nprocs={nprocs}, join=False) needs {needed} ranks"
            need += ", one of them for the parent"
        raise LaunchError(f"{need}, and the job has {team.size}: launch with -n {needed}")
    if _detached is not None and not _detached.join(timeout=1):
        raise LaunchError("the ranks are busy with an earlier spawn(join=False): join() it first")
    order: _SpawnOrder | LaunchError | None
    try:
        order = _write_order(fn, args, ranks, start_method) if team.rank == 0 else None
    except LaunchError as error:
        if _detached is not None:
            raise
        order = error  # every rank is in this call, and must raise too
    if _detached is not None:
        SpawnContext(team).join()  # the other ranks wait for this in `_follow`
    if isinstance(received := team.broadcast(order, _OPERATION), LaunchError):
        raise received
    pids = _carry_out(team, received, fn, args)
    spawned = SpawnContext(team, pids)
    if _detached is not None or (team.rank == 0 and not join):
        _detached = spawned
    if join or team.rank != 0:
        spawned.join()
    if not join and team.rank != 0:
        _follow(team)
    return None if join else spawned


def _open_team() -> Team:
    global _team
    if _team is None:
        _team = open_team(_OPERATION, timeout=None)
        library.at_exit(_close_team)
    return _team


def _close_team() -> None:
    """At exit. If the other ranks are in `_follow`, an order of None lets them exit too."""
    assert _team is not None
    if _detached is not None:
        _detached.join()
        SpawnContext(_team).join()
        _team.broadcast(None, _OPERATION)
    _team.close()


def _follow(team: Team) -> NoReturn:
    """Carry out rank 0's later spawns, in place of running the program."""
    while True:
        SpawnContext(team).join()  # until rank 0 has an order to send
        order = team.broadcast(None, _OPERATION)
        if order is None:
            raise SystemExit(0)
        _carry_out(team, order, None, ())
        SpawnContext(team).join()


def _write_order(fn: Any, args: Any, ranks: list[int], start_method: str) -> _SpawnOrder:
    """On rank 0, pickle what the children need.

    Children on this host share its tensors, queues and locks. Those on other hosts get copies,
    unless the program has put a tensor in shared memory itself.
    """
    changed = dict(os.environ.items() - _environment.at_start.items())
    function = None if _detached is None else _pickle_function(fn)
    is_near = [_environment.hosts[rank] == _environment.hosts[0] for rank in ranks]
    shared = SharedObjects(args)
    if shared.tensors and not all(is_near):
        far = ranks[is_near.index(False)]
        raise LaunchError(
            f"spawn's args hold {shared.tensors[0]}, which cannot reach rank {far} on another "
            f"host, {_environment.hosts[far]}. Run on one host, or leave out share_memory() if "
            "the children may have copies."
        )
    try:
        copy = b"" if all(is_near) else pickle.dumps(args)
        arguments = [_share(args) if near else copy for near in is_near]
    except Exception as error:
        # A real fork would not have pickled them. Each rank has made its own, so let it use those.
        # That would not do for what the children must share.
        if start_method == "fork" and _detached is None and not (shared.tensors or shared.others):
            return _SpawnOrder(ranks, None, None, changed)
        where = "" if all(is_near) else ", some of which are on other hosts"
        raise LaunchError(f"cannot send spawn's args to the ranks{where}: {error}") from error
    return _SpawnOrder(ranks, function, arguments, changed)


def _pickle_function(fn: Any) -> bytes:
    try:
        return pickle.dumps(fn)
    except (pickle.PicklingError, AttributeError):
        return cloudpickle.dumps(fn)


def _share(args: Any) -> bytes:
    """Pickle as multiprocessing does for one new process: tensors, queues and locks are shared."""
    # Queues and locks refuse to be pickled unless a process is being spawned, so pretend that one
    # is. A file descriptor is then fetched through the resource sharer, as it cannot be inherited.
    launch: Any = types.SimpleNamespace(
        duplicate_for_child=lambda descriptor: descriptor, DupFd=resource_sharer.DupFd
    )
    context.set_spawning_popen(launch)
    try:
        return bytes(reduction.ForkingPickler.dumps(args))
    finally:
        context.set_spawning_popen(None)


def _carry_out(team: Team, order: _SpawnOrder, fn: Any, args: Any) -> list[int]:
    """Run the spawned function if this rank is a child. Return the children's process ids."""
    global children
    children = order.children
    pids = team.allgather(os.getpid(), _OPERATION)
    if team.rank in children:
        try:
            _be_child(team.rank, order, fn, args)
        except SystemExit as stop:
            library.abort(_status(stop), f"the spawned function called sys.exit({stop.code!r})")
        except BaseException as error:
            # The other children may be waiting for this one, so end the job. No rank could catch
            # the error.
            traceback.print_exc()
            library.abort(1, f"the spawned function raised {type(error).__name__}")
    return [pids[rank] for rank in order.children]


def _status(stop: SystemExit) -> int:
    return (stop.code & 0xFF or 1) if isinstance(stop.code, int) else 1


def _be_child(rank: int, order: _SpawnOrder, fn: Any, args: Any) -> None:
    global _is_child
    index = order.children.index(rank)
    before, had_group, had_rpc = dict(os.environ), dist.is_initialized(), is_running()
    os.environ.update(_environment.for_child(rank, order.children) | order.environment)
    fn = fn if order.function is None else pickle.loads(order.function)
    args = args if order.arguments is None else pickle.loads(order.arguments[index])
    _is_child = True
    try:
        fn(index, *args)
    except SystemExit as stop:
        if stop.code not in (None, 0):
            raise
    # Clear away what the end of a real child process would have.
    if is_running() and not had_rpc:
        mpirpc.shutdown()
    if dist.is_initialized() and not had_group:
        dist.destroy_process_group()
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before)
    _is_child = False
