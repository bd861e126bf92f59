"""When a step or a load may write parameters: one at a time, and not while a checkpoint has them.

The order of locks is `grad_lock`, then `update_lock`, which also guards `_holds`.
"""

from __future__ import annotations

import contextlib
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence

import torch

import mpirpc
from mpirpc._parameters.versions import update_lock, writing
from mpirpc.autograd.internal import grad_lock
from mpirpc.errors import DeadlineError
from mpirpc.rpc.internal import Latch, default_timeout, wait

_holds: list[tuple[Latch, set[int]]] = []  # the end of each, and the ids of its tensors


class Hold:
    """Keeps updates of these tensors waiting, until `release` or until it is dropped.

    Unlike a lock it belongs to no thread, so it can last over several calls.
    """

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._tensors = list(tensors)  # so that their ids stay theirs
        released = Latch()
        self.release = weakref.finalize(self, released.set)
        with update_lock:
            _holds[:] = [hold for hold in _holds if not hold[0].done]
            _holds.append((released, set(map(id, self._tensors))))


@contextlib.contextmanager
def updating(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """The block may write these tensors and their `.grad` in place. It must wait for no call."""
    began = time.monotonic()
    while True:
        with grad_lock, update_lock:
            if (released := _hold_on(tensors)) is None:
                with writing(tensors):
                    yield
                return
        timeout = default_timeout()
        if not wait(released, began + timeout if timeout else None):
            raise DeadlineError(
                f"rank {mpirpc.get_worker_info().id}: RPC ran for more than its timeout of "
                f"{timeout:g} s: a step or a load waited for a checkpoint of the same parameters. "
                "Use async_save, or raise rpc_timeout."
            )


def _hold_on(tensors: Sequence[torch.Tensor]) -> Latch | None:
    for released, held in _holds:
        if not (released.done or held.isdisjoint(map(id, tensors))):
            return released
    return None
