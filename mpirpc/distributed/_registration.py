"""Registers the backend with torch, and makes a group when torch asks for one.

torch asks in two ways. "mpirpc" is a third-party backend, registered through torch's public
interface. "mpi" is a name that torch reserves for its own backend, so on a wheel without MPI we
stand in for that one (see `_torch_private.py`). Both end in `_make_group`.

The init method "mpi://" gives torch an `MpiStore`, and decides which ranks of the job form the
default group. It serves gloo and NCCL too.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qs, urlparse

import torch
import torch.distributed as dist

from mpirpc._mpi import library
from mpirpc._mpi.teams.create import open_subteam, open_team
from mpirpc.distributed import _torch_private
from mpirpc.distributed._group import Group
from mpirpc.distributed._mixed import MixedGroup, extend_split_group, hand_batch_over
from mpirpc.distributed._store import MpiStore
from mpirpc.errors import LaunchError

_SCHEME = "mpi"


def register() -> None:
    dist.Backend.register_backend("mpirpc", _create, extended_api=True, devices=["cpu", "cuda"])
    dist.register_rendezvous_handler(_SCHEME, _rendezvous)
    if not dist.is_mpi_available():
        _torch_private.supply_mpi_backend(_store_for_mpi, functools.partial(_make_group, "mpi"))
        _torch_private.allow_mixing(("mpi", "mpirpc"), f"{_SCHEME}://")
    _torch_private.before_each_batch(hand_batch_over)
    _torch_private.at_end_of_init(_wait_for_members)
    _extend_monitored_barrier()
    extend_split_group()


def _rendezvous(
    url: str, timeout: timedelta = dist.default_pg_timeout, **_: object
) -> Iterator[tuple[dist.Store, int, int]]:
    """The handler of "mpi://". It yields the store, this rank's number, and the group's size."""
    world = library.start().COMM_WORLD
    ranks = members(url, world.rank, world.size)
    _offer_devices("mpirpc")
    yield MpiStore.open(ranks, timeout), ranks.index(world.rank), len(ranks)


def _store_for_mpi(init_method: str, rank: int, world_size: int, timeout: timedelta) -> dist.Store:
    """Return the store for `init_process_group("mpi")`, for which torch makes no usable one.

    Programs for torch's own "mpi" backend pass placeholders, such as a world size of 0 or 1. So
    `rank` and `world_size` count only if they can mean a part of the job.
    """
    world = library.start().COMM_WORLD
    if init_method.startswith(f"{_SCHEME}://") and urlparse(init_method).query:
        url = init_method
    elif 1 < world_size < world.size:
        url = f"{_SCHEME}://?rank={rank}&world_size={world_size}"
    else:
        url = f"{_SCHEME}://"
    _offer_devices("mpi")
    return next(_rendezvous(url, timeout))[0]


def _offer_devices(backend: str) -> None:
    """Tell torch that the backend takes the accelerator's tensors, but only if there is a device.

    torch's ShardedTensor uses any accelerator that a backend offers. Counting the devices does not
    start one.
    """
    accelerator = torch.accelerator.current_accelerator()
    devices = dist.Backend.backend_capability[backend] = ["cpu"]
    if accelerator and torch.get_device_module(accelerator).device_count():
        devices.append(accelerator.type)


def members(url: str, job_rank: int, job_size: int) -> list[int]:
    """Return the ranks of the job that form the default group.

    torch has added its `rank` and `world_size` arguments to the URL's query.
    """
    query = {key: values[-1] for key, values in parse_qs(urlparse(url).query, True).items()}
    who = f"rank {job_rank} of {job_size}"
    if unknown := set(query) - {"ranks", "rank", "world_size"}:
        raise ValueError(f"{who}: mpi:// takes `ranks`, not {', '.join(sorted(unknown))}")
    try:
        rank, size = int(query.get("rank", -1)), int(query.get("world_size", -1))
        listed = [int(each) for each in query["ranks"].split(",")] if "ranks" in query else None
    except ValueError:
        raise ValueError(f"{who}: write ranks as in mpi://?ranks=1,2, not {url}") from None
    if listed is not None:
        ranks = listed
    elif size in (-1, job_size):
        ranks = list(range(job_size))
    else:
        first = 0 if rank == -1 else job_rank - rank
        ranks = list(range(first, first + size))
    if len(set(ranks)) < len(ranks) or not all(0 <= each < job_size for each in ranks):
        problem = "are not distinct ranks of the job"
    elif job_rank not in ranks:
        problem = "leave this rank out"
    elif rank not in (-1, ranks.index(job_rank)) or size not in (-1, len(ranks)):
        problem = f"give this rank the place {ranks.index(job_rank)} of {len(ranks)}"
    else:
        return ranks
    raise ValueError(
        f"{who}: init_process_group got rank={rank} and world_size={size}, but the members "
        f"{ranks} {problem}. Leave both out for the whole job, or list the members as in "
        'init_method="mpi://?ranks=1,2".'
    )


def _create(options: Any, _backend_options: object) -> Group:
    """Make a group of the backend "mpirpc", as torch's extended interface for backends asks."""
    ranks, size = options.global_ranks_in_group, options.group_size
    return _make_group("mpirpc", options.store, ranks, options.group_rank, size, options.timeout)


