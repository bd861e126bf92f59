"""The functions that make a ShardedTensor.

Most only allocate this rank's shards. `init_from_local_shards` and `shard_tensor` are collective.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from mpirpc._mpi.teams.team import DEFAULT_TIMEOUT
from mpirpc._process.interrupts import uninterruptible
from mpirpc.sharding import _gradients, _moving, _world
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
    """Return a size that was given either as numbers or as one sequence of them."""
    packed = len(size) == 1 and isinstance(size[0], Sequence)
    return torch.Size(whole_numbers(size[0] if packed else size, "sizes"))


def _properties(dtype: torch.dtype | None = None, **others: Any) -> TensorProperties:
    return TensorProperties(dtype or torch.get_default_dtype(), **others)


def empty(sharding_spec: ShardingSpec, *size: Any, **properties: Any) -> ShardedTensor:
    """Return a sharded tensor with unset values. It does not communicate.

    Args:
        sharding_spec: How to cut the tensor.
        *size: The shape of the whole, as numbers or as one sequence.
        **properties: The fields of `TensorProperties`.

    Raises:
        ValueError: The spec does not suit the size or the job, or the layout is not `strided`.
        TypeError: The spec is not one of `mpirpc.sharding`, or a property is unknown.
    """
    return ShardedTensor._filled(sharding_spec, _size(size), _properties(**properties))


def full(
    sharding_spec: ShardingSpec, size: Sequence[int], fill_value: complex, **properties: Any
) -> ShardedTensor:
    """Return a sharded tensor that is filled with one value. It does not communicate.

    Args:
        sharding_spec, **properties: As in `empty`.
        size: The shape of the whole.
        fill_value: As in torch's sharded `full`, the dtype does not follow it.

    Raises:
        ValueError, TypeError: As in `empty`.
    """
    return ShardedTensor._filled(
        sharding_spec, _size([size]), _properties(**properties), lambda t: t.fill_(fill_value)
    )


def zeros(sharding_spec: ShardingSpec, *size: Any, **properties: Any) -> ShardedTensor:
    """Return a sharded tensor that is filled with 0. It does not communicate.

    Args:
        sharding_spec, *size, **properties: As in `empty`.

    Raises:
        ValueError, TypeError: As in `empty`.
    """
    return full(sharding_spec, _size(size), 0, **properties)


def ones(sharding_spec: ShardingSpec, *size: Any, **properties: Any) -> ShardedTensor:
    """Return a sharded tensor that is filled with 1. It does not communicate.

    Args:
        sharding_spec, *size, **properties: As in `empty`.

    Raises:
        ValueError, TypeError: As in `empty`.
    """
    return full(sharding_spec, _size(size), 1, **properties)


def rand(sharding_spec: ShardingSpec, *size: Any, **properties: Any) -> ShardedTensor:
    """Return a sharded tensor that is uniform on [0, 1). It does not communicate.

    The values follow torch's default generator for the CPU. Shards differ from each other even if
    every rank has the same seed, and all ranks' generators advance alike, by one draw.

    Args:
        sharding_spec, *size, **properties: As in `empty`.

    Raises:
        ValueError, TypeError: As in `empty`.
    """
    rank, ranks = _world.current()
    # The seeds are consecutive and not hashed, since the CPU's generator keeps only 32 bits of one.
    seeds = itertools.count(int(torch.randint(2**62, (), device="cpu")) + rank, ranks)

    def fill(shard: torch.Tensor) -> None:
        if not shard.is_meta:
            shard.uniform_(generator=torch.Generator(shard.device).manual_seed(next(seeds)))

    return ShardedTensor._filled(sharding_spec, _size(size), _properties(**properties), fill)


@uninterruptible
def init_from_local_shards(
    local_shards: Iterable[Shard],
    *global_size: Any,
    comm: Members | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
) -> ShardedTensor:
    """Return a sharded tensor made of the ranks' own shards. Every rank of `comm` calls this.

    Args:
        local_shards: This rank's, if any. They are not copied.
        *global_size: The shape of the whole, as numbers or as one sequence.
        comm, timeout: As in `ShardedTensor.gather`.

    Raises:
        ValueError: The shards overlap, leave a gap, differ in dtype or `requires_grad`, or are
            placed on another rank; or the ranks disagree on the size.
        MpirpcError: As in `ShardedTensor.gather`.
    """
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
    """Scatter one rank's tensor. Every rank of `comm` calls this.

    Args:
        tensor: A dense tensor on `src_rank`. The others may pass None.
        sharding_spec: How to cut it.
        src_rank: A rank of the job.
        comm, timeout: As in `ShardedTensor.gather`.

    Returns:
        The sharded tensor, whose shards are copies. Those of a leaf are new leaves, which can be
        trained. If `tensor` was computed, a backward pass that reaches them raises.

    Raises:
        ValueError, MpirpcError: As in `ShardedTensor.gather`.
    """
    operation, rank = "shard_tensor", _world.current().rank
    made: list[ShardedTensor] = []

    def describe() -> tuple[int, Any]:
        if rank != src_rank:
            return src_rank, None
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
            raise ValueError("src_rank must pass a dense tensor")
        _moving.check_memory([tensor])
        return src_rank, (tensor.shape, tensor.dtype, tensor.requires_grad, tensor.is_leaf)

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
        size, dtype, requires_grad, is_leaf = replies[src_rank][1]
        members = meeting.agree(prepare)
        whole, result = Box.whole(size), made[0]
        held = [(whole, tensor)] if rank == src_rank and tensor is not None else []
        sources = [(whole, src_rank)]
        _moving.move(meeting, members, sources, result._cells(), held, result._parts())
    originals, shards = [original for _, original in held], result._tensors()
    if is_leaf:
        result._history = _gradients.follow([_gradients.Copies(operation, originals)], shards)
    else:
        _gradients.refuse_backward(operation, shards, originals)
    return result
