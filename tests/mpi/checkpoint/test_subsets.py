"""Some of the job's ranks train and save, under numbers that torch gives them anew."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import mpirpc.distributed  # noqa: F401  (registers the backend)
from mpirpc import checkpoint
from mpirpc.sharding import ShardedTensor
from tests.support.ranks import assert_same

pytestmark = pytest.mark.mpi


def build(seed):
    torch.manual_seed(seed)
    return nn.Linear(3, 7)


@pytest.mark.parametrize("backend", ["mpi", "gloo"])
def test_fsdp_on_some_ranks_in_another_order_saves_and_loads(world, path, backend):
    ranks = list(range(world.size))[:0:-1] if world.size > 2 else [1, 0]
    whole = build(0).state_dict()
    if world.rank in ranks:
        dist.init_process_group(backend, init_method=f"mpi://?ranks={','.join(map(str, ranks))}")
        try:
            mesh = init_device_mesh("cpu", (len(ranks),))
            saved, fresh = (fully_shard(build(seed), mesh=mesh) for seed in (0, 1))
            manager = checkpoint.CheckpointManager(path, comm=dist.group.WORLD)
            manager.async_save(1, saved).result()
            checkpoint.load(fresh, manager.path(1), comm=ranks)
            assert_same(fresh.weight.full_tensor().detach(), whole["weight"])

            sharded = ShardedTensor.from_dtensor(saved.weight)
            assert [place.placement.rank() for place in sharded.metadata().shards_metadata] == ranks
            assert_same(sharded.full_tensor(comm=mesh.get_group()), whole["weight"])
            assert_same(sharded.to_dtensor(mesh).full_tensor(), whole["weight"])
        finally:
            dist.destroy_process_group()
    world.barrier()
    checkpoint.CheckpointManager(path).restore(plain := build(2))
    assert_same(plain.state_dict(), whole)


def test_a_bad_list_of_ranks_is_refused_at_once(world, path):
    for comm, message in [
        ([1 - min(world.rank, 1)], "is not in comm"),
        ([world.rank] * 2, "not distinct ranks"),
        ([world.rank, world.size], "not distinct ranks"),
        (dist.GroupMember.NON_GROUP_MEMBER, "outside the group"),
    ]:
        with pytest.raises(ValueError, match=message):
            checkpoint.save({}, path, comm=comm)