def _make_group(
    backend: str, store: dist.Store, ranks: Sequence[int], rank: int, size: int, timeout: timedelta
) -> Group:
    """Open a team, and return a group on it.

    `ranks` are the members' numbers in the default group. They are empty if this is the default
    group.
    """
    base = store
    while isinstance(base, dist.PrefixStore):
        base = base.underlying_store
    purpose, seconds = "a process group", timeout.total_seconds()
    others, other_types = _torch_private.group_being_made()
    make = functools.partial(MixedGroup, others, other_types) if other_types else Group
    if not isinstance(base, MpiStore):
        team = open_team(purpose, timeout=seconds, ranks=_job_ranks(store, rank, size))
        return make(backend, team, store)
    base.team.timeout = seconds  # for the subteam to inherit; the store's waits have their own
    team = open_subteam(base.team, ranks or range(base.team.size), purpose)
    return make(backend, team, store, after_shutdown=None if ranks else base.close)


def _job_ranks(store: dist.Store, rank: int, size: int) -> list[int]:
    """Ask the members for their ranks in MPI, when a rendezvous other than ours numbered them."""
    store.set(f"mpi rank of {rank}", str(library.start().COMM_WORLD.rank))
    ranks = [int(store.get(f"mpi rank of {each}")) for each in range(size)]
    if len(set(ranks)) < size:
        raise LaunchError(
            f"rank {rank}: the {size} members of this group are not in one MPI job. Start the "
            "program with mpirun or srun."
        )
    return ranks


def _wait_for_members() -> None:
    """Wait until all members have set their default group, which a call by RPC may use at once."""
    if isinstance(world := dist.group.WORLD, Group):
        try:
            world.monitored_barrier()
        except BaseException:
            dist.destroy_process_group()  # so that the program can try again
            raise


def _extend_monitored_barrier() -> None:
    """Let `dist.monitored_barrier` accept our groups. torch's refuses every backend but gloo."""
    original = dist.monitored_barrier

    @functools.wraps(original)
    def monitored_barrier(
        group: dist.ProcessGroup | None = None,
        timeout: timedelta | float | None = None,
        wait_all_ranks: bool = False,
    ) -> None:
        ours = dist.group.WORLD if group is None else group
        if not isinstance(ours, Group):
            return original(group, timeout, wait_all_ranks)
        if isinstance(timeout, float):
            warnings.warn(f"taking timeout={timeout} as seconds; pass a timedelta", stacklevel=2)
            timeout = timedelta(seconds=timeout)
        if not isinstance(timeout, timedelta | None):
            raise TypeError(f"timeout must be a datetime.timedelta, not {timeout!r}")
        return ours.monitored_barrier(timeout, wait_all_ranks)

    dist.monitored_barrier = dist.distributed_c10d.monitored_barrier = monitored_barrier
