from random import Random

import pytest
import torch

from mpirpc import sharding
from mpirpc._mpi.transfer import exchange, staged
from mpirpc.errors import MpirpcError
from mpirpc.sharding import ChunkShardingSpec, Shard, ShardedTensor
from tests.support.cuts import assert_holds, counting, cpus, cut, random_shape, random_spec

pytestmark = [pytest.mark.mpi, pytest.mark.near_mpi]


@pytest.mark.slow
def test_any_spec_scatters_reshards_and_gathers(world, monkeypatch):
    monkeypatch.setattr(staged, "PIECE_BYTES", 40)
    random = Random(0)
    for _ in range(40):
        dtype = random.choice([torch.bfloat16, torch.int64, torch.complex64, torch.bool])
        whole = counting(*random_shape(random), dtype=dtype).transpose(0, -1)
        source, target = random.randrange(world.size), random.randrange(world.size)
        first, second = (random_spec(random, whole.shape, world.size) for _ in range(2))
        tensor = sharding.shard_tensor(whole if world.rank == source else None, first, source)
        assert_holds(tensor, whole)
        assert tensor.reshard(second) is tensor and tensor.sharding_spec() == second
        assert tensor.metadata() == cut(whole, second).metadata()
        assert_holds(tensor, whole)
        assert torch.equal(tensor.full_tensor(), whole)
        gathered = tensor.gather(target)
        assert torch.equal(gathered, whole) if world.rank == target else gathered is None
        joined = sharding.init_from_local_shards(tensor.local_shards(), whole.shape)
        assert set(joined.metadata().shards_metadata) == set(tensor.metadata().shards_metadata)
        assert torch.equal(joined.full_tensor(), whole)


def test_no_rank_receives_more_than_its_new_shard(world, monkeypatch):
    received, all_to_all = [], exchange.all_to_all

    def counted(team, operation, tag, sends, receives, check):
        received.extend(len(loan.view) for loans in receives.values() for loan in loans)
        all_to_all(team, operation, tag, sends, receives, check)

    monkeypatch.setattr(exchange, "all_to_all", counted)
    whole, everyone = counting(8 * world.size, 8 * world.size), cpus(range(world.size))
    tensor = cut(whole, ChunkShardingSpec(0, everyone)).reshard(ChunkShardingSpec(1, everyone))
    assert_holds(tensor, whole)
    assert received == [64 * whole.itemsize] * (world.size - 1)


def test_gather_fills_the_tensor_that_it_is_given(world):
    whole, out = counting(5, 3), torch.zeros(3, 5).T
    tensor = sharding.shard_tensor(whole.requires_grad_(), ChunkShardingSpec(0, cpus([1, 0])))
    assert tensor.requires_grad
    tensor.gather(1, out if world.rank == 1 else None)
    assert torch.equal(out, whole) == (world.rank == 1)
    with pytest.raises(ValueError, match=r"rank 0: out is \[2\] of"):
        tensor.gather(0, torch.zeros(2))


