"""When a step or a load may write parameters, and when a forward pass may read them.

`updating` lets one write happen at a time, and none while a checkpoint has paused the steps. The
order of locks is `grad_lock`, then `update_lock`.

A `ModuleLock` is a readers-writer lock for a module: forwards run side by side, and a load runs
alone. Locks are granted in the order of arrival, so a stream of forwards cannot hold a load off.
But a running forward may depend on a later one, which would then wait behind a load that waits for
the first. So a forward goes ahead of a waiting load

- at once, if it is nested deeper than a forward that the load waits for, since it may be that
  forward's own call. The shallowest never go ahead, so the load still gets the lock;
- after a while in any case, since forwards may wait for each other to fill a batch. That while
  grows with the load's wait, until it outlasts the slowest forward.

Backward passes and steps take no `ModuleLock`. `_lock` guards the tables of those locks, and nobody
waits with it held.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence

import torch

import mpirpc
from mpirpc._parameters import pauses
from mpirpc._parameters.versions import update_lock, writing
from mpirpc._protocol.step_log import Step
from mpirpc._state.modules import modules_in, tensors_in
from mpirpc.autograd.internal import grad_lock
from mpirpc.errors import DeadlineError
from mpirpc.rpc.internal import Latch, default_timeout, nesting_depth, wait


@contextlib.contextmanager
def updating(tensors: Sequence[torch.Tensor], step: Step | None = None) -> Iterator[None]:
    """The block may write these tensors and their `.grad` in place. It must wait for no call.

    `step` is the optimizer step that the block takes, or None if it loads new values.
    """
    with outside_pauses(tensors, step):
        with writing(tensors):
            yield
        if step is None:
            pauses.forget_failures(tensors)


@contextlib.contextmanager
def outside_pauses(tensors: Sequence[torch.Tensor], step: Step | None = None) -> Iterator[None]:
    """Run the block under both locks, once no reader is holding these tensors."""
    began = time.monotonic()
    while True:
        with grad_lock, update_lock:
            if (latch := pauses.latch_to_wait_for(tensors, step)) is None:
                yield
                return
        timeout = default_timeout()
        if not wait(latch, began + timeout if timeout else None):
            raise DeadlineError(
                f"rank {mpirpc.get_worker_info().id}: RPC ran for more than its timeout of "
                f"{timeout:g} s: a step or a load waited for a checkpoint of the same parameters. "
                "Use async_save, or raise rpc_timeout."
            )


_LEAST_PATIENCE = 0.1

_lock = threading.Lock()
_running: dict[ModuleLock, None] = {}
_waiting: dict[ModuleLock, Latch] = {}  # in the order of arrival
_loads: dict[ModuleLock, float] = {}  # running or waiting, and since when


class ModuleLock:
    """`with ModuleLock(module):` is for reading the module's state, unless it `is_load`."""

    __slots__ = ("_depth", "_is_overdue", "_module", "_overlaps", "_written")

    def __init__(self, module: torch.nn.Module, is_load: bool = False) -> None:
        self._module = module
        self._depth = nesting_depth()
        self._is_overdue = False
        self._written = _contents(module) if is_load else None  # None for a reader
        self._overlaps: dict[int, bool] = {}  # with each other module, by its id

    def __enter__(self) -> None:
        with _lock:
            if not _loads and self._written is None:
                _running[self] = None
                return
        try:
            self._wait()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        with _lock:
            _running.pop(self, None)
            if _loads or _waiting:
                _loads.pop(self, None)
                _waiting.pop(self, None)
                _start_next()

    def _wait(self) -> None:
        now, timeout, started = time.monotonic(), default_timeout(), Latch()
        with _lock:
            if self._written is not None:
                _loads[self] = now
            _waiting[self] = started
            _start_next()
            if started.done:
                return
            patience = max(_LEAST_PATIENCE, now - min(_loads.values(), default=now))
        if self._written is None and not wait(started, now + min(patience, timeout or patience)):
            with _lock:
                self._is_overdue = True
                _start_next()
        if not (started.done or wait(started, now + timeout if timeout else None)):
            waiter, holder = "a forward or state_dict", "a load_state_dict"
            if self._written is not None:
                waiter, holder = "load_state_dict", "the forwards that are running"
            raise DeadlineError(
                f"rank {mpirpc.get_worker_info().id}: RPC ran for more than its timeout of "
                f"{timeout:g} s: {waiter} of {type(self._module).__name__} waited for {holder}. A "
                "forward cannot load its own module through a RemoteModule."
            )

    def _excludes(self, other: ModuleLock) -> bool:
        if self._written is None:
            return other._written is not None and other._excludes(self)
        if (
            other._written is not None
        ):  # `update_lock` keeps two loads apart, except their remote parts
            return other._module is self._module
        if (key := id(other._module)) not in self._overlaps:  # they may share layers or weights
            self._overlaps[key] = not self._written.isdisjoint(_contents(other._module))
        return self._overlaps[key]

    def _may_pass(self, load: ModuleLock) -> bool:
        return self._written is None and (
            self._is_overdue
            or any(lock._depth < self._depth and load._excludes(lock) for lock in _running)
        )


def _start_next() -> None:
    """Under `_lock`: grant every waiting lock that may now run."""
    ahead: list[ModuleLock] = []
    for lock in list(_waiting):
        is_read = lock._written is None
        rivals = [load for load in _loads if load in _running] if is_read else _running
        if any(map(lock._excludes, rivals)) or any(
            lock._excludes(other) and not lock._may_pass(other) for other in ahead
        ):
            ahead.append(lock)
        else:
            _running[lock] = None
            _waiting.pop(lock).set()


def _contents(module: torch.nn.Module) -> set[int]:
    return {id(each) for each in (*modules_in(module), *tensors_in(module))}
