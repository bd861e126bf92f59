"""Bounds the calls that one rank has sent to another and that have not started there.

Credit returns when a handler starts. On reply would deadlock servers that answer in batches, and
on receipt would bound nothing. A callee starts one caller's calls in order, so the caller asks
for word of only some of them, and the callee keeps no state.
"""

from __future__ import annotations

BYTES_PER_CREDIT = 1 << 16


class Credit:
    """One caller's account with one callee."""

    __slots__ = ("_asked", "_batch", "_unasked", "available")

    def __init__(self, window: int) -> None:
        self.available = window  # a call may go while this is positive, whatever it costs
        self._batch = max(1, window // 4)
        self._unasked = 0
        self._asked: dict[int, int] = {}

    def spend(self, call_id: int, size: int) -> bool:
        """Pay for a call of so many bytes. True if the callee must say when it starts."""
        cost = 1 + size // BYTES_PER_CREDIT
        self.available -= cost
        self._unasked += cost
        if self._unasked < self._batch:
            return False
        self._asked[call_id], self._unasked = self._unasked, 0
        return True

    def started(self, call_id: int) -> bool:
        """Take back the credit of this call and those before it. False if none was asked for."""
        cost = self._asked.pop(call_id, 0)
        self.available += cost
        return cost > 0
