"""Tensors that are not in a file, but can be made from some that are, such as fused experts.

A library describes such a conversion as code that takes real tensors. Running that code on every
rank would read whole tensors where a rank wants one shard. So `derive` first runs it on `_Mosaic`s,
which hold no data, and only track where each box of the result lies in the files. That works for
concatenating, stacking, splitting and transposing. If the code does anything else, it runs on real
tensors when its result is read, one conversion at a time.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from mpirpc._memory.views import DTYPES, dtype_name
from mpirpc._state.plan import Stored
from mpirpc._state.source import Read, Source
from mpirpc._state.tensors import convert
from mpirpc.sharding.internal import Box, Shape, Tiling

Conversion = Callable[[list[Any]], dict[str, Any]]  # from input tensors to named results


def derive(source: Source, inputs: Sequence[Stored], conversion: Conversion) -> dict[str, Stored]:
    """Return the results of a conversion as tensors that `source` can read like any other."""
    try:
        mosaics = conversion(list(map(_Mosaic.of, inputs)))
        return {name: mosaic.as_stored(source, name) for name, mosaic in mosaics.items()}
    except (AttributeError, TypeError):  # it needs more of a tensor than a mosaic has
        pass
    on_meta = [torch.empty(it.shape, dtype=DTYPES[it.dtype], device="meta") for it in inputs]
    number, results = source.add_file(_ComputedFile(source, inputs, conversion)), {}
    for name, result in conversion(on_meta).items():
        whole = Box.whole(result.shape)
        layout = (Tiling(whole, number),) if whole.volume else ()
        results[name] = Stored(name, dtype_name(result.dtype), whole.sizes, layout)
    return results


class _Tile(NamedTuple):
    """One box of a mosaic, which is a box of a stored tensor."""

    box: Box  # in the mosaic
    stored: Stored
    corner: Shape  # where the box starts in the stored tensor
    dims: tuple[int | None, ...]  # each dimension's number in the stored tensor; None if it is new

    def cut_to(self, box: Box) -> _Tile:
        """Return the tile for a box that lies inside this one."""
        corner = list(self.corner)
        for dim, offset in zip(self.dims, box.within(self.box).offsets, strict=True):
            if dim is not None:
                corner[dim] += offset
        return self._replace(box=box, corner=tuple(corner))

    def moved(self, dim: int, distance: int) -> _Tile:
        offset, size = self.box.offsets[dim], self.box.sizes[dim]
        return self._replace(box=self.box.along(dim, offset + distance, size))


class _Mosaic:
    """Stands in for a tensor in those of torch's functions that only move boxes around."""

    def __init__(self, shape: Sequence[int], dtype: str, tiles: list[_Tile]) -> None:
        self.shape, self.ndim = torch.Size(shape), len(shape)
        self._dtype, self._tiles = dtype, tiles

    @classmethod
    def of(cls, stored: Stored) -> _Mosaic:
        whole = Box.whole(stored.shape)
        tile = _Tile(whole, stored, whole.offsets, tuple(range(len(stored.shape))))
        return cls(stored.shape, stored.dtype, [tile])

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return getattr(cls, function.__name__)(*args, **(kwargs or {}))

    def as_stored(self, source: Source, name: str) -> Stored:
        tiles = (tile for tile in self._tiles if tile.box.volume)
        layout = tuple(Tiling(t.box, source.add_file(_TileFile(source, t))) for t in tiles)
        return Stored(name, self._dtype, tuple(self.shape), layout)

    def contiguous(self) -> _Mosaic:
        return self

    def narrow(self, dim: int, start: int, length: int) -> _Mosaic:
        dim %= self.ndim
        wanted = Box.whole(self.shape).along(dim, start, length)
        common = ((tile, tile.box.overlap(wanted)) for tile in self._tiles)
        tiles = [tile.cut_to(box).moved(dim, -start) for tile, box in common if box]
        return _Mosaic(wanted.sizes, self._dtype, tiles)

    def split(self, sizes: Sequence[int], dim: int = 0) -> list[_Mosaic]:
        if sum(sizes) != self.shape[dim]:
            raise ValueError(f"{list(self.shape)} cannot be split into parts of {list(sizes)}")
        starts = itertools.accumulate(sizes, initial=0)
        return [self.narrow(dim, *part) for part in zip(starts, sizes, strict=False)]

    def chunk(self, chunks: int, dim: int = 0) -> list[_Mosaic]:
        parts = torch.empty(self.shape, device="meta").chunk(chunks, dim)
        return self.split([part.shape[dim] for part in parts], dim)

    def transpose(self, dim0: int, dim1: int) -> _Mosaic:
        order: list[int | None] = list(range(self.ndim))
        order[dim0], order[dim1] = order[dim1], order[dim0]
        return self._with_dims(order)

    def unsqueeze(self, dim: int) -> _Mosaic:
        order: list[int | None] = list(range(self.ndim))
        order.insert(dim % (self.ndim + 1), None)
        return self._with_dims(order)

    def _with_dims(self, order: Sequence[int | None]) -> _Mosaic:
        """Return a mosaic with these of its dimensions, where None is a new one of size 1."""

        def pick(values: Sequence[Any], new: Any) -> tuple[Any, ...]:
            return tuple(new if dim is None else values[dim] for dim in order)

        tiles = [
            t._replace(
                box=Box(pick(t.box.offsets, 0), pick(t.box.sizes, 1)), dims=pick(t.dims, None)
            )
            for t in self._tiles
        ]
        return _Mosaic(pick(self.shape, 1), self._dtype, tiles)

    @staticmethod
    def cat(parts: Sequence[_Mosaic], dim: int = 0) -> _Mosaic:
        dim %= parts[0].ndim
        if len({(*part.shape[:dim], *part.shape[dim + 1 :]) for part in parts}) > 1:
            raise ValueError(f"the shapes {[list(part.shape) for part in parts]} do not fit")
        tiles, end = [], 0
        for part in parts:
            tiles += [tile.moved(dim, end) for tile in part._tiles]
            end += part.shape[dim]
        return _Mosaic(Box.whole(parts[0].shape).along(dim, 0, end).sizes, parts[0]._dtype, tiles)

    @staticmethod
    def stack(parts: Sequence[_Mosaic], dim: int = 0) -> _Mosaic:
        return _Mosaic.cat([part.unsqueeze(dim) for part in parts], dim)


