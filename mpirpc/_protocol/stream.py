"""How far a stream's producer may run ahead of its consumer.

The consumer says how many items it has taken in all, so a word that is late or comes twice does no
harm. It says so for every half window. Once it has taken all that was made, it has therefore told
the producer of at least one of them, and neither waits for the other.
"""

from __future__ import annotations


class ProducerWindow:
    """The producer's count."""

    __slots__ = ("_ahead", "count", "limit")

    def __init__(self, ahead: int) -> None:
        self._ahead = ahead
        self.count = 0
        self.limit = ahead  # it may make an item while `count` is below this

    def on_taken(self, taken: int) -> None:
        self.limit = max(self.limit, taken + self._ahead)


class ConsumerWindow:
    """The consumer's count."""

    __slots__ = ("_batch", "count", "report_at")

    def __init__(self, ahead: int) -> None:
        self._batch = max(1, ahead // 2)
        self.count = 0
        self.report_at = self._batch  # when `count` is about to reach this, call `next_report`

    def next_report(self) -> int:
        """What the producer is to `on_taken`."""
        taken, self.report_at = self.report_at, self.report_at + self._batch
        return taken
