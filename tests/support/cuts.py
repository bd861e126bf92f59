"""Random ways to cut a tensor, for property tests."""

import math

import torch

from mpirpc.sharding import ChunkShardingSpec, EnumerableShardingSpec, ShardMetadata, empty


def cpus(ranks):
    return [f"rank:{rank}/cpu" for rank in ranks]


def random_shape(random):
    return [random.randint(1, 7) for _ in range(random.randint(1, 3))]


def random_boxes(random, offsets, sizes, depth=3):
    dims = [dim for dim, size in enumerate(sizes) if size > 1]
    if not dims or not depth or random.random() < 0.15:
        return [(list(offsets), list(sizes))]
    dim = random.choice(dims)
    cut = random.randint(1, sizes[dim] - 1)
    low, high, moved = list(sizes), list(sizes), list(offsets)
    low[dim], high[dim], moved[dim] = cut, sizes[dim] - cut, offsets[dim] + cut
    return random_boxes(random, offsets, low, depth - 1) + random_boxes(
        random, moved, high, depth - 1
    )


def random_spec(random, shape, ranks):
    """Ranks may get several shards, uneven or empty ones, or none."""
    if random.random() < 0.4:
        places = [random.randrange(ranks) for _ in range(random.randint(1, 5))]
        places = places if random.random() < 0.5 else range(ranks)
        return ChunkShardingSpec(random.randrange(-len(shape), len(shape)), cpus(places))
    boxes = random_boxes(random, [0] * len(shape), shape)
    random.shuffle(boxes)
    return EnumerableShardingSpec(
        [ShardMetadata(*box, f"rank:{random.randrange(ranks)}/cpu") for box in boxes]
    )


def counting(*shape, dtype=torch.float32):
    return torch.arange(1, math.prod(shape) + 1).reshape(shape).to(dtype)


def part_of(whole, place):
    return whole[
        tuple(slice(o, o + n) for o, n in zip(place.shard_offsets, place.shard_sizes, strict=True))
    ]


def cut(whole, spec):
    """This rank's ShardedTensor of a whole that it knows, by plain slicing."""
    sharded = empty(spec, whole.shape, dtype=whole.dtype)
    for shard in sharded.local_shards():
        shard.tensor.copy_(part_of(whole, shard.metadata))
    return sharded


def assert_holds(sharded, whole):
    assert sharded.size() == whole.shape
    for shard in sharded.local_shards():
        assert torch.equal(shard.tensor, part_of(whole, shard.metadata)), shard.metadata
