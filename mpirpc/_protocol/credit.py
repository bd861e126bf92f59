"""Flow control: bounds the calls that a caller has sent to a callee and that have not started.

The caller spends credit on each call, and gets it back when the call's handler starts. Returning it
when the call is received would bound nothing, since the callee's queue could still grow. Returning
it with the answer would deadlock a server that collects many calls before it answers any.

A callee starts one caller's calls in order. So the caller asks for a CREDIT message for only one
call in each quarter of the window, and that message returns the credit of the calls before it too.
The callee keeps no state at all. A call that is cancelled before then gives its own credit back at
once, and is taken out of that sum.
"""

from __future__ import annotations

BYTES_PER_CREDIT = 1 << 16  # a call costs one credit, and one more for each this many bytes


class Batch:
    """The calls whose credit one CREDIT message returns."""

    cost = 0  # what they have spent, and have not got back


class Credit:
    """One caller's account with one queue of a callee."""

    __slots__ = ("_asked", "_full_batch", "available", "batch")

    def __init__(self, window: int) -> None:
        self.available = window  # a call may be sent while this is positive, whatever it costs
        self.batch = Batch()  # the next call joins this one
        self._full_batch = max(1, window // 4)
        self._asked: dict[int, Batch] = {}  # by the id of the call that has asked for its CREDIT

    def spend(self, call_id: int, size: int) -> bool:
        """Pay for a call of `size` bytes. Return True if it must ask its callee for a CREDIT."""
        cost = 1 + size // BYTES_PER_CREDIT
        self.available -= cost
        self.batch.cost += cost
        if self.batch.cost < self._full_batch:
            return False
        self._asked[call_id], self.batch = self.batch, Batch()
        return True

    def started(self, call_id: int) -> None:
        """Take back the credit of a call that has asked for it, and of the calls before it."""
        batch = self._asked.pop(call_id)
        self.available += batch.cost
        batch.cost = 0

    def refund(self, batch: Batch, size: int) -> None:
        """Take back the credit of one cancelled call, unless its batch has returned it already."""
        cost = min(1 + size // BYTES_PER_CREDIT, batch.cost)
        self.available += cost
        batch.cost -= cost
