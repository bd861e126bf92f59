"""Keeps the loads of a module apart from its forwards, on the owner.

Forwards run side by side, and a load runs alone. Turns start in the order of arrival, so a stream
of forwards cannot hold a load off. But a running forward may depend on a later one, which would
then wait behind a load that waits for the first. So a forward goes ahead of a waiting load

- at once, if it is nested deeper than a forward that the load waits for, since it may be that
  one's own call. The shallowest never go ahead, so the load still gets its turn;
- after a while in any case, since forwards may wait for each other to fill a batch. The while grows
  with the load's wait, until it outlasts the slowest forward.

Backward passes and steps take no turn. `_lock` guards both tables, and nobody waits with it held.
"""

from __future__ import annotations

import threading
import time

import torch

import mpirpc
from mpirpc.errors import DeadlineError
from mpirpc.nn._torch_private import modules_in, tensors_in
from mpirpc.rpc.internal import Latch, default_timeout, nesting_depth, wait

_LEAST_PATIENCE = 0.1

_lock = threading.Lock()
_running: dict[Turn, None] = {}
_waiting: dict[Turn, Latch] = {}  # in the order of arrival
_loads: dict[Turn, float] = {}  # running or waiting, and since when


class Turn:
    """`with Turn(module):` is for reading the module's state, unless it `is_load`."""

    __slots__ = ("_depth", "_is_overdue", "_module", "_overlaps", "_written")

    def __init__(self, module: torch.nn.Module, is_load: bool = False) -> None:
        self._module = module
        self._depth = nesting_depth()
        self._is_overdue = False
        self._written = _contents(module) if is_load else None
        self._overlaps: dict[int, bool] = {}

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

    def _excludes(self, other: Turn) -> bool:
        if self._written is None:
            return other._written is not None and other._excludes(self)
        if other._written is not None:  # `update_lock` is enough, but for the proxies in a module
            return other._module is self._module
        if (key := id(other._module)) not in self._overlaps:  # they may share layers or weights
            self._overlaps[key] = not self._written.isdisjoint(_contents(other._module))
        return self._overlaps[key]

    def _may_pass(self, load: Turn) -> bool:
        return self._written is None and (
            self._is_overdue
            or any(turn._depth < self._depth and load._excludes(turn) for turn in _running)
        )


def _start_next() -> None:
    ahead: list[Turn] = []
    for turn in list(_waiting):
        is_read = turn._written is None
        rivals = [load for load in _loads if load in _running] if is_read else _running
        if any(map(turn._excludes, rivals)) or any(
            turn._excludes(other) and not turn._may_pass(other) for other in ahead
        ):
            ahead.append(turn)
        else:
            _running[turn] = None
            _waiting.pop(turn).set()


def _contents(module: torch.nn.Module) -> set[int]:
    return {id(each) for each in (*modules_in(module), *tensors_in(module))}
