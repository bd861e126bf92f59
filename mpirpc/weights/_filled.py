"""Tells whether a state still holds what a subscriber last put into it.

A pull fetches nothing if there is no newer version, and returns the version that the state holds.
That is true only of the memory that was filled. The state may be another one, or may have got new
memory from `to_empty`, or may have been written since. Comparing all its values at every poll would
cost as much as a pull, so `imprint` describes its memory instead, with a few values of each tensor.
The values show what leaves no other trace: a write through `.data`, or memory that an engine has
freed and got back at the same address.
"""

from __future__ import annotations

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash

import mpirpc
from mpirpc import RRef
from mpirpc._memory import views
from mpirpc._state import gc_pause, modules, remote, tensors
from mpirpc._state.in_use import count_of_writes, gathered_parameters
from mpirpc._state.stateful import as_stateful
from mpirpc._state.values import Path, check_depth, encode, to_json
from mpirpc.errors import CheckpointError
from mpirpc.rpc.internal import wait_for_all
from mpirpc.sharding.internal import is_dtensor

_Refer = Callable[[Any], Hashable]  # gives what stands for a module or a storage in an imprint

_SAMPLED = 16  # bytes of each tensor on the CPU, or elements of one on a GPU


def imprint(state: object, timeout: float, refer: _Refer = weakref.ref) -> list[Hashable]:
    """Return a list that is equal to an earlier one if the state has the same, unchanged memory."""
    imprinter = _Imprinter(refer)
    with gc_pause.paused():
        found = list(imprinter.describe(state, (), is_stable=True))
    calls = [
        mpirpc.rpc_async(rref.owner(), _digest, (rref, timeout), timeout=timeout)
        for rref in imprinter.remote_parts
    ]
    for samples in imprinter.on_devices.values():  # one copy to the host for each kind
        on_host = torch.cat(samples).cpu()
        found.append(bytes(views.bytes_of(on_host)))
    return [*found, *wait_for_all(calls)]


def _digest(rref: RRef[Any], timeout: float) -> bytes:
    """On an owner: return the imprint of a remote module, in a form that can be sent."""
    return xxhash.xxh3_128_digest(repr(imprint(rref.local_value(), timeout, id)).encode())


class _Imprinter:
    def __init__(self, refer: _Refer) -> None:
        self._refer = refer
        self.remote_parts: list[RRef[Any]] = []
        self.on_devices: dict[Hashable, list[torch.Tensor]] = defaultdict(list)  # samples

    def describe(self, value: Any, path: Path, is_stable: bool) -> Iterator[Hashable]:
        """`is_stable` is False in an object's state dict, whose tensors may be new each time."""
        check_depth(path)
        if isinstance(value, torch.nn.Module):
            yield from self._module(value)
        elif isinstance(value, np.ndarray):
            yield path, is_stable and id(value), xxhash.xxh3_64_digest(value.tobytes())
        elif isinstance(value, tensors.Region):
            yield path, value.offsets, value.size, *self._tensor(value.tensor, is_stable)
        elif tensors.is_tensor(value):
            if not (path and modules.is_statistic(path[-1])):
                yield path, *self._tensor(value, is_stable)
        elif isinstance(value, Mapping | list | tuple):
            for key, child in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from self.describe(child, (*path, key), is_stable)
        elif (stateful := as_stateful(value)) is not None:
            yield path, is_stable and _Identity(value)
            yield from self.describe(stateful.state_dict(), path, is_stable=False)
        else:
            with contextlib.suppress(CheckpointError):  # the match will refuse such a value
                yield path, to_json(encode(value, path))

    def _module(self, module: torch.nn.Module) -> Iterator[Hashable]:
        """Avoid `state_dict`, which would make FSDP2 reshard under a forward on another thread."""
        sharded = {id(each.copy): each.sharded for each in gathered_parameters()}
        layers: list[Any] = modules.modules_in(module)
        statistics = {  # a forward pass in training mode changes these
            id(buffer)
            for layer in layers
            for name, buffer in modules.own_buffers(layer).items()
            if modules.is_statistic(name)
        }
        yield self._refer(module)
        for tensor in modules.stored_tensors_in(module):
            if id(tensor) not in statistics:
                yield from self._tensor(sharded.get(id(tensor), tensor), is_stable=True)
        for layer in filter(remote.has_parts, layers):
            self.remote_parts += layer.__remote_parts__()

    def _tensor(self, value: Any, is_stable: bool) -> Iterator[Hashable]:
        if torch.nn.parameter.is_lazy(value):
            return
        with torch.no_grad():
            if is_dtensor(value):
                yield is_stable and count_of_writes(value)
                local = [value.to_local()]
            elif tensors.is_sharded(value):
                local = [shard.tensor for shard in value.local_shards()]
            else:
                local = [value]
        for part in local:
            if part.layout is torch.strided and type(part).__torch_dispatch__ is _PLAIN_DISPATCH:
                yield part.dtype, part.shape, self._sample(part)
                if is_stable:
                    storage = self._refer(part.untyped_storage())
                    yield storage, part.data_ptr(), part.stride(), count_of_writes(part)

    def _sample(self, part: torch.Tensor) -> bytes:
        """Return a few of a tensor's bytes. Those of a GPU's tensor go to `on_devices` instead."""
        if part.is_meta or part.is_quantized or views.is_freed(part) or not part.numel():
            return b""
        if part.is_cpu and part.is_contiguous():
            stride = part.nbytes // _SAMPLED | 1  # odd, so that it meets every byte of an element
            return views.bytes_of(part)[::stride].tobytes()
        per_dim = _SAMPLED if part.dim() == 1 else 4
        sample = part.detach()[tuple(slice(None, None, -(-n // per_dim)) for n in part.shape)]
        self.on_devices[part.device, part.dtype].append(sample.flatten())
        return b""


_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__


class _Identity:
    """Keeps an object alive, so that no other object can have its id."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other._value is self._value

    def __hash__(self) -> int:
        return id(self._value)
