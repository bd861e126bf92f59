"""`Work`: the handle of an operation in progress, with its future.

`_state` guards the outcome and the making of the future, and `_settling` lets only one thread run
the future's callbacks. A signal's exception may leave any method at any line. Calling the method
again then does what was left undone.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch

from mpirpc.distributed import _torch_private
from mpirpc.errors import DeadlineError, MpirpcError

_LOOK_SECONDS = 0.1

Outputs = torch.futures.Future[list[torch.Tensor]]


def seconds_of(timeout: timedelta | None) -> float | None:
    """Return a timeout in seconds, or None for no timeout, which torch writes as zero or -1 ms."""
    seconds = 0.0 if timeout is None else timeout.total_seconds()
    return seconds if seconds > 0 else None


def profile(name: str, tensors: Sequence[torch.Tensor]) -> Callable[[], None]:
    """Start a profiler event, and return a function that ends it."""
    end, starter = _torch_private.start_profiler_range(name, tensors), threading.get_ident()

    def end_elsewhere() -> None:
        # torch's own backends give asynchronous events, which may overlap others and are left out
        # of the CPU time. The profiler counts an event as such only if it ends on another thread.
        if threading.get_ident() != starter:
            return end()
        thread = threading.Thread(target=end, name="mpirpc-profile")
        thread.start()
        return thread.join()

    return end_elsewhere


class Work(_torch_private.PythonWork):
    """The handle that an asynchronous call returns. The methods of torch's `Work` are all here."""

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
        self._promise: Outputs | None = None
        self._future: Outputs | None = None
        self._state = threading.Lock()
        self._settling = threading.RLock()
        self._running = threading.Lock()  # held until the end; waiters sleep by acquiring it
        self._running.acquire()

    def finish(self, error: BaseException | None = None) -> None:
        """Record the outcome and run the future's callbacks. Only the first call has any effect."""
        with self._state:
            if self._done:
                return
            if self._end_profile is not None:
                end, self._end_profile = self._end_profile, None
                end()
            self._error, self._done = error, True
        try:
            self._settle()
        finally:
            self._running.release()

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Wait for the end, and raise the operation's error if it has one.

        If `timeout` runs out first, the operation goes on, and can be waited for again.
        """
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

    def get_future(self) -> Outputs:
        with self._state:
            if self._future is None:
                devices: Any = [self._device] if self._device else None
                promise: Outputs = torch.futures.Future(devices=devices)
                self._promise = promise
                # A future's `set_exception` only stores the exception as its value, which C++ takes
                # for a result, and DDP then crashes. A future from `then` does fail in C++ if its
                # callback raises. So we hand out one of those, whose callback waits for the
                # promise.
                self._future = promise.then(torch.futures.Future.wait)
            future = self._future
        if self._done:
            self._settle()
        return future

    def adopt_device(self) -> None:
        """Select the work's device on a thread of ours.

        torch's future would otherwise open a context on device 0, which is a new thread's device.
        """
        if self._device is not None:
            torch.accelerator.set_device_index(self._device.index)

    def _settle(self) -> None:
        """Complete the future, if there is one and it is still open. That runs its callbacks."""
        if (promise := self._promise) is None or promise.done():
            return
        # Any thread may get here, and the future would open a context on that thread's device.
        index = None if self._device is None else self._device.index
        with self._settling, torch.accelerator.device_index(index):
            if promise.done():
                return
            if self._error is None:
                promise.set_result(self._outputs)
            else:
                promise.set_exception(MpirpcError(str(self._error)))  # type: ignore[arg-type]

    def _block(self, seconds: float | None) -> None:
        deadline = math.inf if seconds is None else time.monotonic() + seconds
        # The sleeps are short, since an exception can stop another waiter between acquiring and
        # releasing `_running`, which would then stay locked.
        while not self._done:
            if (left := deadline - time.monotonic()) <= 0:
                raise self._still_running(seconds)
            if self._running.acquire(timeout=min(left, _LOOK_SECONDS)):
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

    def get_future(self) -> Outputs:
        futures: list[Any] = [work.get_future() for work in self._works]
        return torch.futures.collect_all(futures).then(lambda _: self.result())
