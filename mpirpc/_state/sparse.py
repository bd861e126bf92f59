"""Sparse COO tensors, which are stored as a marked dict of dense ones.

The dict has the shape, and a piece for each holder's range of rows.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import torch

from mpirpc._state._torch_private import sparse_parts
from mpirpc._state.source import Saved, SavedSparse, SavedTensor, SavedValue, Source
from mpirpc._state.tensors import Chunks
from mpirpc.errors import DamagedCheckpointError

MARK = "mpirpc.sparse_coo"


def is_sparse(value: object) -> bool:
    if isinstance(value, Chunks):
        value = value.tensors[0]
    return isinstance(value, torch.Tensor) and value.layout is torch.sparse_coo


def as_dict(value: Any) -> dict[str, Any]:
    pieces: Iterable[tuple[slice, torch.Tensor]] = [(slice(0, sum(value.shape[:1])), value)]
    if isinstance(value, Chunks):
        pieces = zip(value.rows, value.tensors, strict=True)
    stored: dict[str, Any] = {MARK: list(value.shape)}
    for rows, tensor in pieces:
        indices, values = sparse_parts(tensor.detach())
        stored[f"{rows.start}:{rows.stop}"] = {
            "indices": _shifted(indices, rows.start),
            "values": values,
            "is_coalesced": tensor.is_coalesced(),
        }
    return stored


def from_dict(source: Source, stored: Mapping[Hashable, Saved]) -> SavedSparse:
    """Bad input raises one of the errors that `parsing` expects."""

    def later(leaf: Any) -> Callable[[], Any]:
        if isinstance(leaf, SavedTensor):
            return lambda: source.whole(leaf.stored)
        if not isinstance(leaf, SavedValue):
            raise TypeError("expected a part of a sparse tensor")
        return leaf.get

    shape, pieces = torch.Size(later(stored[MARK])()), {}
    for key in stored.keys() - {MARK}:
        start, stop = map(int, str(key).split(":"))
        piece: Any = stored[key]
        pieces[start, stop] = [later(piece[name]) for name in ("indices", "values", "is_coalesced")]

    def read(rows: slice | None = None) -> torch.Tensor:
        wanted = [
            [get() for get in piece]
            for (start, stop), piece in sorted(pieces.items())
            if rows is None or (start < rows.stop and rows.start < stop)
        ]
        try:
            indices, values, flags = zip(*wanted, strict=True)
            parts = torch.cat(indices, 1), torch.cat(values)
            whole = torch.sparse_coo_tensor(
                *parts, shape, check_invariants=True, is_coalesced=all(flags)
            )
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            raise DamagedCheckpointError(
                f"{source.path} has a bad sparse tensor: {error}"
            ) from None
        return whole if rows is None else rows_of(whole, rows)

    return SavedSparse(read, tuple(shape), read)


def rows_of(tensor: torch.Tensor, rows: slice) -> torch.Tensor:
    return tensor.narrow_copy(0, rows.start, rows.stop - rows.start)


def _shifted(indices: torch.Tensor, rows: int) -> torch.Tensor:
    return torch.cat([indices[:1] + rows, indices[1:]]) if rows else indices
