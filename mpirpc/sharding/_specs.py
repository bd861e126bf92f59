"""Specs: the ways to cut a tensor into shards."""

from __future__ import annotations

import abc
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from mpirpc._public import exported_by
from mpirpc.sharding._boxes import Box
from mpirpc.sharding._layout import Layout, chunk, chunked, layout_of
from mpirpc.sharding._metadata import (
    Placement,
    ShardedTensorMetadata,
    ShardMetadata,
    TensorProperties,
    box_of,
    check_cover,
    check_disjoint,
    named,
)
from mpirpc.sharding._world import World


@exported_by("mpirpc.sharding")
class ShardingSpec(abc.ABC):
    """The base of `ChunkShardingSpec` and `EnumerableShardingSpec`."""

    @abc.abstractmethod
    def _shards(self, size: Sequence[int]) -> list[ShardMetadata]:
        """Return every shard of a tensor of this size."""

    def build_metadata(
        self, tensor_sizes: Sequence[int], tensor_properties: TensorProperties
    ) -> ShardedTensorMetadata:
        """Return the description of every rank's shards, for a tensor that is cut this way.

        Args:
            tensor_sizes: The shape of the whole.
            tensor_properties: What its shards have in common.

        Raises:
            ValueError: The spec does not suit that shape.
        """
        shards = self._shards(tensor_sizes)
        return ShardedTensorMetadata(shards, torch.Size(tensor_sizes), tensor_properties)

    def _local(self, size: Sequence[int], world: World) -> list[ShardMetadata]:
        """Return this rank's shards, after checking that the spec suits the size and the job."""
        shards = self._shards(size)
        for shard in shards:
            if shard.placement.rank() >= world.size:
                raise ValueError(
                    f"{named(shard)} is outside the job, whose ranks are 0 to {world.size - 1}"
                )
        return [shard for shard in shards if shard.placement.rank() == world.rank]

    def _layout(self, size: Sequence[int], ranks: int) -> Layout:
        cells = ((box_of(shard), shard.placement.rank()) for shard in self._shards(size))
        return layout_of(cells, ranks)


@exported_by("mpirpc.sharding")
@dataclass(init=False)
class ChunkShardingSpec(ShardingSpec):
    """Cuts as `torch.chunk` does, one chunk for each placement in turn.

    Args:
        dim: The dimension to cut along.
        placements: Such as "rank:1/cpu". Those left over get empty shards.

    Raises:
        ValueError: There is no placement, or one is malformed.
    """

    dim: int
    placements: tuple[Placement, ...]

    def __init__(self, dim: int, placements: Iterable[str]) -> None:
        self.dim = operator.index(dim)
        self.placements = tuple(map(Placement, placements))
        if not self.placements:
            raise ValueError("a ChunkShardingSpec needs at least one placement")
        # With this array, building and planning a tensor needs no Python loop over all ranks.
        self._ranks = np.array([placement.rank() for placement in self.placements])
        self._distinct = len(np.unique(self._ranks)) == len(self._ranks)

    def _dim(self, size: Sequence[int]) -> int:
        if not -len(size) <= self.dim < len(size):
            raise ValueError(f"Invalid sharding dim: {self.dim}, for a tensor of size {list(size)}")
        return self.dim % len(size)

    def _chunks(self, size: Sequence[int], numbers: Iterable[int]) -> list[ShardMetadata]:
        whole, dim, chunks = Box.whole(size), self._dim(size), len(self.placements)
        return [ShardMetadata(*chunk(whole, dim, chunks, n), self.placements[n]) for n in numbers]

    def _shards(self, size: Sequence[int]) -> list[ShardMetadata]:
        return self._chunks(size, range(len(self.placements)))

    def _local(self, size: Sequence[int], world: World) -> list[ShardMetadata]:
        if self._ranks.max() >= world.size:
            return super()._local(size, world)
        return self._chunks(size, np.flatnonzero(self._ranks == world.rank).tolist())

    def _layout(self, size: Sequence[int], ranks: int) -> Layout:
        if not self._distinct:
            return super()._layout(size, ranks)
        return chunked(Box.whole(size), self._ranks, [self._dim(size)])


@exported_by("mpirpc.sharding")
@dataclass(init=False)
class EnumerableShardingSpec(ShardingSpec):
    """Lists every shard.

    Args:
        shards: They may have any sizes, and a rank may have several or none.

    Raises:
        ValueError: There is none, or two overlap or differ in their number of dimensions.
    """

    shards: tuple[ShardMetadata, ...]

    def __init__(self, shards: Iterable[ShardMetadata]) -> None:
        self.shards = tuple(shards)
        if not self.shards:
            raise ValueError("Empty shard list provided: a spec needs at least one shard")
        check_disjoint(self.shards)

    def _shards(self, size: Sequence[int]) -> list[ShardMetadata]:
        check_cover(self.shards, size)
        return list(self.shards)
