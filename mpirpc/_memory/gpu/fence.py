"""Hands a value from the thread that made it to others of its rank, whatever their streams."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from mpirpc._memory.gpu import streams


class Fence:
    """Made just after the value. The default streams need no mark, since every user follows them.

    So it need not know the value's devices, which only a search of all that it holds could tell.
    """

    __slots__ = ("_claimed", "_marks")

    def __init__(self, is_fresh: bool = True) -> None:
        """Unless `is_fresh`, the value is older than anything that this thread has queued."""
        self._marks = [*map(streams.Mark, streams.side_streams())] if is_fresh else []
        self._claimed: set[tuple[torch.Stream, ...]] = set() if self._marks else {()}

    def admit(self, value: object) -> None:
        """Let this thread's current streams use the value. The host does not wait."""
        for mark in self._marks:
            mark.hold_stream(torch.accelerator.current_stream(mark.stream.device_index))
        if mine := tuple(streams.side_streams()):
            streams.follow_default()
        if mine not in self._claimed:
            streams.claim(gpu_tensors(value))
            self._claimed.add(mine)


def gpu_tensors(value: object) -> Iterator[torch.Tensor]:
    """Those in containers, modules and the attributes of the outermost object."""
    pending, seen = [value, getattr(value, "__dict__", None)], set()
    while pending:
        if id(each := pending.pop()) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, torch.Tensor):
            is_plain = type(each) in (torch.Tensor, torch.nn.Parameter)
            is_plain = is_plain and not (each.is_nested or each.is_quantized)
            if is_plain and each.layout is torch.strided and each.device.type == streams.KIND:
                yield each
        elif isinstance(each, torch.nn.Module):
            pending.append(vars(each))
        elif isinstance(each, list | tuple | dict):
            pending += each.values() if isinstance(each, dict) else each
