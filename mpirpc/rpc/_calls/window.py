"""Holds a caller back while too many of its calls wait to start on one worker.

A call that is not waited for pays as it is sent. A blocking call pays only if its caller gives up
on it, and is held back only once such calls have used up the credit.
"""

from __future__ import annotations

import functools
import threading
from collections import defaultdict

from mpirpc._protocol import wire
from mpirpc._protocol.credit import Credit
from mpirpc.rpc._handles.future import Call
from mpirpc.rpc._threads.events import Latch
from mpirpc.rpc._threads.scheduler import Scheduler


class Window:
    def __init__(self, size: int, scheduler: Scheduler) -> None:
        self.size = size
        self.overdrawn: set[int] = set()  # workers to which blocking calls must wait too
        self._wait = scheduler.wait_in_step
        self._lock = threading.RLock()
        self._accounts: defaultdict[int, Credit] = defaultdict(functools.partial(Credit, size))
        self._gone: set[int] = set()  # a call to these fails at once, so none waits
        self._changed = Latch()

    def pay(self, call: Call, may_wait: bool = True) -> int | None:
        """Wait for credit and pay. Returns the call's flags, or None if its time ran out."""
        while True:
            with self._lock:
                credit, changed = self._accounts[call.to], self._changed
                if credit.available > 0 or not may_wait:
                    return wire.RETURN_CREDIT if credit.spend(call.id, call.size) else 0
                if call.to in self._gone:
                    return 0
            if not self._wait(changed, call.deadline):
                return None

    def await_credit(self, call: Call) -> bool:
        """Wait as `pay` does, and pay nothing. False if its time ran out."""
        while True:
            with self._lock:
                if self._accounts[call.to].available > 0 or call.to in self._gone:
                    return True
                changed = self._changed
            if not self._wait(changed, call.deadline):
                return False

    def pay_late(self, call: Call) -> bool:
        """Pay for a call that nobody waits for any more. True if credit must be asked back."""
        with self._lock:
            credit = self._accounts[call.to]
            must_ask = credit.spend(call.id, call.size)
            if credit.available <= 0 and call.to not in self._gone:
                self.overdrawn.add(call.to)
            return must_ask

    def await_room(self, call: Call) -> bool:
        """For a blocking call. False if its time ran out."""
        while True:
            with self._lock:
                if call.to not in self.overdrawn:
                    return True
                changed = self._changed
            if not self._wait(changed, call.deadline):
                return False

    def take_back(self, callee: int, call_id: int) -> bool:
        """This call has started. False if it was not paid for here."""
        with self._lock:
            credit = self._accounts[callee]
            if not credit.started(call_id):
                return False
            if credit.available > 0:
                self._reopen(callee)
            return True

    def waive(self, callee: int) -> None:
        with self._lock:
            self._gone.add(callee)
            self._reopen(callee)

    def _reopen(self, callee: int) -> None:
        self.overdrawn.discard(callee)
        changed, self._changed = self._changed, Latch()
        changed.set()
