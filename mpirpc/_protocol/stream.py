"""Flow control for a stream: its producer may run at most `ahead` items before its consumer.

The consumer reports, in a TAKEN message, how many items it has read so far. Since that is a total
and not an increment, a report that is late or comes twice does no harm.

It reports after every half window. So by the time it has read a full window, it has sent at least
one report that lets the producer go on, and the two never wait for each other.
"""

from __future__ import annotations


class ProducerWindow:
    """How many items the producer has made, and how many it may make."""

    __slots__ = ("_ahead", "count", "limit")

    def __init__(self, ahead: int) -> None:
        self._ahead = ahead
        self.count = 0
        self.limit = ahead  # it may make another item while `count` is below this

    def on_taken(self, taken: int) -> None:
        """Move the limit, given the consumer's report that it has read `taken` items in all."""
        self.limit = max(self.limit, taken + self._ahead)


class ConsumerWindow:
    """How many items the consumer has read, and when it must next report that."""

    __slots__ = ("_batch", "count", "report_at")

    def __init__(self, ahead: int) -> None:
        self._batch = max(1, ahead // 2)
        self.count = 0
        self.report_at = self._batch  # call `next_report` when `count` is about to reach this

    def next_report(self) -> int:
        """Return the number to send in a TAKEN message, and schedule the report after it."""
        taken, self.report_at = self.report_at, self.report_at + self._batch
        return taken
