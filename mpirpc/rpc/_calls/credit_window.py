"""Holds a caller back while too many of its calls wait in one queue of a callee.

Each worker's pool is such a queue, and so is each actor. If they shared an account, one busy actor
would hold up all other calls to its worker. `_protocol/credit.py` has the rules of an account.

An asynchronous call pays as it is sent. A blocking call normally pays nothing, since a thread can
have only one at a time. But a thread that gives up on call after call could still flood the callee.
So a blocking call pays when its caller gives up on it, and blocking calls wait only once such
payments have used up the credit.

`_lock` guards the accounts. The methods that wait must be called from a critical section.
"""

from __future__ import annotations

import threading

from mpirpc._protocol import wire
from mpirpc._protocol.credit import Credit
from mpirpc.rpc._calls.endpoint import Endpoint
from mpirpc.rpc._handles.future import Call, Queue
from mpirpc.rpc._threads.events import Latch

_FEW_ACCOUNTS = 256  # with no more than these, it is not worth looking for those of dead actors


class CreditWindow:
    def __init__(self, size: int, endpoint: Endpoint) -> None:
        self.size = size
        self.overdrawn: set[Queue] = set()  # the queues for which even blocking calls must wait
        self._wait, self._rrefs = endpoint.scheduler.wait_in_critical_section, endpoint.rrefs
        self._lock = threading.RLock()
        self._accounts: dict[Queue, Credit] = {}
        self._prune_at = _FEW_ACCOUNTS
        self._asked: dict[int, tuple[Queue, Credit]] = {}  # by call id, until its CREDIT comes
        self._gone: set[int] = set()  # workers to which calls fail at once, so that none waits
        self._changed = Latch()  # set and replaced whenever a waiting call may be able to go

    def _open(self, queue: Queue) -> Credit:
        """Open an account. Now and then, forget those of actors that have no handle here."""
        if len(self._accounts) >= self._prune_at:
            for old in [*self._accounts]:
                if old[1] is not None and old[1] not in self._rrefs.counts:
                    del self._accounts[old]
            self._prune_at = max(_FEW_ACCOUNTS, 2 * len(self._accounts))
        credit = self._accounts[queue] = Credit(self.size)
        return credit

    def pay(self, call: Call, may_wait: bool = True) -> int | None:
        """Wait for credit, and pay for a call.

        Return the flags to send the call with, or None if its deadline came first.
        """
        while True:
            with self._lock:
                credit = self._accounts.get(call.queue) or self._open(call.queue)
                if credit.available > 0 or not may_wait:
                    call.batch = credit.batch
                    if not credit.spend(call.id, call.size):
                        return 0
                    self._asked[call.id] = call.queue, credit
                    return wire.RETURN_CREDIT
                if call.to in self._gone:
                    return 0
                changed = self._changed
            if not self._wait(changed, call.deadline):
                return None

    def await_credit(self, call: Call) -> bool:
        """Wait for credit, but pay nothing. Return False if the call's deadline came first."""
        while True:
            with self._lock:
                credit, changed = self._accounts.get(call.queue), self._changed
                if credit is None or credit.available > 0 or call.to in self._gone:
                    return True
            if not self._wait(changed, call.deadline):
                return False

    def pay_late(self, call: Call) -> bool:
        """Pay for a blocking call that nobody waits for any more.

        Return True if the callee must be asked for a CREDIT.
        """
        with self._lock:
            must_ask = self.pay(call, may_wait=False) == wire.RETURN_CREDIT
            if self._accounts[call.queue].available <= 0 and call.to not in self._gone:
                self.overdrawn.add(call.queue)
            return must_ask

    def await_room(self, call: Call) -> bool:
        """Wait until a blocking call may be sent. Return False if its deadline came first."""
        while True:
            with self._lock:
                if call.queue not in self.overdrawn:
                    return True
                changed = self._changed
            if not self._wait(changed, call.deadline):
                return False

    def take_back(self, call_id: int) -> bool:
        """Act on a CREDIT. Return False if that call was not paid for in this window."""
        with self._lock:
            if call_id not in self._asked:
                return False
            queue, credit = self._asked.pop(call_id)
            credit.started(call_id)
            self._reopen(queue, credit)
            return True

    def refund(self, call: Call) -> None:
        """Take back the credit of a call that its callee has dropped."""
        with self._lock:
            batch, call.batch = call.batch, None
            if batch is not None and (credit := self._accounts.get(call.queue)) is not None:
                credit.refund(batch, call.size)
                self._reopen(call.queue, credit)

    def waive(self, callee: int) -> None:
        with self._lock:
            self._gone.add(callee)
            self.overdrawn = {queue for queue in self.overdrawn if queue[0] != callee}
            self._wake()

    def _reopen(self, queue: Queue, credit: Credit) -> None:
        if credit.available > 0:
            self.overdrawn.discard(queue)
            self._wake()

    def _wake(self) -> None:
        changed, self._changed = self._changed, Latch()
        changed.set()
