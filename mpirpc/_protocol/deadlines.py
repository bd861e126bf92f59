"""The deadlines of the calls that wait for an answer, in one heap."""

from __future__ import annotations

import heapq
import math

_SLACK = 64  # cancelled entries that are not worth rebuilding the heap for


class Deadlines:
    """Nearly every deadline is cancelled, and removing an entry from inside a heap is slow.

    So a cancelled deadline leaves only `_live`. Its entry stays in the heap until it reaches the
    top, or until cancelled entries outnumber live ones and the heap is rebuilt.
    """

    def __init__(self) -> None:
        self._live: dict[int, float] = {}
        self._heap: list[tuple[float, int]] = []

    def __len__(self) -> int:
        return len(self._live)

    def add(self, call_id: int, deadline: float) -> None:
        self._live[call_id] = deadline
        heapq.heappush(self._heap, (deadline, call_id))

    def cancel(self, call_id: int) -> None:
        live = self._live
        live.pop(call_id, None)
        if not live:
            self._heap.clear()
        elif len(self._heap) > 2 * len(live) + _SLACK:
            self._heap = sorted(zip(live.values(), live, strict=True))

    def next(self) -> float:
        """Return a time before which no deadline comes. It may be that of a cancelled one.

        This is safe to call without a lock, while another thread makes changes.
        """
        first = self._heap[:1]  # a test and then an index would race with `clear`
        return first[0][0] if first else math.inf

    def expire(self, now: float) -> list[int]:
        """Remove and return the calls whose time is up, earliest first."""
        expired = []
        while self._heap and self._heap[0][0] <= now:
            _, call_id = heapq.heappop(self._heap)
            if call_id in self._live:
                self.cancel(call_id)
                expired.append(call_id)
        return expired

    def check_invariants(self) -> None:
        assert {(at, call_id) for call_id, at in self._live.items()} <= set(self._heap)
        assert len(self._heap) <= (2 * len(self._live) + _SLACK if self._live else 0)
