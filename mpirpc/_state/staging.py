"""Copies of a state's tensors on the host, so that the state may change while they are used."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator

import torch

from mpirpc._memory.gpu import buffers, streams
from mpirpc.sharding.internal import Part

_Buffers = dict[Hashable, list[torch.Tensor]]

_idle_buffers: dict[Hashable, _Buffers] = {}  # by `user`


class Staging:
    """Host buffers for one copy of a state. It reuses those that the same `user` last gave back."""

    def __init__(self, user: Hashable) -> None:
        self._user = user
        self._used: _Buffers = {}

    def copy(self, part_lists: Iterable[list[Part]]) -> None:
        """Replace each part's tensor by a copy on the host."""
        idle = _idle_buffers.pop(self._user, {})
        slots = [(parts, at) for parts in part_lists for at in range(len(parts))]
        tensors = [parts[at][1] for parts, at in slots]
        keys = [(t.shape, t.dtype, t.device.type == streams.KIND) for t in tensors]
        reused = [idle[key].pop() if idle.get(key) else None for key in keys]
        idle.clear()  # frees what no longer fits before more is allocated
        for device in {tensor.device for tensor in tensors if tensor.device.type == streams.KIND}:
            new = [
                at for at, it in enumerate(reused) if it is None and tensors[at].device == device
            ]
            made = buffers.pinned_together([keys[at][:2] for at in new], device)
            for at, each in zip(new, made, strict=True):
                reused[at] = each
        del tensors  # so that each temporary one is freed once it has been copied

        def pairs() -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
            for (parts, at), key, buffer in zip(slots, keys, reused, strict=True):
                (box, tensor), (shape, dtype, _) = parts[at], key
                if buffer is None:
                    buffer = torch.empty(shape, dtype=dtype, device="cpu")
                yield buffer, tensor
                parts[at] = box, buffer
                self._used.setdefault(key, []).append(buffer)

        copy_to_host(pairs())

    def give_back(self) -> None:
        if self._used:
            used, self._used = self._used, {}
            _idle_buffers[self._user] = {key: each[::-1] for key, each in used.items()}


def copy_to_host(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Do `buffer.copy_(tensor)` for each pair, and wait for each GPU only once.

    The buffer for a GPU's tensor must be pinned.
    """
    devices = set()
    with torch.inference_mode():
        for buffer, tensor in pairs:
            if is_on_gpu := tensor.device.type == streams.KIND:
                devices.add(tensor.device)
            # torch applies a conjugate or negative bit to the buffer as soon as `copy_` has queued
            # the copy. Unless that call blocks, the bytes then land on top.
            may_overlap = is_on_gpu and not (tensor.is_conj() or tensor.is_neg())
            buffer.copy_(tensor, non_blocking=may_overlap)
    for device in devices:
        streams.mark(device).hold_host()
