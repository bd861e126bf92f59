"""The handle of an operation in progress. `_state` orders `get_future` against `finish`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch

from mpirpc._mpi.transfer import p2p
from mpirpc.distributed import _torch_private
from mpirpc.errors import DeadlineError, MpirpcError


def seconds_of(timeout: timedelta | None) -> float | None:
    """torch writes "no timeout of its own" as zero or as -1 ms."""
    seconds = 0.0 if timeout is None else timeout.total_seconds()
    return seconds if seconds > 0 else None


def explained(error: BaseException, title: str) -> BaseException:
    """An error from MPI as one of ours, which says where it happened. Others stay as they are."""
    reason = p2p.explain(error)
    if reason is None:
        return error
    ours = MpirpcError(f"{title} failed: {reason}")
    ours.__cause__ = error
    return ours


def profile(name: str, tensors: Sequence[torch.Tensor]) -> Callable[[], None]:
    """Start a profiler event, and return what ends it."""
    end, starter = _torch_private.start_profiler_range(name, tensors), threading.get_ident()

    def end_elsewhere() -> None:
        # torch's own backends give asynchronous events, which may overlap others and are left out
        # of CPU time. The profiler takes an event for one when it ends on another thread.
        if threading.get_ident() != starter:
            return end()
        thread = threading.Thread(target=end, name="mpirpc-profile")
        thread.start()
        return thread.join()

    return end_elsewhere


class Work(_torch_private.PythonWork):
    def __init__(
        self,
        title: str,
        outputs: Sequence[torch.Tensor],
        device: torch.device | None = None,
        end_profile: Callable[[], None] | None = None,
    ) -> None:
        super().__init__()
        self.title = title  # the rank and the operation
        self._outputs, self._device, self._end_profile = list(outputs), device, end_profile
        self._done = False
        self._error: BaseException | None = None
        self._promise: torch.futures.Future[Any] | None = None
        self._future: Any = None
        self._state = threading.Lock()
        self._running = threading.Lock()  # held until the end; waiters pass through it
        self._running.acquire()

    def finish(self, error: BaseException | None = None) -> None:
        """Called once. Runs the future's callbacks."""
        if self._end_profile is not None:
            self._end_profile()
        with self._state:
            self._error, self._done = error, True
            promise, self._promise = self._promise, None
        try:
            if promise is not None:
                self._settle(promise)
        finally:
            self._running.release()

    def wait(self, timeout: timedelta | None = None) -> bool:
        """If `timeout` runs out, the operation goes on, and can be waited for again."""
        if not self._done:
            self._block(seconds_of(timeout))
        if self._error is not None:
            raise self._error
        return True

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return self._done

    def is_success(self) -> bool:
        return self.is_completed() and self._error is None

    def exception(self) -> BaseException | None:
        return self._error

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        with self._state:
            if self._future is None:
                devices: Any = [self._device] if self._device else None
                promise: torch.futures.Future[Any] = torch.futures.Future(devices=devices)
                # C++ takes `set_exception` for a result, and DDP crashes on it. `then` fails truly.
                self._future = promise.then(torch.futures.Future.wait)
                if self._done:
                    self._settle(promise)
                else:
                    self._promise = promise
            return self._future

    def _settle(self, promise: torch.futures.Future[Any]) -> None:
        if self._error is None:
            promise.set_result(self._outputs)
        else:
            promise.set_exception(MpirpcError(str(self._error)))

    def _block(self, seconds: float | None) -> None:
        if not self._running.acquire(timeout=-1 if seconds is None else seconds):
            raise self._still_running(seconds)
        self._running.release()

    def _still_running(self, seconds: float | None) -> DeadlineError:
        return DeadlineError(f"{self.title} timed out: it is still running after {seconds:g} s")


class Batch(Work):
    """Several operations, waited for as one."""

    def __init__(self, title: str, works: Sequence[Work]) -> None:
        super().__init__(title, [])
        self._works = works

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def is_success(self) -> bool:
        return all(work.is_success() for work in self._works)

    def exception(self) -> BaseException | None:
        return next(filter(None, (work.exception() for work in self._works)), None)

    def result(self) -> list[torch.Tensor]:
        return [tensor for work in self._works for tensor in work.result()]

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        futures: list[Any] = [work.get_future() for work in self._works]
        return torch.futures.collect_all(futures).then(lambda _: self.result())