class _DerivedFile:
    """A `File` whose cells come from the stored tensors `inputs`."""

    def __init__(self, source: Source, inputs: Sequence[Stored]) -> None:
        self._source, self._inputs = source, inputs

    def close(self) -> None:
        pass

    def check(self, name: str, dtype: str, cell: Box) -> None:
        """Nothing is left to check: the source checked its tensors when it was opened."""

    def scan(self, name: str) -> Iterator[int]:
        return iter(())


class _TileFile(_DerivedFile):
    def __init__(self, source: Source, tile: _Tile) -> None:
        super().__init__(source, [tile.stored])
        self._tile = tile

    def read(self, name: str, dtype: str, cell: Box, region: Box, into: torch.Tensor) -> bool:
        tile = self._tile.cut_to(region)
        into = into[tuple(0 if dim is None else slice(None) for dim in tile.dims)]
        kept = [dim for dim in tile.dims if dim is not None]
        into = into.permute([kept.index(dim) for dim in range(len(kept))])
        read = Read(tile.stored, Box(tile.corner, tuple(into.shape)), into)
        return not self._source.fill(self._source.locate([read]))


class _ComputedFile(_DerivedFile):
    """Keeps its results from the first read until it is closed, after a rank's last read of it."""

    def __init__(self, source: Source, inputs: Sequence[Stored], conversion: Conversion) -> None:
        super().__init__(source, inputs)
        self._conversion = conversion
        self._results: dict[str, torch.Tensor] = {}

    def close(self) -> None:
        self._results = {}

    def read(self, name: str, dtype: str, cell: Box, region: Box, into: torch.Tensor) -> bool:
        if not self._results:
            self._results = self._conversion(list(map(self._source.whole, self._inputs)))
        return convert(into, region.view(self._results[name], cell))
