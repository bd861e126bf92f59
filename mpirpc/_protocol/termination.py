"""Detects the moment when every rank has called `shutdown`, and no call is in flight or running.

A barrier is not enough, because a rank that is idle now can be given work by a message that is
still on its way. So the ranks count the messages that they have sent and received, and add up those
counts in waves.

The ranks form a tree. In a wave, each rank waits until its children have reported and it is idle
itself, and then reports its subtree's totals to its parent. One wave with sent equal to received
proves nothing, since the ranks are counted at different times. But if the next wave gives the same
totals, no rank can have done anything between the two, and the root ends the job.

A generator that waits for news in the middle of an item keeps its rank busy until its stream is
closed, and no stream may be closed while a handler somewhere can still read it. So a rank also
reports when it is busy only on behalf of streams, and says that it is *unfinished*. Each report has
a mark, which changes whenever the rank starts other work. If two waves in a row have the same
marks, no such work is left, and the root has all ranks close their streams.

When a rank is lost, the others start again in a tree without it, and leave their traffic with it
out of their counts. Each message names the ranks that its sender knew to be lost, so the waves of
different trees never mix.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from typing import Any

ARITY = 8

# The kinds of message: a subtree's totals on their way up, and the root's three verdicts on
# their way down. A message is (kind, the lost ranks, the wave's number, content).
_REPORT, _NEXT, _CLOSE_STREAMS, _DONE = range(4)

Outgoing = list[tuple[int, Any]]  # (rank, a message of plain values)
_Totals = tuple[int, ...]  # the sums of the four arguments of `report`


class Termination:
    """One rank's part in the waves.

    The rank may `receive` at any time, but calls `report` only once it is in shutdown. Both methods
    return the messages that it must send.
    """

    def __init__(self, rank: int, size: int) -> None:
        self._rank = rank
        self._size = size
        # The children's totals, by the lost ranks and the wave's number. A child may be ahead of
        # this rank in hearing of a loss.
        self._reports: dict[tuple[Any, int], list[_Totals]] = {}
        self.done = False
        self.must_close_streams = False  # the rank resets this when it has closed them
        self._begin(())

    def _begin(self, lost: tuple[int, ...]) -> None:
        self.lost = lost
        self._parent, self._children = self._place(lost)
        self._wave = 0
        self._reported = False
        self._last_totals: _Totals | None = None
        # True if the last wave was balanced, so that this one may end the job. The rank should then
        # send no message that it can do without, since any would spoil the wave.
        self.confirming = False

    def _place(self, lost: tuple[int, ...]) -> tuple[int | None, list[int]]:
        """Return this rank's parent and children, in the tree of the ranks that are not `lost`."""

        def rank_at(position: int) -> int:
            # A position counts only live ranks, and `lost[at] - at` of those are below `lost[at]`.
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
        """Whether the current wave is waiting for nothing but this rank's own `report`."""
        heard = len(self._reports.get((self.lost, self._wave), ()))
        return not (self.done or self._reported) and heard == len(self._children)

    def report(
        self, sent: int, received: int, is_unfinished: bool = False, mark: int = 0
    ) -> Outgoing:
        """Add this rank's counts to a wave that is `due`.

        They must have been taken while it was idle, unless it `is_unfinished`. `mark` never falls.
        """
        below = self._reports.pop((self.lost, self._wave), ())
        totals = tuple(map(sum, zip((sent, received, is_unfinished, mark), *below, strict=True)))
        if self._parent is not None:
            self._reported = True
            return [(self._parent, (_REPORT, self.lost, self._wave, totals))]
        sent, received, unfinished, mark = totals
        last, self._last_totals = self._last_totals, totals
        quiet = sent == received and not unfinished
        if quiet and last == totals:
            verdict = _DONE
        elif unfinished and last is not None and last[-1] == mark:
            verdict = _CLOSE_STREAMS
        else:
            verdict = _NEXT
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
        self.must_close_streams |= kind == _CLOSE_STREAMS
        return [(child, message) for child in self._children]