def test_a_mistake_on_one_rank_raises_on_all(world):
    def join(start=0, dtype=torch.float32, rank=1, size=2 * world.size):
        if world.rank != 1:
            start, dtype, rank, size = 0, torch.float32, world.rank, 2 * world.size
        tensor = torch.ones(2, dtype=dtype)
        shard = Shard.from_tensor_and_offsets(tensor, [2 * world.rank + start], rank)
        return sharding.init_from_local_shards([shard], size)

    for mistake, message in [
        ({"start": -1}, r"\[0:2\] on rank:0/cpu and shard \[1:3\] on rank:1/cpu overlap"),
        ({"dtype": torch.float64}, "on rank:1/cpu is torch.float64"),
        ({"rank": 99}, "rank 1: shard .* on rank:99/cpu is not placed on this rank"),
        ({"size": 1}, r"rank 1 says \[1\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            join(**mistake)
    with pytest.raises(ValueError, match="ranks 0 and 1 were given different"):
        join().reshard(ChunkShardingSpec(0, cpus([world.rank])))
    with pytest.raises(ValueError, match="rank:99/cpu is outside the job"):
        join().reshard(ChunkShardingSpec(0, cpus([99])))
    with pytest.raises(ValueError, match="src_rank must pass a dense tensor"):
        sharding.shard_tensor(None, ChunkShardingSpec(0, cpus([0])))
    assert join().full_tensor().tolist() == [1] * 2 * world.size


def test_a_shard_whose_storage_was_freed_raises_on_all(world):
    spec = ChunkShardingSpec(0, cpus(range(world.size)))
    tensor = sharding.ones(spec, 2 * world.size)
    if world.rank == 1:
        tensor.local_tensor().untyped_storage().resize_(0)
    for move in (
        tensor.full_tensor,
        lambda: tensor.reshard(spec),
        lambda: sharding.shard_tensor(tensor.local_tensor(), spec, src_rank=1),
    ):
        with pytest.raises(ValueError, match="rank 1: .* storage has been freed"):
            move()


def test_a_receiver_with_no_memory_is_named_on_all_with_the_size(world):
    length = 1 << 56
    shard = Shard.from_tensor_and_offsets(
        torch.ones(1).expand(length), [world.rank * length], world.rank
    )
    tensor = sharding.init_from_local_shards([shard], world.size * length)
    with pytest.raises(MpirpcError, match=f"rank 1 is out of memory.* {4 * world.size * length} b"):
        tensor.gather(1)
    whole = counting(world.size)
    assert torch.equal(cut(whole, ChunkShardingSpec(0, cpus([1]))).full_tensor(), whole)


def test_some_ranks_work_on_their_own_communicator(world):
    comm = world.Split(world.rank % 2, -world.rank)
    members = list(range(world.rank % 2, world.size, 2))
    whole = counting(5, 4) * (world.rank % 2 + 1)
    tensor = sharding.shard_tensor(
        whole, ChunkShardingSpec(0, cpus(members)), members[0], comm=comm
    )
    tensor.reshard(ChunkShardingSpec(1, cpus(members[::-1])), comm=comm)
    assert torch.equal(tensor.full_tensor(comm=comm), whole)
    with pytest.raises(ValueError, match="not in `comm`"):
        tensor.reshard(ChunkShardingSpec(0, cpus([1 - members[0]])), comm=comm)
    comm.Free()


def test_dtensors_convert_both_ways_without_a_copy(world, process_group):
    from torch.distributed.tensor import (
        DTensor,
        Partial,
        Replicate,
        distribute_tensor,
        init_device_mesh,
    )
    from torch.distributed.tensor import Shard as Cut

    line = init_device_mesh("cpu", (world.size,))
    cases = [(line, [Cut(0)], (7, 3)), (line, [Cut(1)], (3, 1))]
    if world.size % 2 == 0:
        grid = init_device_mesh("cpu", (2, world.size // 2))
        cases += [(grid, [Cut(1), Cut(0)], (5, 5)), (grid, [Cut(0), Cut(0)], (9, 2))]
    for mesh, placements, shape in cases:
        whole = counting(*shape)
        original = distribute_tensor(whole, mesh, placements)
        ours = ShardedTensor.from_dtensor(original)
        assert_holds(ours, whole)
        assert torch.equal(ours.full_tensor(), whole)
        back = ours.to_dtensor(mesh)
        assert torch.equal(back.full_tensor(), whole)
        assert (
            not back.to_local().numel()
            or back.to_local().data_ptr() == original.to_local().data_ptr()
        )

    replicated = ShardedTensor.from_dtensor(distribute_tensor(counting(3), line, [Replicate()]))
    assert len(replicated.local_shards()) == (world.rank == 0)
    with pytest.raises(ValueError, match="no DTensor on the mesh"):
        replicated.to_dtensor(line)
    with pytest.raises(ValueError, match="redistribute it first"):
        ShardedTensor.from_dtensor(DTensor.from_local(torch.ones(1), line, [Partial()]))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_shards_move_between_gpus_and_the_host(world):
    gpus = [f"rank:{rank}/cuda:0" for rank in range(world.size)]
    tensor = sharding.shard_tensor(counting(6, 6), ChunkShardingSpec(0, gpus))
    assert tensor.local_tensor().is_cuda
    assert_holds(tensor.reshard(ChunkShardingSpec(1, cpus(range(world.size)))), counting(6, 6))
