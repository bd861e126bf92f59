"""Tensors whose parts lie on different ranks. Needs MPI alone: no RPC and no process group."""

from mpirpc.sharding._create import (
    empty,
    full,
    init_from_local_shards,
    ones,
    rand,
    shard_tensor,
    zeros,
)
from mpirpc.sharding._metadata import Shard, ShardedTensorMetadata, ShardMetadata, TensorProperties
from mpirpc.sharding._specs import ChunkShardingSpec, EnumerableShardingSpec, ShardingSpec
from mpirpc.sharding._tensor import ShardedTensor

__all__ = [
    "ChunkShardingSpec",
    "EnumerableShardingSpec",
    "Shard",
    "ShardMetadata",
    "ShardedTensor",
    "ShardedTensorMetadata",
    "ShardingSpec",
    "TensorProperties",
    "empty",
    "full",
    "init_from_local_shards",
    "ones",
    "rand",
    "shard_tensor",
    "zeros",
]
