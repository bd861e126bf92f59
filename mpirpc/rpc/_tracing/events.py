"""Spans as events of Chrome's trace format, which Perfetto opens, and as a table of sums."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from mpirpc.rpc._tracing.spans import Span

_FUNCTIONS_SHOWN = 10

Event = dict[str, Any]


class Rows:
    """One rank's. Spans on one row may not overlap, so each takes the first row that is free."""

    def __init__(self, rank: int, origin: float) -> None:
        self._rank, self._origin = rank, origin
        self._ends: dict[bool, list[float]] = {True: [], False: []}

    def events(self, span: Span, arrow: int | str | None) -> Iterator[Event]:
        """A call and its handler are joined if they have the same `arrow`."""
        rank, ends = self._rank, self._ends[span.is_handler]
        if not any(self._ends.values()):
            yield title(rank, f"{span.worker} (rank {rank})")
        row = next((at for at, end in enumerate(ends) if end <= span.began), len(ends))
        kind = "handler" if span.is_handler else "call"
        place: Event = {"pid": rank, "tid": (rank << 20) + 2 * row + 1 + (not span.is_handler)}
        if row == len(ends):
            yield {"ph": "M", "name": "thread_name", **place, "args": {"name": f"{kind}s"}}
        ends[row : row + 1] = [span.ended]
        place["ts"] = round((span.began - self._origin) * 1e6, 1)
        details = {"from" if span.is_handler else "to": span.peer, "bytes": span.size}
        yield {
            "ph": "X",
            "cat": kind,
            "name": span.name,
            **place,
            "dur": round((span.ended - span.began) * 1e6, 1),
            "args": details | {"why": span.unanswered} if span.unanswered else details,
        }
        if arrow is not None:
            end = {"ph": "f", "bp": "e"} if span.is_handler else {"ph": "s"}
            yield {**end, "cat": "rpc", "name": "rpc", "id": arrow, **place}


def title(rank: int, name: str) -> Event:
    return {"ph": "M", "name": "process_name", "pid": rank, "args": {"name": name}}


def events(by_rank: list[list[Span]], origin: float) -> Iterator[Event]:
    """A process for each rank, and an arrow from a call to its handler."""
    handled = {span.call for spans in by_rank for span in spans if span.is_handler}
    made = {span.call for spans in by_rank for span in spans if not span.is_handler}
    arrows = {call: number for number, call in enumerate(sorted(handled & made))}
    for rank, spans in enumerate(by_rank):
        if not spans:
            yield title(rank, f"rank {rank}")
        rows = Rows(rank, origin)
        for span in sorted(spans, key=lambda span: span.began):
            yield from rows.events(span, arrows.get(span.call))


def summary(by_rank: list[list[Span]]) -> str:
    """The functions whose calls took longest, from sending to the answer."""
    totals: dict[str, list[float]] = defaultdict(lambda: [0, 0, 0, 0])
    for spans in by_rank:
        for span in spans:
            total, seconds = totals[span.name], span.ended - span.began
            if span.is_handler:
                total[2] += seconds
            else:
                total[0] += 1
                total[1] += seconds
                total[3] += span.size
    slowest = sorted(totals.items(), key=lambda item: -item[1][1])[:_FUNCTIONS_SHOWN]
    lines = [f"{'calls':>10} {'total s':>10} {'handler s':>10} {'bytes':>15}  function"]
    lines += [f"{n:10,} {s:10.3f} {h:10.3f} {b:15,}  {name}" for name, (n, s, h, b) in slowest]
    return "\n".join(lines)
