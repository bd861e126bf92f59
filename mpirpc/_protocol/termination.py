"""Finds the moment when every rank has called `shutdown` and nothing is in flight or running.

The ranks form a tree. In a wave, each waits for its children and until it is idle, then reports
its subtree's totals of messages sent and received. The root ends the job when two waves in a row
give the same two equal totals: no rank can have done anything between them.

When a rank is lost, the others begin again in a tree without it, and leave their traffic with it
out of their counts. Messages name the ranks that their sender knew as lost, so that waves of
different trees never mix.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from typing import Any

ARITY = 8

_REPORT, _NEXT, _DONE = range(3)

Outgoing = list[tuple[int, Any]]  # (rank, a message of plain values)


class Termination:
    """One rank's part. It may `receive` at any time, and calls `report` once it is in shutdown."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank = rank
        self._size = size
        self._reports: dict[tuple[Any, int], list[tuple[int, int]]] = {}
        self.done = False
        self._begin(())

    def _begin(self, lost: tuple[int, ...]) -> None:
        self.lost = lost
        self._parent, self._children = self._place(lost)
        self._wave = 0
        self._reported = False
        self._last_totals: tuple[int, int] | None = None
        self.confirming = False  # the last wave found quiet, so send nothing that can be left out

    def _place(self, lost: tuple[int, ...]) -> tuple[int | None, list[int]]:
        """This rank's parent and children, in the tree of the ranks that are not `lost`."""

        def rank_at(position: int) -> int:
            # `lost[at] - at` ranks are alive below `lost[at]`.
            return position + bisect_right(range(len(lost)), position, key=lambda at: lost[at] - at)

        position = self._rank - bisect_left(lost, self._rank)
        below = range(ARITY * position + 1, ARITY * position + ARITY + 1)
        children = [rank_at(at) for at in below if at < self._size - len(lost)]
        return rank_at((position - 1) // ARITY) if position else None, children

    def lose(self, rank: int) -> None:
        at = bisect_left(self.lost, rank)
        if self.lost[at : at + 1] != (rank,):
            self._begin((*self.lost[:at], rank, *self.lost[at:]))

    @property
    def due(self) -> bool:
        """Whether the wave waits for nothing here but this rank's `report`."""
        heard = len(self._reports.get((self.lost, self._wave), ()))
        return not (self.done or self._reported) and heard == len(self._children)

    def report(self, sent: int, received: int) -> Outgoing:
        """Add this rank's counts, taken while it was idle, to a wave that is `due`."""
        for below in self._reports.pop((self.lost, self._wave), ()):
            sent, received = sent + below[0], received + below[1]
        if self._parent is not None:
            self._reported = True
            return [(self._parent, (_REPORT, self.lost, self._wave, (sent, received)))]
        quiet = sent == received
        verdict = _DONE if quiet and self._last_totals == (sent, received) else _NEXT
        self._last_totals = (sent, received)
        return self.receive((verdict, self.lost, self._wave + 1, quiet))

    def receive(self, message: Any) -> Outgoing:
        kind, lost, wave, content = message
        if kind == _REPORT:
            self._reports.setdefault((lost, wave), []).append(content)
            return []
        if kind == _DONE:
            self.done = True
            return [(child, message) for child in self._place(lost)[1]]
        if lost != self.lost:
            return []
        self._wave, self._reported, self.confirming = wave, False, content
        return [(child, message) for child in self._children]
