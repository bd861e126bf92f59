"""The private names of torch that sharding and checkpoints use.

torch's distributed tensor types take a second to import, so they are looked up, not imported: a
program that holds one has imported it already.
"""

from __future__ import annotations

import sys


def _is_instance(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_dtensor(value: object) -> bool:
    return _is_instance(value, "torch.distributed.tensor", "DTensor")


def is_torch_sharded(value: object) -> bool:
    return _is_instance(value, "torch.distributed._shard.sharded_tensor", "ShardedTensor")


def split_factor(placement: object) -> int:
    """Return the factor of the strided shard that FSDP2 lays over tensor parallelism, or else 0."""
    strided = _is_instance(placement, "torch.distributed.tensor.placement_types", "_StridedShard")
    return int(placement.split_factor) if strided else 0  # type: ignore[attr-defined]
