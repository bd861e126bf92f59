"""What the tests share that stop one of two ranks in memory, and see what both then get."""

import threading
import time
import traceback
from concurrent.futures import Future

import torch

from mpirpc._memory import views
from mpirpc._mpi import registry
from mpirpc.errors import MpirpcError
from tests.support import injection


class Alarm(RuntimeError):
    """What a handler may raise: an ordinary error, which code might take for its own."""


# A handler's exception can be told from others by its traceback. A bare one only by its class.
ERRORS = {injection.SIGNAL: Alarm, injection.BARE: injection.Injected}


class LatePeer:
    """Runs `action` on a thread, once another has waited for a while or `go` is called."""

    def __init__(self, action):
        self._result, self._due = Future(), threading.Event()
        self._made = time.monotonic()
        threading.Thread(target=self._run, args=[action], daemon=True).start()

    def _run(self, action):
        while not (self._due.wait(0.0005) or self._has_waited()):
            pass
        try:
            self._result.set_result(action())
        except BaseException as error:
            self._result.set_exception(error)

    def _has_waited(self):
        return any(began > self._made for _, began in registry.waits.copy().values())

    def go(self):
        self._due.set()

    def result(self):
        self.go()
        return self._result.result()


def attempt(action, *arguments, errors=MpirpcError):
    """The action's result, or the text of its clear failure."""
    try:
        return action(*arguments)
    except errors as error:
        return f"{type(error).__name__}: {error}"


def forget(error):
    """Let go of what an exception's frames hold, as the end of an `except` block does."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error.__traceback__, error = None, error.__context__


class Allocator:
    """Takes the place of `torch.empty` in `views`. The main thread's allocation number `fails` asks
    for more than any machine has, and the job guards all that succeed."""

    def __init__(self, monkeypatch):
        self.job, self.fails, self.count = None, None, 0
        monkeypatch.setattr(views, "torch", self)

    def __getattr__(self, name):
        return getattr(torch, name)

    def empty(self, shape, **options):
        if threading.current_thread() is threading.main_thread():
            self.count += 1
            if self.count == self.fails:
                torch.empty(1 << 60, dtype=torch.uint8)
        return self.job.guard(torch.empty(shape, **options))


def slow_to_set_its_group(monkeypatch):
    """Have `init_process_group` dawdle between making the default group and setting it."""
    c10d = torch.distributed.distributed_c10d
    update = c10d._update_default_pg
    monkeypatch.setattr(c10d, "_update_default_pg", lambda group: (time.sleep(0.1), update(group)))
