"""Copies of a state's tensors on the host, so that the state may change while they are used."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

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
        self._copy(part_lists, _idle_buffers.pop(self._user, {}), None)

    def refill(self, parts: list[Part], dtypes: Sequence[torch.dtype]) -> None:
        """Like `copy`, but cast to these dtypes, and overwrite this object's own earlier copies."""
        self._copy([parts], self._take_used(), dtypes)

    def _copy(
        self, part_lists: Iterable[list[Part]], idle: _Buffers, dtypes: Sequence[torch.dtype] | None
    ) -> None:
        slots = [(parts, at) for parts in part_lists for at in range(len(parts))]
        tensors = [parts[at][1] for parts, at in slots]
        keys = [(t.shape, t.dtype, t.device.type == streams.KIND) for t in tensors]
        if dtypes is not None:
            keys = [(key[0], dtype, key[2]) for key, dtype in zip(keys, dtypes, strict=True)]
        reused = [idle[key].pop() if idle.get(key) else None for key in keys]
        idle.clear()  # frees what no longer fits before more is allocated
        devices = {tensor.device for tensor in tensors if tensor.device.type == streams.KIND}
        for device in devices:
            new = [
                at for at, it in enumerate(reused) if it is None and tensors[at].device == device
            ]
            made = buffers.pinned_together([keys[at][:2] for at in new], device)
            for at, each in zip(new, made, strict=True):
                reused[at] = each
        del tensors  # so that each temporary one is freed once it has been copied
        with torch.inference_mode():
            for (parts, at), key, buffer in zip(slots, keys, reused, strict=True):
                (box, tensor), (shape, dtype, pinned) = parts[at], key
                if buffer is None:
                    buffer = torch.empty(shape, dtype=dtype, device="cpu")
                # torch applies a conjugate or negative bit to the buffer as soon as `copy_` has
                # queued the copy. Unless that call blocks, the bytes then land on top.
                may_overlap = pinned and not (tensor.is_conj() or tensor.is_neg())
                parts[at] = box, buffer.copy_(tensor, non_blocking=may_overlap)
                self._used.setdefault(key, []).append(buffer)
        for device in devices:
            streams.mark(device).hold_host()

    def give_back(self) -> None:
        if self._used:
            _idle_buffers[self._user] = self._take_used()

    def _take_used(self) -> _Buffers:
        used, self._used = self._used, {}
        return {key: each[::-1] for key, each in used.items()}
