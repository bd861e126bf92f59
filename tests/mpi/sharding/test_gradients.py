"""Gradients pass a sharded tensor's calls as in one process, or something raises."""

import pytest
import torch

import mpirpc
from mpirpc import sharding

pytestmark = pytest.mark.mpi

VALUES = torch.arange(48.0).reshape(8, 6).cos()


def cut(world, dim, ranks=None):
    return sharding.ChunkShardingSpec(dim, [f"rank:{r}/cpu" for r in ranks or range(world.size)])


def trainable(spec):
    return sharding.shard_tensor(VALUES.clone().requires_grad_(), spec)


def tensors_of(sharded):
    return [shard.tensor for shard in sharded.local_shards()]


@pytest.mark.parametrize(("dim", "ranks"), [(0, None), (1, [1, 0, 1]), (0, [1])])
def test_training_through_full_tensor_is_that_of_one_process(world, dim, ranks):
    sharded, whole = trainable(cut(world, dim, ranks)), VALUES.clone().requires_grad_()
    optimizer = torch.optim.Adam([whole, *tensors_of(sharded)], lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        for weight in (whole, sharded.full_tensor()):
            (weight @ VALUES.T).tanh().sum().backward()
        optimizer.step()
    with torch.no_grad():
        actual = sharded.full_tensor()
    assert not actual.requires_grad
    torch.testing.assert_close(actual, whole.detach())


def test_a_backward_pass_raises_where_a_gradient_would_have_to_travel(world):
    x, spec = VALUES.clone().requires_grad_(), cut(world, 0)
    own = trainable(spec)
    computed = [sharding.Shard(2 * it.tensor, it.metadata) for it in own.local_shards()]
    joined = sharding.init_from_local_shards(computed, VALUES.shape)
    results = [
        ("shard_tensor", sharding.shard_tensor(2 * x, spec).local_tensor()),
        ("reshard", joined.reshard(cut(world, 0, range(world.size)[::-1])).local_tensor()),
        ("gather", own.gather(0)),
        ("gather", own.gather(1, out=torch.empty(8, 6))),
    ]
    for operation, result in results:
        if result is not None:
            with pytest.raises(mpirpc.MpirpcError, match=f"cannot follow {operation}"):
                result.sum().backward()
    with pytest.raises(mpirpc.MpirpcError, match="cannot follow reshard"):
        torch.autograd.grad(results[1][1].sum() + own.local_tensor().sum(), own.local_tensor())
    with torch.no_grad():
        assert sharding.shard_tensor(x.clone(), spec).local_tensor().is_leaf
    own.gather(0, out=(parameter := torch.nn.Parameter(torch.empty(8, 6))))
    assert parameter.is_leaf


@pytest.mark.usefixtures("process_group")
def test_a_backward_pass_raises_at_a_dtensors_shards(world):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (world.size,))
    dtensor = distribute_tensor(VALUES.clone().requires_grad_(), mesh, [Shard(0)])
    with pytest.raises(mpirpc.MpirpcError, match="cannot follow from_dtensor"):
        sharding.ShardedTensor.from_dtensor(dtensor).full_tensor().sum().backward()
    with torch.no_grad():
        assert not sharding.ShardedTensor.from_dtensor(dtensor).local_tensor().requires_grad


@pytest.mark.parametrize("when", ["before", "after", "both"])
def test_an_optimizer_of_the_old_shards_raises(world, when):
    sharded = trainable(cut(world, 0))
    optimizer = torch.optim.SGD(tensors_of(sharded), lr=1)
    if when != "after":
        sharded.local_tensor().sum().backward()
    sharded.reshard(cut(world, 1, [0])).reshard(cut(world, 0))
    if when != "before":
        optimizer.zero_grad(set_to_none=False)
        sharded.local_tensor().sum().backward()
    with pytest.raises(mpirpc.MpirpcError, match="Build the optimizer after reshard"):
        optimizer.step()
    optimizer.zero_grad()
    optimizer.add_param_group({"params": tensors_of(sharded)})
    optimizer.zero_grad()
    sharded.local_tensor().sum().backward()
    optimizer.step()
    torch.testing.assert_close(sharded.full_tensor(), VALUES - 1)


def test_an_optimizer_of_the_original_raises_unless_that_has_a_gradient_of_its_own(world):
    weight = torch.nn.Parameter(VALUES.clone())
    optimizer = torch.optim.SGD([weight], lr=1)
    sharding.shard_tensor(weight, cut(world, 0)).local_tensor().sum().backward()
    if world.rank == 0:
        with pytest.raises(mpirpc.MpirpcError, match="after shard_tensor"):
            optimizer.step()
    weight.sum().backward()
    optimizer.step()
    torch.testing.assert_close(weight.detach(), VALUES - 1)
