"""Counts this rank's NCCL collectives, and tells RPC of each just before it is queued.

A mixed group starts every such collective through `launch`. RPC uses the counts and the `Queued`
collectives to keep handlers from waiting for them: see `rpc/_calls/nccl_order.py`.

There is no lock. A group's collectives are called in one order, and so by one thread at a time.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from mpirpc._memory.gpu import notes, streams

GroupKey = tuple[str, tuple[int, ...]]  # a group's name, and its members' ranks in the job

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
    """A collective that has been queued on a GPU."""

    def __init__(
        self, group: GroupKey, number: int, device: torch.device, outputs: Sequence[torch.Tensor]
    ) -> None:
        self.group, self.number, self.device = group, number, device
        self.has_ended: Callable[[], bool] = lambda: False
        self.outputs = {id(each): weakref.ref(each) for each in notes.storages_of(outputs)}

    def writes(self, storage: notes.Storage | None) -> bool:
        output = self.outputs.get(id(storage))
        return output is not None and output() is storage
