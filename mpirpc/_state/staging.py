"""Copies of a state's tensors on the host, so that the state may change while they are used."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

import torch

from mpirpc.sharding.internal import Part

_Buffers = dict[Hashable, list[torch.Tensor]]

_idle_buffers: dict[Hashable, _Buffers] = {}  # a pool for each user


class Staging:
    """Copies in the buffers that the same `user` gave back last, where those fit."""

    def __init__(self, user: Hashable) -> None:
        self._user = user
        self._used: _Buffers = {}

    def copy(self, part_lists: Iterable[list[Part]]) -> None:
        """Replace each part's tensor by a copy on the host."""
        idle = _idle_buffers.pop(self._user, {})
        slots = [(parts, at) for parts in part_lists for at in range(len(parts))]
        keys = [(t.shape, t.dtype, not t.is_cpu) for t in (parts[at][1] for parts, at in slots)]
        reused = [idle[key].pop() if idle.get(key) else None for key in keys]
        del idle  # frees what no longer fits before more is allocated
        devices = set()
        with torch.inference_mode():
            for (parts, at), key, buffer in zip(slots, keys, reused, strict=True):
                (box, tensor), (shape, dtype, pinned) = parts[at], key
                if buffer is None:
                    buffer = torch.empty(shape, dtype=dtype, device="cpu", pin_memory=pinned)
                parts[at] = box, buffer.copy_(tensor, non_blocking=pinned)
                self._used.setdefault(key, []).append(buffer)
                if pinned:
                    devices.add(tensor.device)
        for device in devices:
            torch.accelerator.current_stream(device).synchronize()

    def give_back(self) -> None:
        if self._used:
            _idle_buffers[self._user] = {key: used[::-1] for key, used in self._used.items()}
            self._used = {}
