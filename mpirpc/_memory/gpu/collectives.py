"""Counts this rank's NCCL collectives, and remembers what each has left waiting on its GPU.

A mixed group starts every such collective through `launch`. RPC uses the counts and the `Queued`
collectives to keep handlers from waiting for them: see `rpc/_calls/nccl_order.py`.

There is no lock. A group's collectives are called in one order, and so by one thread at a time.
"""

from __future__ import annotations

import contextlib
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from mpirpc._memory.gpu import streams
from mpirpc._memory.kinds import count_of_writes

GroupKey = tuple[str, tuple[int, ...]]  # a group's name, and its members' ranks in the job

_MOST_TENSORS = 4096  # a value with more is not worth checking at every collective
_QUICK_SECONDS = 0.02  # a search that takes longer is not repeated at once
_SEARCHES_SHARE = 0.05  # of the time, at most, goes into searching one value for tensors

fellows: set[int] = set()  # the job's ranks that have ever been in an NCCL group with this one
counts: dict[GroupKey, int] = {}  # the collectives that this rank has joined
changes = 0  # how often `counts` has changed
# While RPC runs, this is called just before each collective is queued.
before_launch: Callable[[Queued], None] | None = None


def launch(
    group: GroupKey, device: torch.device, outputs: Sequence[torch.Tensor], start: Callable[[], Any]
) -> Any:
    """Return `start()`, which queues a collective that writes `outputs`, and returns its `Work`."""
    global changes
    counts[group] = number = counts.get(group, 0) + 1
    changes += 1
    queued = None
    try:
        if (prepare := before_launch) is None or streams.is_capturing(device):
            return start()
        prepare(queued := Queued(group, number, device, outputs))
        work = start()
    except BaseException:
        counts[group] -= 1
        if queued is not None:
            queued.has_ended = lambda: True
        raise
    # A blocking collective may have no `Work`. It has then been queued on the current stream.
    queued.has_ended = streams.mark(device).has_passed if work is None else _test_of(work, device)
    return work


def _test_of(work: Any, device: torch.device) -> Callable[[], bool]:
    def has_ended() -> bool:
        with torch.accelerator.device_index(device.index):
            return work.is_completed()

    return has_ended


class Queued:
    """A collective that has been queued on a GPU, and the state of things just before it."""

    before: streams.Mark  # on the default stream; `note_state` sets it

    def __init__(
        self, group: GroupKey, number: int, device: torch.device, outputs: Sequence[torch.Tensor]
    ) -> None:
        self.group, self.number, self.device = group, number, device
        self.has_ended: Callable[[], bool] = lambda: False
        self._outputs = {memory_of(tensor) for tensor in outputs}
        self._writes: dict[int, tuple[weakref.ref[torch.Tensor], int]] = {}  # by the tensor's id

    def note_state(self, tensors: Iterable[torch.Tensor]) -> None:
        """Mark the default stream, and note that these tensors are complete at that mark."""
        self.note_complete(tensors)
        self.before = streams.Mark(streams.default_streams()[self.device.index])

    def note_complete(self, tensors: Iterable[torch.Tensor]) -> None:
        """Note that no write to these tensors so far is queued behind this collective."""
        self._writes |= {id(each): (weakref.ref(each), _writes_to(each)) for each in tensors}

    def is_complete(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor has been neither made nor written since it was noted as complete."""
        noted = self._writes.get(id(tensor))
        return noted is not None and noted[0]() is tensor and noted[1] == _writes_to(tensor)

    def writes(self, tensor: torch.Tensor) -> bool:
        """Whether the collective itself may write a tensor. torch counts no such write."""
        return memory_of(tensor) in self._outputs


def memory_of(tensor: torch.Tensor) -> int:
    with contextlib.suppress(RuntimeError):  # it is sparse, or wraps other tensors
        return tensor.untyped_storage().data_ptr()
    return id(tensor)


def _writes_to(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else count_of_writes(tensor)


class Census:
    """The GPU tensors of one value, which is too slow to search anew at every collective."""

    __slots__ = ("_next_search", "_tensors", "is_stale")

    def __init__(self) -> None:
        self.is_stale = True  # the value may have got other tensors
        self._tensors: list[weakref.ref[torch.Tensor]] = []
        self._next_search = 0.0

    def tensors(self, value: object) -> list[torch.Tensor]:
        """Return the value's tensors. Some may be missing, if it is large or has just changed."""
        found = [tensor for each in self._tensors if (tensor := each()) is not None]
        is_stale = self.is_stale or len(found) < len(self._tensors)
        if is_stale and time.monotonic() >= self._next_search:
            began = time.thread_time()
            self.is_stale, found = False, [*streams.gpu_tensors(value)][:_MOST_TENSORS]
            self._tensors = [*map(weakref.ref, found)]
            if (seconds := time.thread_time() - began) > _QUICK_SECONDS:
                self._next_search = time.monotonic() + seconds / _SEARCHES_SHARE
        return found
