"""When a step or a load may write parameters, and when a forward pass may read them.

`updating` lets one write happen at a time, and none while a checkpoint has paused the steps.
`stepping` does the same for an optimizer's step, and also keeps forwards out. The order of locks is
a `ModuleLock`, then `grad_lock`, then `update_lock`.

A `ModuleLock` is a readers-writer lock for a module: forwards run side by side, and a load runs
alone. To this lock, a step is a load of the tensors that it writes.

Locks are granted in the order of arrival, so a stream of forwards cannot hold a load off. But a
running forward may depend on a later one, which would then wait behind a load that waits for the
first. So a forward goes ahead of a waiting load

- at once, if it is nested deeper than a forward that the load waits for, since it may be that
  forward's own call. The shallowest never go ahead, so the load still gets the lock;
- after a while in any case, since forwards may wait for each other to fill a batch. That while
  grows with the load's wait, until it outlasts the slowest forward.

A step does not wait for a forward whose context has pinned its versions of the weights, nor for one
that is itself taking a step.

Backward passes take no `ModuleLock`. `_lock` guards the tables of those locks, and nobody waits
with it held.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence

import torch
from torch.autograd.graph import increment_version

import mpirpc
from mpirpc._parameters import pauses
from mpirpc._parameters.versions import VersionedParameter, update_lock, writing
from mpirpc._protocol.step_log import Step, Trainer
from mpirpc._state.modules import modules_in, tensors_in
from mpirpc.autograd.internal import grad_lock
from mpirpc.errors import DeadlineError
from mpirpc.rpc.internal import (
    Latch,
    default_timeout,
    nesting_depth,
    recording,
    updates_begun,
    wait,
)


@contextlib.contextmanager
def updating(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """The block may load these tensors and their `.grad` in place. It must wait for no call."""
    with outside_pauses(tensors):
        with writing(tensors):
            yield
        pauses.forget_failures(tensors)


@contextlib.contextmanager
def stepping(tensors: Sequence[torch.Tensor], step: Step | None = None) -> Iterator[None]:
    """The block may step these tensors, and no forward sees it half done. It must wait for no call.

    `step` is the DistributedOptimizer's step that the block takes, if any.

    A `ModuleLock` around `updating` would not do. It would be held while a `state_dict` has paused
    the steps, and that `state_dict` needs the lock too.
    """
    began = time.monotonic()
    while True:
        with ModuleLock(tensors, True, step and step.trainer), grad_lock, update_lock:
            if (latch := pauses.latch_to_wait_for(tensors, step)) is None:
                # Fused optimizers, and those that write through `.data`, leave the versions as they
                # are. Another trainer's backward pass would then use the new weights unawares.
                increment_version(tensors)
                updates_begun[0] += 1
                if VersionedParameter in map(type, tensors):
                    with writing(tensors):
                        yield
                else:
                    yield
                return
        _await_resumption(latch, began)


@contextlib.contextmanager
def outside_pauses(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """Run the block under both locks, once no reader is holding these tensors."""
    began = time.monotonic()
    while True:
        with grad_lock, update_lock:
            if (latch := pauses.latch_to_wait_for(tensors, None)) is None:
                yield
                return
        _await_resumption(latch, began)


def _await_resumption(latch: Latch, began: float) -> None:
    timeout = default_timeout()
    if not wait(latch, began + timeout if timeout else None):
        raise DeadlineError(
            f"rank {mpirpc.get_worker_info().id}: RPC ran for more than its timeout of "
            f"{timeout:g} s: a step or a load waited for a checkpoint of the same parameters. "
            "Use async_save, or raise rpc_timeout."
        )


Locked = torch.nn.Module | Sequence[torch.Tensor]

_LEAST_PATIENCE = 0.1

_lock = threading.Lock()
_running: dict[ModuleLock, None] = {}
_waiting: dict[ModuleLock, Latch] = {}  # in the order of arrival
_loads: dict[ModuleLock, float] = {}  # running or waiting, and since when


class ModuleLock:
    """`with ModuleLock(module):` is for reading the module's state, unless it `is_load`.

    A list or tuple of tensors may take the module's place. A step names the `trainer` that waits
    for it.
    """

    __slots__ = (
        "_depth",
        "_is_in_context",
        "_is_overdue",
        "_module",
        "_overlaps",
        "_thread",
        "_trainer",
        "_written",
    )

    def __init__(
        self, module: Locked, is_load: bool = False, trainer: Trainer | None = None
    ) -> None:
        self._module, self._trainer = module, trainer
        self._depth = 0 if is_load else nesting_depth()
        self._thread, self._is_in_context = threading.get_ident(), recording.context is not None
        self._is_overdue = False
        self._written = _contents(module) if is_load else None  # None for a reader
        # With each other module, by its id and by whether the reader is in a context.
        self._overlaps: dict[tuple[int, bool], bool] = {}

    def __enter__(self) -> None:
        with _lock:
            if not _loads and self._written is None:
                _running[self] = None
                return
            if not (_loads or _running):
                _running[self], _loads[self] = None, time.monotonic()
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
                if _waiting:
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
            what = "a forward or state_dict waited for a load_state_dict or a step"
            if isinstance(self._module, list | tuple) and self._written is not None:
                what = (
                    "a step waited for the forwards of its parameters. If those forwards wait "
                    "for this trainer, for example to fill a batch, give the "
                    "DistributedOptimizer concurrent=True"
                )
            elif self._written is not None:
                what = (
                    f"load_state_dict of {type(self._module).__name__} waited for the forwards "
                    "that are running. A forward cannot load its own module through a RemoteModule"
                )
            raise DeadlineError(
                f"rank {mpirpc.get_worker_info().id}: RPC ran for more than its timeout of "
                f"{timeout:g} s: {what}."
            )

    def _excludes(self, other: ModuleLock) -> bool:
        if self._written is None:
            return other._written is not None and other._excludes(self)
        if other._written is not None:
            # `update_lock` keeps two loads apart, except for their remote parts.
            return other._module is self._module
        if self._trainer is not None and other._is_stepping():
            return False
        has_pins = self._trainer is not None and other._is_in_context
        if (key := (id(other._module), has_pins)) not in self._overlaps:
            shared = self._written & _contents(other._module)  # they may share layers or weights
            if has_pins:
                shared -= {
                    id(it) for it in _tensors(self._module) if type(it) is VersionedParameter
                }
            self._overlaps[key] = bool(shared)
        return self._overlaps[key]

    def _is_stepping(self) -> bool:
        """Whether this reader's own thread is waiting for a step."""
        me = Trainer(mpirpc.get_worker_info().id, self._thread)
        return any(load._trainer == me for load in _loads)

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


def _tensors(module: Locked) -> Sequence[torch.Tensor]:
    return module if isinstance(module, list | tuple) else tensors_in(module)  # type: ignore[arg-type]


def _contents(module: Locked) -> set[int]:
    if isinstance(module, list | tuple):
        return set(map(id, module))
    return {id(each) for each in (*modules_in(module), *tensors_in(module))}  # type: ignore[arg-type]
