"""Gathers every rank's calls into one timeline that Perfetto opens, and sums them up."""

from __future__ import annotations

import json
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mpirpc._mpi import library
from mpirpc._mpi.teams.clocks import offset_from_first
from mpirpc._mpi.teams.create import open_team
from mpirpc.errors import LaunchError
from mpirpc.rpc._tracing import spans as recording
from mpirpc.rpc._tracing.spans import Span

_FUNCTIONS_SHOWN = 10


def start(path: Path) -> None:
    """Record from now on, and write the file when the program ends. Every rank calls this."""
    path = path.absolute()  # the program may change folder
    team = open_team("tracing", timeout=None)
    problem = team.broadcast(_cannot_write(path) if team.rank == 0 else None, "--trace")
    if problem:
        team.close()
        raise LaunchError(f"cannot write the trace to {path}: {problem}")
    tracer = recording.tracer = recording.Tracer()
    began, first_offset = time.monotonic(), offset_from_first(team)

    def finish() -> None:
        team.barrier("--trace")
        # Clocks drift, so the offset is measured at both ends.
        drift = (offset_from_first(team) - first_offset) / (time.monotonic() - began)

        def aligned(moment: float) -> float:
            return moment + first_offset + drift * (moment - began)

        spans = [s._replace(began=aligned(s.began), ended=aligned(s.ended)) for s in tracer.spans]
        everything = team.gather((spans, tracer.left_out), "--trace")
        team.close()
        if everything is not None:
            by_rank = [spans for spans, _ in everything]
            with path.open("w") as file:
                json.dump({"traceEvents": list(events(by_rank, began))}, file)
            left_out = sum(count for _, count in everything)
            note = f"; {left_out:,} later events are left out" if left_out else ""
            print(f"{summary(by_rank)}\nwrote {path}{note}", file=sys.stderr, flush=True)

    library.at_exit(finish)


def _cannot_write(path: Path) -> str | None:
    try:
        path.open("a").close()
    except OSError as error:
        return error.strerror
    return None


def events(by_rank: list[list[Span]], origin: float) -> Iterator[dict[str, Any]]:
    """Chrome's trace format: a process for each rank, and an arrow from a call to its handler."""
    handled = {span.call for spans in by_rank for span in spans if span.is_handler}
    made = {span.call for spans in by_rank for span in spans if not span.is_handler}
    arrows = {call: number for number, call in enumerate(sorted(handled & made))}
    for rank, spans in enumerate(by_rank):
        title = f"{spans[0].worker} (rank {rank})" if spans else f"rank {rank}"
        yield {"ph": "M", "name": "process_name", "pid": rank, "args": {"name": title}}
        # Spans on one row may not overlap, so each takes the first row that is free.
        row_ends: dict[bool, list[float]] = {True: [], False: []}
        for span in sorted(spans, key=lambda span: span.began):
            ends = row_ends[span.is_handler]
            row = next((at for at, end in enumerate(ends) if end <= span.began), len(ends))
            kind = "handler" if span.is_handler else "call"
            place = {"pid": rank, "tid": (rank << 20) + 2 * row + 1 + (not span.is_handler)}
            if row == len(ends):
                yield {"ph": "M", "name": "thread_name", **place, "args": {"name": f"{kind}s"}}
            ends[row : row + 1] = [span.ended]
            place["ts"] = round((span.began - origin) * 1e6, 1)  # type: ignore[assignment]
            yield {
                "ph": "X",
                "cat": kind,
                "name": span.function,
                **place,
                "dur": round((span.ended - span.began) * 1e6, 1),
                "args": {"from" if span.is_handler else "to": span.peer, "bytes": span.size},
            }
            if span.call in arrows:
                end = {"ph": "f", "bp": "e"} if span.is_handler else {"ph": "s"}
                yield {**end, "cat": "rpc", "name": "rpc", "id": arrows[span.call], **place}


def summary(by_rank: list[list[Span]]) -> str:
    """The functions whose calls took longest, from sending to the answer."""
    totals: dict[str, list[float]] = defaultdict(lambda: [0, 0, 0, 0])
    for spans in by_rank:
        for span in spans:
            total, seconds = totals[span.function], span.ended - span.began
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
