"""Tells whether a state still holds what a subscriber last put into it.

A pull fetches nothing if there is no newer version, and returns the version that the state holds.
That is true only of the memory that was filled. The state may be another one, or may have got new
memory from `to_empty`, or may have been written since. Comparing all its values at every poll would
cost as much as a pull, so `imprint` describes its memory instead.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from mpirpc._memory import views
from mpirpc._state import modules, tensors
from mpirpc._state.in_use import count_of_writes, gathered_parameters
from mpirpc._state.values import Path, check_depth, encode, to_json
from mpirpc.errors import CheckpointError
from mpirpc.sharding.internal import is_dtensor

_SAMPLED = 64  # elements of the largest tensor


def imprint(state: object) -> list[Hashable]:
    """Return a list that is equal to an earlier one if the state has the same, unchanged memory."""
    parts: list[torch.Tensor] = []
    found = list(_describe(state, (), parts))
    # An engine that sleeps can free its memory and get it back at the same address, which leaves no
    # trace but the values. It frees all its weights together, so a few values are enough.
    usable = [part for part in parts if not (part.is_meta or views.is_freed(part))]
    if (largest := max(usable, key=torch.numel, default=None)) is not None and largest.numel():
        index = np.linspace(0, largest.numel() - 1, _SAMPLED).astype(np.int64)
        corners = np.unravel_index(index, largest.shape) if largest.dim() else ()
        sample = largest.detach()[tuple(torch.from_numpy(each) for each in corners)]
        found.append(b"".join(map(bytes, tensors.pieces_of(sample.cpu(), 1 << 20))))
    return found


def _describe(value: Any, path: Path, parts: list[torch.Tensor]) -> Iterator[Hashable]:
    """Also add to `parts` the dense local tensors that are not a module's buffers."""
    check_depth(path)
    if isinstance(value, torch.nn.Module):
        # Not through `state_dict`, which would make FSDP2 reshard under a forward on another
        # thread.
        sharded = {id(each.copy): each.sharded for each in gathered_parameters()}
        yield weakref.ref(value)
        for tensor in modules.stored_tensors_in(value):
            is_buffer = not isinstance(tensor, torch.nn.Parameter)
            yield from _memory(sharded.get(id(tensor), tensor), None if is_buffer else parts)
    elif isinstance(value, np.ndarray):
        yield path, id(value), xxhash.xxh3_64_digest(np.ascontiguousarray(value).tobytes())
    elif isinstance(value, tensors.Region):
        yield path, value.offsets, value.size, *_memory(value.tensor, parts)
    elif tensors.is_tensor(value):
        yield path, *_memory(value, None if path and modules.is_statistic(path[-1]) else parts)
    elif isinstance(value, Mapping | list | tuple):
        for key, child in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _describe(child, (*path, key), parts)
    else:
        try:
            yield path, to_json(encode(value, path))
        except CheckpointError:  # an object with its own `load_state_dict`
            yield path, _Identity(value)


def _memory(value: Any, parts: list[torch.Tensor] | None) -> Iterator[Hashable]:
    """`parts` is None for a buffer, whose values a forward pass may change."""
    if torch.nn.parameter.is_lazy(value):
        return
    with torch.no_grad():
        if is_dtensor(value):
            yield count_of_writes(value) if parts is not None else 0
            local = [value.to_local()]
        elif tensors.is_sharded(value):
            local = [shard.tensor for shard in value.local_shards()]
        else:
            local = [value]
    for part in local:
        if part.layout is torch.strided and type(part).__torch_dispatch__ is _PLAIN_DISPATCH:
            yield weakref.ref(part.untyped_storage()), part.data_ptr(), part.shape, part.stride()
            if parts is not None:
                yield part.dtype, count_of_writes(part)
                parts.append(part)


_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__


class _Identity:
    """Keeps an object alive, so that no other object can have its id."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other._value is self._value

    def __hash__(self) -> int:
        return id(self._value)
