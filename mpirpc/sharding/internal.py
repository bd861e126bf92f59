"""All that the other packages of mpirpc may use of sharding, beside its public names."""

from mpirpc._mpi.teams.members import Members, in_job
from mpirpc.sharding._boxes import Box, Shape, boxes_between, span, tile_exactly
from mpirpc.sharding._dtensor import cuts_of, local_parts, mesh_ranks
from mpirpc.sharding._layout import (
    Cell,
    Layout,
    Repeat,
    Tiling,
    cells_in,
    chunk,
    chunked,
    layout_of,
)
from mpirpc.sharding._metadata import box_of
from mpirpc.sharding._moving import Part
from mpirpc.sharding._tensor import ShardedTensor
from mpirpc.sharding._torch_private import is_dtensor, is_torch_sharded
from mpirpc.sharding._world import World, open_team
from mpirpc.sharding._world import current as current_world
from mpirpc.sharding._world import pretended as pretended_world

__all__ = [
    "Box",
    "Cell",
    "Layout",
    "Members",
    "Part",
    "Repeat",
    "Shape",
    "Tiling",
    "World",
    "box_of",
    "boxes_between",
    "cells_in",
    "chunk",
    "chunked",
    "current_world",
    "cuts_of",
    "in_job",
    "is_dtensor",
    "is_torch_sharded",
    "layout_of",
    "local_parts",
    "mesh_ranks",
    "open_team",
    "pretended_world",
    "sharded_layout",
    "span",
    "tile_exactly",
]


def sharded_layout(tensor: ShardedTensor) -> Layout:
    """Return which rank holds each box of the tensor."""
    return tensor._layout()
