"""The thread on which a rank's `async def` handlers run. It starts with the first of them.

`_lock` guards the loop's start and end.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Coroutine
from typing import Any

from mpirpc.rpc._calls.loop import Apart, new_loop, run_until_stopped
from mpirpc.rpc._handles.future import call_soon_on
from mpirpc.rpc._threads.tenants import Tenant


class Coroutines(Tenant):
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread: threading.Thread | None = None
        self._is_stopped = False
        self._calls: set[object] = set()
        self._tasks: set[asyncio.Task[None]] = set()  # a loop does not keep them alive

    def spawn(self, coroutine: Coroutine[Any, Any, None], is_call: bool) -> None:
        apart = Apart(coroutine)
        with self._lock:
            if self._is_stopped:
                coroutine.close()
                return
            if self._loop is None:
                loop = new_loop()
                self._thread = threading.Thread(
                    target=run_until_stopped,
                    args=(loop, lambda: self._is_stopped),
                    name="mpirpc-async",
                    daemon=True,
                )
                self._thread.start()
                self._loop = loop
            if is_call:
                self._calls.add(apart)
            self._loop.call_soon_threadsafe(self._begin, apart)

    def _begin(self, apart: Apart) -> None:
        def forget(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            self._calls.discard(apart)

        task = asyncio.get_running_loop().create_task(apart)
        self._tasks.add(task)
        task.add_done_callback(forget)

    @property
    def is_idle(self) -> bool:
        return not self._calls

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
            if self._loop is not None:
                call_soon_on(self._loop, self._loop.stop)

    def join(self, seconds: float) -> None:
        if self._thread not in (None, threading.current_thread()):
            self._thread.join(seconds)
