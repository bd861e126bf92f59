"""Turns the nodes that `plan.trees` makes back into the tree of a saved state.

Sparse COO tensors are here too, since they exist only at the level of that tree. One is stored as a
dict of dense tensors, with a mark that holds its shape, and an entry for each holder's range of
rows.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import torch

from mpirpc._state._torch_private import sparse_parts
from mpirpc._state.plan import Stored
from mpirpc._state.source import Saved, SavedPerRank, SavedSparse, SavedTensor, SavedValue, Source
from mpirpc._state.tensors import ARRAY_DTYPES, Chunks
from mpirpc._state.values import SPARSE_MARK, Path, decode, nested
from mpirpc.errors import DamagedCheckpointError


def _in_node(encoded: Any, path: Path) -> SavedValue:
    value = decode(encoded, len(path))
    return SavedValue(lambda: value)


def tree_of(
    source: Source,
    node: Any,
    tensors: Mapping[str, Stored],
    value_at: Callable[[Any, Path], SavedValue] = _in_node,
    replaced: Mapping[Path, Saved] | None = None,
) -> Saved:
    """Return the tree of a node, with the leaves in `replaced` at their paths.

    `value_at` makes the leaf of a plain value, from what its node holds and from its path.
    """

    def build(node: Any, path: Path) -> Saved:
        if replaced and path in replaced:
            return replaced[path]
        ((kind, body),) = node.items()
        if kind == "dict":
            pairs = {
                (key := decode(encoded)): build(child, (*path, key))
                for encoded, child in nested(body, len(path))
            }
            return _sparse_from_dict(source, pairs) if SPARSE_MARK in pairs else pairs
        if kind in ("list", "tuple"):
            items = [build(child, (*path, at)) for at, child in enumerate(nested(body, len(path)))]
            return items if kind == "list" else tuple(items)
        if kind in ("tensor", "array"):
            if kind == "array" and tensors[body].dtype not in ARRAY_DTYPES:
                raise ValueError(f"NumPy has no {tensors[body].dtype}")
            return SavedTensor(tensors[body], is_array=kind == "array")
        if kind == "per_rank":
            return SavedPerRank(str(body))
        return value_at(node["value"], path)

    return build(node, ())


def is_sparse(value: object) -> bool:
    if isinstance(value, Chunks):
        value = value.tensors[0]
    return isinstance(value, torch.Tensor) and value.layout is torch.sparse_coo


def sparse_as_dict(value: Any) -> dict[str, Any]:
    pieces: Iterable[tuple[slice, torch.Tensor]] = [(slice(0, sum(value.shape[:1])), value)]
    if isinstance(value, Chunks):
        pieces = zip(value.rows, value.tensors, strict=True)
    stored: dict[str, Any] = {SPARSE_MARK: list(value.shape)}
    for rows, tensor in pieces:
        indices, values = sparse_parts(tensor.detach())
        stored[f"{rows.start}:{rows.stop}"] = {
            "indices": _shifted(indices, rows.start),
            "values": values,
            "is_coalesced": tensor.is_coalesced(),
        }
    return stored


def _sparse_from_dict(source: Source, stored: Mapping[Hashable, Saved]) -> SavedSparse:
    """Malformed input raises a built-in error, which the caller reports as damage."""

    def later(leaf: Any) -> Callable[[], Any]:
        if isinstance(leaf, SavedTensor):
            return lambda: source.whole(leaf.stored)
        if not isinstance(leaf, SavedValue):
            raise TypeError("expected a part of a sparse tensor")
        return leaf.get

    shape, pieces = torch.Size(later(stored[SPARSE_MARK])()), {}
    for key in stored.keys() - {SPARSE_MARK}:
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
