"""Making and destroying groups."""

import gc
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from mpirpc.errors import DeadlineError, MpirpcError

pytestmark = [pytest.mark.mpi, pytest.mark.near_mpi, pytest.mark.usefixtures("no_group")]


def members(world, group=None):
    """The job ranks of the group's members, in its order."""
    ranks = [torch.tensor(-1) for _ in range(dist.get_world_size(group))]
    dist.all_gather(ranks, torch.tensor(world.rank), group)
    return [int(each) for each in ranks]


@pytest.mark.filterwarnings("ignore:For MPI backend")
@pytest.mark.parametrize("environment", [False, True])
def test_ways_to_start(world, environment, monkeypatch):
    if environment:
        names = {"RANK": world.rank, "WORLD_SIZE": world.size, "MASTER_ADDR": "localhost"}
        for name, value in {**names, "MASTER_PORT": 0}.items():
            monkeypatch.setenv(name, str(value))
    place = {"rank": world.rank, "world_size": world.size}
    for backend, arguments in [
        ("mpi", {}),
        ("mpi", place),
        ("mpi", {"rank": 0, "world_size": 0}),
        ("mpi", {"rank": 0, "world_size": 1, "init_method": "env://"}),
        ("mpirpc", {"init_method": "mpi://"}),
        ("mpirpc", {"init_method": "mpi://", **place}),
        ("gloo", {"init_method": "mpi://"}),
        ("mpi", {"init_method": "mpi://"}),
    ]:
        dist.init_process_group(backend, **arguments)
        assert (dist.get_backend(), dist.get_rank()) == (backend, world.rank)
        assert members(world) == list(range(world.size))
        dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:For MPI backend")
@pytest.mark.parametrize("backend", ["mpi", "mpirpc"])
def test_a_default_group_of_some_ranks(world, backend):
    chosen = [world.size - 1, 0]
    if world.rank in chosen:
        dist.init_process_group(backend, f"mpi://?ranks={chosen[0]},0")
        assert members(world) == members(world, dist.new_group()) == chosen
        dist.destroy_process_group()
    if world.rank > 0 and (world.size > 2 or backend == "mpirpc"):
        dist.init_process_group(backend, "mpi://", rank=world.rank - 1, world_size=world.size - 1)
        assert members(world) == list(range(1, world.size))


@pytest.mark.parametrize("backend", ["mpi", "mpirpc"])
def test_a_subgroup_of_a_gloo_group_that_numbers_ranks_otherwise(world, backend, tmp_path):
    store = f"file://{world.bcast(tmp_path)}/store"
    dist.init_process_group("gloo", store, rank=world.size - 1 - world.rank, world_size=world.size)
    assert members(world, dist.new_group(backend=backend)) == list(reversed(range(world.size)))
    dist.barrier()


@pytest.mark.parametrize("backend", [None, "mpirpc", "gloo"])
def test_subgroups(world, rank, size, backend):
    for ranks in (list(range(1, size)), [0, size - 1]):
        group = dist.new_group(ranks, backend=backend)
        if rank in ranks:
            assert members(world, group) == ranks
            tensor = torch.tensor(rank)
            dist.broadcast(tensor, size - 1, group)
            assert tensor == size - 1
        else:
            assert group == dist.GroupMember.NON_GROUP_MEMBER
    dist.barrier()


def test_a_gloo_subgroup_may_start_while_rank_0_destroys_its_groups(world, rank, size):
    ranks = list(range(1, size))
    group = dist.new_group(ranks, backend="gloo")
    if rank > 0:
        assert members(world, group) == ranks


@pytest.mark.skipif(not dist.is_nccl_available() or not torch.cuda.is_available(), reason="no GPU")
def test_an_nccl_subgroup(rank):
    group = dist.new_group([1], backend="nccl")
    if rank == 1:
        tensor = torch.ones(1, device="cuda")
        dist.all_reduce(tensor, group=group)
        assert tensor.item() == 1
    dist.barrier()


def test_new_group_names_a_member_that_never_calls_it(rank):
    if rank == 0:
        with pytest.raises(DeadlineError, match="rank 1 never entered it"):
            dist.new_group([0, 1], timeout=timedelta(seconds=0.1))
    dist.barrier()


def test_the_default_store(rank, size):
    store = dist.distributed_c10d._get_default_store()
    store.set(f"from {rank}", str(rank) * 100_000)
    assert store.get(f"from {(rank + 1) % size}") == str((rank + 1) % size).encode() * 100_000
    store.add("count", rank + 1)
    winner = store.compare_set("winner", "", str(rank))
    dist.barrier()
    assert store.add("count", 0) == size * (size + 1) // 2
    assert store.get("winner") == winner
    assert not store.check(["absent"])
    with pytest.raises(RuntimeError, match="absent"):
        store.wait(["absent"], timedelta(milliseconds=5))
    dist.barrier()


def test_a_store_whose_server_has_gone_says_so_at_once(world, rank, monkeypatch):
    monkeypatch.setattr("mpirpc.distributed._store._LINGER_SECONDS", 0.01)
    if rank == 0:
        dist.destroy_process_group()
    world.Barrier()
    if rank > 0:
        with pytest.raises(RuntimeError, match="closed by the group's first rank"):
            dist.distributed_c10d._get_default_store().add("count", 1)


def test_destroying_finishes_what_was_started(rank, size):
    group, tensor, sent = dist.new_group(), torch.ones(100_000), torch.full((100_000,), rank)
    dist.all_reduce(tensor, group=group, async_op=True)
    if rank == 0:
        dist.isend(sent, 1, group)
    elif rank == 1:
        dist.recv(sent, 0, group)
        assert sent.eq(0).all()
    dist.destroy_process_group(group)
    assert tensor.eq(size).all()
    with pytest.raises(MpirpcError, match="destroyed"):
        group.allreduce(tensor)


def test_an_unreceived_message_does_not_reach_the_next_group(rank):
    for value in (1, 2):
        group, tensor = dist.new_group(), torch.tensor(0)
        if rank == 0:
            dist.send(torch.tensor(value), 1, group)
        elif rank == 1 and value == 2:
            dist.recv(tensor, 0, group)
            assert tensor == 2
        dist.barrier()
        dist.destroy_process_group(group)


@pytest.mark.slow
def test_many_groups_exhaust_nothing(rank, size):
    """MPICH has 2,046 communicators. Making one is slow where ranks outnumber cores."""
    threads = threading.active_count()
    for step in range(10_000 if size == 2 else 50):
        group, tensor = dist.new_group(), torch.ones(1)
        if step % 50 == 0:
            dist.all_reduce(tensor, group=group, async_op=True).wait()
            assert tensor == size
        dist.destroy_process_group(group)
    assert threading.active_count() <= threads
    kind = type(group)
    gc.collect()
    assert sum(type(each) is kind for each in gc.get_objects()) < 50


def test_destroying_the_default_group_leaves_no_thread(world):
    before = set(threading.enumerate())
    dist.init_process_group("mpi")
    work = dist.irecv(torch.ones(1))
    dist.barrier(async_op=True).wait()
    dist.destroy_process_group()
    assert not work.is_success()
    assert set(threading.enumerate()) <= before
