"""The thread behind `async_save`, its staging buffers, and the errors that nobody has seen yet.

A process has one background save at a time, so it keeps one copy of the state. `_lock` guards
`_latest`.
"""

from __future__ import annotations

import atexit
import concurrent.futures
import functools
import os
import threading
from collections.abc import Callable, Hashable, Iterable

import torch

from mpirpc._mpi import library
from mpirpc.errors import CheckpointError
from mpirpc.sharding.internal import Part

Buffers = dict[Hashable, list[torch.Tensor]]

_lock = threading.Lock()
_latest: SaveFuture | None = None
_idle_buffers: dict[int, Buffers] = {}  # by member: a driver that is also an owner has two


class SaveFuture(concurrent.futures.Future[None]):
    """Completes once the checkpoint is committed. It cannot be cancelled."""

    _seen = False
    _forget: Callable[[], object]  # takes back the check at exit

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._seen = True
        return error

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def wait(self) -> None:
        """`result`, under the name that torch's futures use."""
        self.result()


def start(work: Callable[[], None]) -> SaveFuture:
    global _latest
    future = SaveFuture()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            work()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(None)

    _report_at_exit_without_mpi()
    with _lock:
        threading.Thread(target=run, name="mpirpc-async-save").start()
        _latest = future
        future._forget = library.at_exit(raise_unseen_error)
    return future


def wait() -> None:
    """Wait for the background save, if there is one. Its error stays for the next save."""
    if (future := _latest) is not None:
        concurrent.futures.wait([future])


def unseen_error() -> CheckpointError | None:
    """Wait for the background save, and take its error unless its future has given that out."""
    global _latest
    wait()
    with _lock:
        future, _latest = _latest, None
    if future is None:
        return None
    future._forget()
    if future._seen or (cause := future.exception()) is None:
        return None
    error = CheckpointError(f"an earlier async_save failed: {cause}")
    error.__cause__ = cause
    return error


def raise_unseen_error() -> None:
    if error := unseen_error():
        raise error


@functools.cache
def _report_at_exit_without_mpi() -> None:
    def report() -> None:
        if error := unseen_error():
            library.abort(1, str(error))  # an exception here would leave the exit status at 0

    def forget_in_child() -> None:
        global _latest, _lock
        _latest, _lock = None, threading.Lock()

    atexit.register(report)
    os.register_at_fork(after_in_child=forget_in_child)


class Staging:
    """Copies of a member's tensors, in the buffers of the last save where those fit."""

    def __init__(self, member: int) -> None:
        self._member = member
        self._used: Buffers = {}

    def copy(self, part_lists: Iterable[list[Part]]) -> None:
        """Replace each part's tensor by a copy on the host."""
        idle = _idle_buffers.pop(self._member, {})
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
            _idle_buffers[self._member] = {key: used[::-1] for key, used in self._used.items()}
            self._used = {}
