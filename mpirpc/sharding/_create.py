"""The functions that make a ShardedTensor."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from mpirpc._mpi.teams.team import DEFAULT_TIMEOUT
from mpirpc._process.interrupts import uninterruptible
from mpirpc.sharding import _moving, _world
from mpirpc.sharding._boxes import Box
from mpirpc.sharding._meeting import meet
from mpirpc.sharding._metadata import (
    Shard,
    ShardedTensorMetadata,
    TensorProperties,
    named,
    whole_numbers,
)
from mpirpc.sharding._specs import ShardingSpec
from mpirpc.sharding._tensor import ShardedTensor

if TYPE_CHECKING:
    from mpirpc._mpi.teams.members import Members


def _size(size: Sequence[Any]) -> torch.Size:
    """A size given as numbers, or as one sequence of them."""
    packed = len(size) == 1 and isinstance(size[0], Sequence)
    return torch.Size(whole_numbers(size[0] if packed else size, "sizes"))


def _properties(dtype: torch.dtype | None = None, **others: Any) -> TensorProperties:
    return TensorProperties(dtype or torch.get_default_dtype(), **others)


def empty(sharding_spec: ShardingSpec, *size: Any, **properties: Any) -> ShardedTensor:
    """Shards of unset values. `properties` are the fields of `TensorProperties`."""
    return ShardedTensor._filled(sharding_spec, _size(size), _properties(**properties))


def full(
    sharding_spec: ShardingSpec, size: Sequence[int], fill_value: complex, **properties: Any
) -> ShardedTensor:
    """Shards of one value. As in torch's sharded `full`, the dtype does not follow the value."""
    return ShardedTensor._filled(
        sharding_spec, _size([size]), _properties(**properties), lambda t: t.fill_(fill_value)
    )


def zeros(sharding_spec: ShardingSpec, *size: Any, **properties: Any) -> ShardedTensor:
    return full(sharding_spec, _size(size), 0, **properties)


def ones(sharding_spec: ShardingSpec, *size: Any, **properties: Any) -> ShardedTensor:
    return full(sharding_spec, _size(size), 1, **properties)


def rand(sharding_spec: ShardingSpec, *size: Any, **properties: Any) -> ShardedTensor:
    """Shards drawn from each rank's own generator, uniform on [0, 1)."""
    return ShardedTensor._filled(
        sharding_spec, _size(size), _properties(**properties), torch.Tensor.uniform_
    )


@uninterruptible
def init_from_local_shards(
    local_shards: Iterable[Shard],
    *global_size: Any,
    comm: Members | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
) -> ShardedTensor:
    """Join the shards that each rank has, if any, into one tensor. Every rank calls this."""
    operation, rank, shards = "init_from_local_shards", _world.current().rank, list(local_shards)

    def describe() -> tuple[torch.Size, list[Any]]:
        for shard in shards:
            if shard.metadata.placement.rank() != rank:
                raise ValueError(f"{named(shard.metadata)} is not placed on this rank")
            if shard.tensor.layout != torch.strided:
                raise ValueError(f"{named(shard.metadata)} has the layout {shard.tensor.layout}")
        traits = [(s.tensor.dtype, s.tensor.requires_grad, s.tensor.is_pinned()) for s in shards]
        return _size(global_size), list(zip([s.metadata for s in shards], traits, strict=True))

    with meet(operation, comm, timeout) as meeting:
        replies = meeting.share(describe)
    sizes = {size: member for member, (size, _) in replies.items()}
    if len(sizes) > 1:
        claims = ", ".join(f"rank {member} says {list(size)}" for size, member in sizes.items())
        raise ValueError(f"{operation}: the ranks disagree on the size: {claims}")
    everyone = [shard for _, described in replies.values() for shard in described]
    kinds = {traits[:2]: place for place, traits in everyone}
    if len(kinds) != 1:
        found = [f"{named(p)} is {dtype}, requires_grad={g}" for (dtype, g), p in kinds.items()]
        raise ValueError(f"{operation}: {'; '.join(found) or 'no rank has a shard'}")
    ((dtype, requires_grad),) = kinds
    pinned = all(traits[2] for _, traits in everyone)
    properties = TensorProperties(dtype, requires_grad=requires_grad, pin_memory=pinned)
    metadata = ShardedTensorMetadata(
        [place for place, _ in everyone], next(iter(sizes)), properties
    )
    return ShardedTensor._init_from_local_shards_and_global_metadata(shards, metadata)


@uninterruptible
def shard_tensor(
    tensor: torch.Tensor | None,
    sharding_spec: ShardingSpec,
    src_rank: int = 0,
    *,
    comm: Members | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
) -> ShardedTensor:
    """Scatter the tensor of `src_rank`. Every rank calls this; the others may pass None."""
    operation, rank = "shard_tensor", _world.current().rank
    made: list[ShardedTensor] = []

    def describe() -> tuple[int, Any]:
        if rank != src_rank:
            return src_rank, None
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
            raise ValueError("src_rank must pass a dense tensor")
        _moving.check_memory([tensor])
        return src_rank, (tensor.shape, tensor.dtype, tensor.requires_grad)

    def prepare() -> object:
        properties = TensorProperties(dtype, requires_grad=requires_grad)
        made.append(ShardedTensor._filled(sharding_spec, size, properties))
        return made[0]._cells()

    with meet(operation, comm, timeout) as meeting:
        replies = meeting.share(describe)
        given = sorted({source for source, _ in replies.values()})
        if len(given) > 1 or src_rank not in replies:
            problem = f"{operation}: src_rank must be one rank that takes part, not {given}"
            raise meeting.common(ValueError(problem))
        size, dtype, requires_grad = replies[src_rank][1]
        members = meeting.agree(prepare)
        whole, result = Box.whole(size), made[0]
        held = [(whole, tensor)] if rank == src_rank and tensor is not None else []
        sources = [(whole, src_rank)]
        _moving.move(meeting, members, sources, result._cells(), held, result._parts())
    return result
