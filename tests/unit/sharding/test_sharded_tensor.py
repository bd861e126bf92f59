import copy
import pickle

import pytest
import torch

from mpirpc import sharding
from mpirpc.errors import MpirpcError
from mpirpc.sharding import (
    ChunkShardingSpec,
    EnumerableShardingSpec,
    Shard,
    ShardedTensor,
    ShardedTensorMetadata,
    ShardMetadata,
    TensorProperties,
    _torch_private,
)
from mpirpc.testing import fake_world
from tests.support.cuts import assert_holds, counting, cpus


def rows(start, count, rank=0):
    return ShardMetadata([start, 0], [count, 4], f"rank:{rank}/cpu")


def wrap(local, places, size=(8, 4)):
    metadata = ShardedTensorMetadata(places, torch.Size(size), TensorProperties())
    shards = [Shard(torch.zeros(place.shard_sizes), place) for place in local]
    return ShardedTensor._init_from_local_shards_and_global_metadata(shards, metadata)


@pytest.mark.parametrize("length", [1, 4, 5, 9, 12])
def test_chunks_are_those_of_torch_chunk(length):
    chunks = [len(chunk) for chunk in torch.arange(length).chunk(4)]
    for rank, expected in enumerate(chunks + [0] * (4 - len(chunks))):
        with fake_world(rank, 4):
            tensor = sharding.ones(ChunkShardingSpec(-1, cpus(range(4))), 2, length)
        assert torch.equal(tensor.local_tensor(), torch.ones(2, expected))
        assert tensor.local_shards()[0].metadata.shard_offsets == [0, sum(chunks[:rank])]
        assert tensor.metadata().shards_metadata[rank] == tensor.local_shards()[0].metadata


def test_random_shards_differ_under_one_seed_and_leave_the_ranks_generators_in_step():
    spec = ChunkShardingSpec(0, cpus([1, 0, 1, 2]))

    def draw(rank):
        torch.manual_seed(0)
        with fake_world(rank, 4):
            tensors = [sharding.rand(spec, 8, 16) for _ in range(2)]
        return [shard.tensor for each in tensors for shard in each.local_shards()], torch.rand(1)

    shards, after = zip(*map(draw, range(4)), strict=True)
    assert len(torch.cat([each for own in shards for each in own]).unique(dim=0)) == 16
    assert len(torch.cat(after).unique()) == 1
    torch.testing.assert_close(draw(1)[0], shards[1])


def test_factories_fill_local_shards_with_the_given_properties():
    spec = ChunkShardingSpec(0, cpus([1, 0, 1]))
    with fake_world(1, 3):
        full = sharding.full(spec, (6, 2), 7, dtype=torch.int16)
        zeros = sharding.zeros(spec, [6, 2], requires_grad=True)
        rand = sharding.rand(spec, 600, 2, dtype=torch.float64)
    assert [s.metadata.shard_offsets for s in full.local_shards()] == [[0, 0], [4, 0]]
    assert_holds(full, torch.full((6, 2), 7, dtype=torch.int16))
    assert_holds(zeros, torch.zeros(6, 2))
    assert (full.dtype, full.size(), full.size(-1), full.ndim) == (torch.int16, (6, 2), 2, 2)
    assert all(
        shard.tensor.requires_grad and shard.tensor.is_leaf for shard in zeros.local_shards()
    )
    values = rand.local_shards()[0].tensor
    assert 0 <= values.min() < 0.1 < 0.9 < values.max() < 1
    with fake_world(2, 3):
        assert sharding.empty(spec, 6, 2).local_shards() == []


def test_local_shards_and_global_metadata_need_no_other_rank():
    places = [rows(0, 3, 1), rows(3, 1, 0), rows(4, 4, 1)]
    with fake_world(1, 500):
        tensor = wrap([places[2], places[0]], places)
    assert tensor.metadata() == ShardedTensorMetadata(
        places, torch.Size([8, 4]), TensorProperties()
    )
    assert [shard.metadata for shard in tensor.local_shards()] == [places[2], places[0]]
    for twin in (copy.deepcopy(tensor), pickle.loads(pickle.dumps(tensor))):
        assert twin.metadata() == tensor.metadata()
        assert twin.local_shards()[0].metadata.placement.rank() == 1


