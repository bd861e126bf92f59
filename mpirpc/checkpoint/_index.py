"""Finds a shard in a flat state dict, as torch.distributed.checkpoint's planners do."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from mpirpc._public import exported_by
from mpirpc.sharding import ShardedTensor
from mpirpc.sharding.internal import is_dtensor, is_torch_sharded


@exported_by("mpirpc.checkpoint")
@dataclass(frozen=True, init=False)
class MetadataIndex:
    """A place in a flat state dict, as torch.distributed.checkpoint's planners name one.

    Args:
        fqn: The key.
        offset: Where a shard starts in its tensor.
        index: A hint of its position among the local shards. Equality ignores it.
    """

    fqn: str
    offset: torch.Size | None
    index: int | None = field(compare=False)

    def __init__(
        self, fqn: str, offset: Sequence[int] | None = None, index: int | None = None
    ) -> None:
        vars(self).update(
            fqn=fqn, offset=None if offset is None else torch.Size(offset), index=index
        )


def find_state_dict_object(state_dict: Mapping[str, Any], index: MetadataIndex) -> Any:
    """Look an index up in a flat state dict.

    Args:
        state_dict: Its values may be our ShardedTensors, torch's, or DTensors.
        index: The key and, for a ShardedTensor, the offset of a shard.

    Returns:
        The value or, of a sharded tensor, the local shard's tensor.

    Raises:
        ValueError: There is no such key, or no local shard at that offset.
    """
    if index.fqn not in state_dict:
        raise ValueError(f"Could not find FQN: '{index.fqn}' in the state dict")
    value = state_dict[index.fqn]
    if isinstance(value, ShardedTensor) or is_torch_sharded(value):
        return _find_shard(value.local_shards(), index)
    if is_dtensor(value):
        return value.to_local()
    if index.offset is None:
        return value
    if isinstance(value, torch.Tensor) and tuple(index.offset) == (0,) * value.ndim:
        return value
    raise ValueError(
        f"FQN: '{index.fqn}' is not a ShardedTensor, so it has no shard at {list(index.offset)}"
    )


def _find_shard(shards: Sequence[Any], index: MetadataIndex) -> torch.Tensor:
    if index.offset is None:
        raise ValueError(f"'{index.fqn}' is a ShardedTensor and no offset was provided")
    hinted = [] if index.index is None else shards[index.index : index.index + 1]
    for candidates in (hinted, shards):
        for shard in candidates:
            if tuple(shard.metadata.shard_offsets) == index.offset:
                return shard.tensor
    offsets = [shard.metadata.shard_offsets for shard in shards]
    raise ValueError(
        f"Could not find shard at {list(index.offset)} of '{index.fqn}', only at {offsets}"
    )
