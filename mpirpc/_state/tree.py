"""Turns the nodes that `plan.trees` makes back into the tree of a saved state."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from mpirpc._state import sparse
from mpirpc._state.plan import Stored
from mpirpc._state.source import Saved, SavedPerRank, SavedTensor, SavedValue, Source
from mpirpc._state.tensors import ARRAY_DTYPES
from mpirpc._state.values import Path, decode, nested


def _in_node(encoded: Any, path: Path) -> SavedValue:
    value = decode(encoded, len(path))
    return SavedValue(lambda: value)


def tree_of(
    source: Source,
    node: Any,
    tensors: Mapping[str, Stored],
    value_at: Callable[[Any, Path], SavedValue] = _in_node,
    path: Path = (),
) -> Saved:
    """`value_at` makes the leaf of a plain value, from what its node holds and its place."""
    ((kind, body),) = node.items()
    if kind == "dict":
        pairs = {
            (key := decode(encoded)): tree_of(source, child, tensors, value_at, (*path, key))
            for encoded, child in nested(body, len(path))
        }
        return sparse.from_dict(source, pairs) if sparse.MARK in pairs else pairs
    if kind in ("list", "tuple"):
        items = [
            tree_of(source, child, tensors, value_at, (*path, at))
            for at, child in enumerate(nested(body, len(path)))
        ]
        return items if kind == "list" else tuple(items)
    if kind in ("tensor", "array"):
        if kind == "array" and tensors[body].dtype not in ARRAY_DTYPES:
            raise ValueError(f"NumPy has no {tensors[body].dtype}")
        return SavedTensor(tensors[body], is_array=kind == "array")
    if kind == "per_rank":
        return SavedPerRank(str(body))
    return value_at(node["value"], path)