@pytest.mark.parametrize(
    ("places", "message"),
    [
        ([rows(0, 5), rows(4, 4, 1)], r"\[0:5, 0:4\] on rank:0/cpu and .*\[4:8, 0:4\].* overlap"),
        ([rows(0, 3), rows(4, 4, 1)], r"no shard covers \[3:4, 0:4\].*\[0:3, 0:4\].*\[4:8, 0:4\]"),
        ([rows(0, 4), rows(4, 5, 1)], r"\[4:9, 0:4\] on rank:1/cpu does not fit"),
        ([rows(0, 4), rows(4, 4, 2)], r"\[4:8, 0:4\] on rank:2/cpu is outside the job"),
        ([rows(0, 4), ShardMetadata([4], [4], "rank:1/cpu")], "different dimensions"),
        ([rows(0, 4), rows(4, 4)], r"\[4:8, 0:4\] on rank:0/cpu is not among the local shards"),
    ],
)
def test_bad_shards_are_named(places, message):
    with fake_world(0, 2), pytest.raises(ValueError, match=message):
        wrap(places[:1], places)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ShardMetadata([0], [1], "cpu"), "looks like 'rank:0/cpu'"),
        (lambda: ShardMetadata([0], [1], "rank:0/abacus"), "looks like 'rank:0/cpu'"),
        (lambda: ShardMetadata([-1], [1], "rank:0/cpu"), "shard_offsets must be >= 0"),
        (lambda: ShardMetadata([0], [1, 2], "rank:0/cpu"), "same number of elements"),
        (lambda: Shard(torch.zeros(2, 4), rows(0, 3)), "size does not match"),
        (lambda: Shard(torch.zeros(1), ShardMetadata([0], [1], "rank:0/cuda:0")), "device"),
        (lambda: EnumerableShardingSpec([]), "at least one"),
        (lambda: sharding.ones(ChunkShardingSpec(2, cpus([0])), 3, 3), "Invalid sharding dim"),
        (lambda: sharding.ones(ChunkShardingSpec(0, cpus([0, 5])), 4), "rank:5/cpu is outside"),
        (lambda: sharding.ones(ChunkShardingSpec(0, cpus([0])), -4), "sizes must be >= 0"),
    ],
)
def test_bad_arguments_are_explained(build, message):
    with fake_world(0, 2), pytest.raises(ValueError, match=message):
        build()


def test_a_shard_and_its_properties_come_from_a_tensor():
    tensor = torch.zeros(2, 4, dtype=torch.float16, requires_grad=True)
    shard = Shard.from_tensor_and_offsets(tensor, [6, 0], rank=3)
    assert shard.metadata == rows(6, 2, 3) and shard.tensor is tensor
    assert shard.metadata.placement == "rank:3/cpu"
    assert shard.metadata.placement.device() == torch.device("cpu")
    assert TensorProperties.create_from_tensor(tensor) == TensorProperties(
        torch.float16, requires_grad=True
    )


def test_collectives_work_in_a_fake_world_of_one_and_refuse_in_a_larger():
    whole = counting(5, 4)
    with fake_world(0, 1):
        tensor = sharding.shard_tensor(whole, ChunkShardingSpec(0, cpus([0, 0])))
        assert torch.equal(tensor.reshard(ChunkShardingSpec(1, cpus([0] * 3))).gather(), whole)
        with fake_world(1, 2), pytest.raises(MpirpcError, match="needs the other ranks"):
            tensor.full_tensor()
        assert torch.equal(tensor.full_tensor(), whole)
    with pytest.raises(ValueError, match="no rank 2 in a world of 2"), fake_world(2, 2):
        pass


def test_the_private_names_of_torch_are_where_we_look():
    from torch.distributed._shard.sharded_tensor import ShardedTensor as TorchSharded
    from torch.distributed.tensor import Shard as Plain
    from torch.distributed.tensor.placement_types import _StridedShard

    assert _torch_private.split_factor(_StridedShard(0, split_factor=3)) == 3
    assert _torch_private.split_factor(Plain(0)) == 0
    assert callable(TorchSharded.local_shards) and callable(TorchSharded.metadata)
