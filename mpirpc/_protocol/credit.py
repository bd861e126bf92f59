"""Flow control: bounds the calls that a caller has sent to a callee and that have not started.

The caller spends credit on each call, and gets it back when the call's handler starts. Returning it
when the call is received would bound nothing, since the callee's queue could still grow. Returning
it with the answer would deadlock a server that collects many calls before it answers any.

A callee starts one caller's calls in order. So the caller asks for a CREDIT message for only one
call in each quarter of the window, and that message returns the credit of the calls before it too.
The callee keeps no state at all.
"""

from __future__ import annotations

BYTES_PER_CREDIT = 1 << 16  # a call costs one credit, and one more for each this many bytes


class Credit:
    """One caller's account with one callee."""

    __slots__ = ("_asked", "_batch", "_unasked", "available")

    def __init__(self, window: int) -> None:
        self.available = window  # a call may be sent while this is positive, whatever it costs
        self._batch = max(1, window // 4)
        self._unasked = 0  # spent since the last call for which a CREDIT was requested
        self._asked: dict[int, int] = {}  # by call id, the credit that its CREDIT will return

    def spend(self, call_id: int, size: int) -> bool:
        """Pay for a call of `size` bytes. Return True if it must ask its callee for a CREDIT."""
        cost = 1 + size // BYTES_PER_CREDIT
        self.available -= cost
        self._unasked += cost
        if self._unasked < self._batch:
            return False
        self._asked[call_id], self._unasked = self._unasked, 0
        return True

    def started(self, call_id: int) -> bool:
        """Take back the credit of this call and of the calls before it.

        Return False if this account has not asked for a CREDIT for that call.
        """
        cost = self._asked.pop(call_id, 0)
        self.available += cost
        return cost > 0
