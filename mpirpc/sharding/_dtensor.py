"""Translates between a DTensor's placements and boxes, in both directions.

A DTensor has a mesh of ranks, and one placement for each axis of the mesh. `Shard(dim)` cuts the
tensor along `dim` among the ranks of that axis, and `Replicate()` gives them all the same.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from mpirpc._mpi.teams import members
from mpirpc.sharding import _world
from mpirpc.sharding._boxes import Box, Shape
from mpirpc.sharding._layout import Cell, cells_in, chunk, chunked
from mpirpc.sharding._moving import Part
from mpirpc.sharding._torch_private import split_factor

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import Shard


_REMEMBERED = 1024  # a cache's size: a state has many tensors, but few distinct shapes


class Cuts(NamedTuple):
    """How a mesh cuts a tensor: its axis `axes[i]` cuts dimension `dims[i]`, in this order."""

    axes: tuple[int, ...]
    dims: tuple[int, ...]

    def replicas(self, ranks: np.ndarray) -> np.ndarray:
        """Split the mesh's ranks into smaller meshes, each of which holds the whole tensor once."""
        others = [axis for axis in range(ranks.ndim) if axis not in self.axes]
        shape = [ranks.shape[axis] for axis in self.axes]
        return ranks.transpose([*others, *self.axes]).reshape([-1, *shape])

    def box(self, size: Sequence[int], mesh: DeviceMesh) -> Box | None:
        """Return this rank's box, or None if the rank is outside the mesh."""
        coordinate = mesh.get_coordinate()
        if coordinate is None:
            return None
        return _box(self, tuple(size), mesh.shape, tuple(coordinate))


@functools.lru_cache(_REMEMBERED)
def _box(cuts: Cuts, size: Shape, mesh_shape: Shape, coordinate: Shape) -> Box:
    box = Box.whole(size)
    for axis, dim in zip(cuts.axes, cuts.dims, strict=True):
        box = chunk(box, dim, mesh_shape[axis], coordinate[axis])
    return box


def cuts_of(tensor: Any) -> Cuts:
    """Return a DTensor's cuts, or raise ValueError if its local tensors are not boxes of it."""
    return _cuts(tensor.device_mesh.shape, tensor.placements, tensor.ndim)


@functools.lru_cache(_REMEMBERED)
def _cuts(mesh_shape: Shape, placements: tuple[Any, ...], ndim: int) -> Cuts:
    plain, strided = [], []
    for axis, placement in enumerate(placements):
        if split_factor(placement):
            strided.append(axis)
        elif placement.is_shard():
            plain.append(axis)
        elif not placement.is_replicate():
            raise ValueError(
                f"a DTensor placed as {placement} does not hold final values; redistribute it first"
            )
    # Axes normally cut in their own order. A strided shard says that later axes have cut its
    # dimension first, so its axis goes after those.
    axes = plain
    for axis in reversed(strided):
        dim = placements[axis].dim
        later = [a for a in axes if a > axis and placements[a].dim == dim]
        if split_factor(placements[axis]) != math.prod(mesh_shape[a] for a in later):
            raise ValueError(f"a DTensor placed as {placements} has shards that are not boxes")
        axes.append(axis)
    return Cuts(tuple(axes), tuple(placements[axis].dim % ndim for axis in axes))


def local_parts(tensor: Any, cuts: Cuts) -> list[Part]:
    """Return this rank's part of a DTensor, in a list that is empty if it is outside the mesh."""
    box = cuts.box(tensor.shape, tensor.device_mesh)
    if box is None:
        return []
    with torch.no_grad():
        local = tensor.to_local()
    if hasattr(local, "wait"):  # it is the result of a collective that may still be running
        local = local.wait()
    if tuple(local.shape) != box.sizes and (box.volume or local.numel()):
        raise ValueError(
            f"a DTensor of size {list(tensor.shape)} placed as {tensor.placements} should hold "
            f"{box} here, but its local tensor has size {list(local.shape)}"
        )
    return [(box, local)]


def mesh_ranks(mesh: DeviceMesh) -> np.ndarray:
    """Return the mesh as an array of ranks of the job, which may differ from torch's."""
    ranks, coordinate = np.array(mesh.mesh.tolist()), mesh.get_coordinate()
    if _world.pretended.get() is not None:
        return ranks
    if coordinate is not None:
        members.check_own(int(ranks[tuple(coordinate)]), _world.current().rank)
    return np.reshape(members.in_job(ranks.ravel().tolist()), ranks.shape)


def placements_for(cells: Sequence[Cell], size: Sequence[int], mesh: DeviceMesh) -> list[Shard]:
    """Return the `Shard` placements under which the mesh's ranks would hold exactly these cells."""
    from torch.distributed.tensor import Shard

    whole, ranks = Box.whole(size), mesh_ranks(mesh)
    wanted = sorted(cell for cell in cells if cell[0].volume)
    for dims in itertools.product(range(len(size)), repeat=ranks.ndim):
        if sorted(cells_in(chunked(whole, ranks, dims), whole)) == wanted:
            return [Shard(dim) for dim in dims]
    raise ValueError(
        f"no DTensor on the mesh {ranks.tolist()} has these shards: it cuts as torch.chunk does, "
        "one chunk for each rank in order. Reshard to such a ChunkShardingSpec first."
    )
