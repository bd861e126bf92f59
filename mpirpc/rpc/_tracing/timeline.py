"""Writes every rank's spans to one file in Chrome's trace format, which Perfetto opens.

The file is written twice. During the run, `LiveTraceWriter` keeps it up to date, because a job that
fails gets no chance to gather its spans, and that is when a trace is most wanted. When the program
ends well, `start`'s `finish` gathers all spans, corrects them for the drift of the ranks' clocks,
writes the file anew, and prints a table of sums.

The ranks' clocks have unrelated origins, so each rank measures its offset from the first rank's.

There is no lock. The writer's thread only reads the tracer's list, to which the other threads only
append.
"""

from __future__ import annotations

import copy
import json
import os
import sys
import threading
import time
from array import array
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mpirpc._mpi import library
from mpirpc._mpi.mailbox import RankMailbox
from mpirpc._mpi.teams.create import open_subteam
from mpirpc._mpi.teams.members import Members, open_team_of
from mpirpc._mpi.teams.team import Team
from mpirpc._process.interrupts import uninterruptible
from mpirpc._text import log
from mpirpc.errors import LaunchError
from mpirpc.rpc._tracing import spans as recording
from mpirpc.rpc._tracing.spans import Span, Tracer

_START = b'{"traceEvents": [{"ph": "M", "name": "process_name", "pid": 0, '  # how ours begin

_ROUND_TRIPS = 20  # for each measurement of a clock's offset
_OPERATION = "aligning clocks"
_TICK = 0.1  # seconds between updates of the file; an abort leaves half a second
_SPANS_AT_ONCE = 500  # encoded in one go, which holds the GIL
_END = b"]}"
_FUNCTIONS_SHOWN = 10
Event = dict[str, Any]


def asked_for() -> str | None:
    """Return the path in MPIRPC_TRACE, "" if there is none, or None if tracing has begun."""
    return os.environ.get("MPIRPC_TRACE", "") if recording.tracer is None else None


def start_if_asked(wishes: list[str | None], comm: Members | None) -> None:
    """Start tracing if any rank asks for it, and none traces yet. Every rank calls this.

    `wishes` holds each rank's `asked_for()`. One rank's wish is enough, since a launcher may not
    pass the variable on to other hosts.
    """
    if None not in wishes and (path := next(filter(None, wishes), None)):
        start(Path(path).expanduser(), comm)


def start(path: Path, comm: Members | None = None) -> None:
    """Record from now on, and finish the file when the program ends. Every rank calls this."""
    path = path.absolute()  # the program may change folder
    team = open_team_of("tracing", comm)
    team.timeout = None
    if team.size < library.start().COMM_WORLD.size:  # other ranks may have a trace of their own
        path = path.with_name(f"{path.stem}-rank{team.job_ranks[0]}{path.suffix}")
    problem = team.broadcast(_cannot_write(path) if team.rank == 0 else None, "--trace")
    if problem:
        team.close()
        raise LaunchError(f"cannot write the trace to {path}: {problem}")
    tracer = recording.tracer = recording.Tracer()
    began, first_offset = time.monotonic(), _offset_from_first(team)
    origin = team.broadcast(began, "--trace") - first_offset
    writer = LiveTraceWriter(path, open_subteam(team, range(team.size), "tracing"), tracer, origin)

    def finish() -> None:
        team.barrier("--trace")
        writer.stop()
        # Clocks drift apart, so the offset is measured at the start and again now.
        drift = (_offset_from_first(team) - first_offset) / (time.monotonic() - began)

        def aligned(moment: float) -> float:
            return moment + first_offset + drift * (moment - began)

        spans = [s._replace(began=aligned(s.began), ended=aligned(s.ended)) for s in tracer.spans]
        everything = team.gather((spans, tracer.left_out), "--trace")
        team.close()
        if everything is not None:
            by_rank = [spans for spans, _ in everything]
            with path.open("w") as file:
                json.dump({"traceEvents": list(_all_events(by_rank, began))}, file)
            left_out = sum(count for _, count in everything)
            note = f"; {left_out:,} later events are left out" if left_out else ""
            print(f"{_summary(by_rank)}\nwrote {path}{note}", file=sys.stderr, flush=True)

    library.at_exit(finish)


def _cannot_write(path: Path) -> str | None:
    """Return why the trace cannot go to this path, or None. It may replace only another trace."""
    try:
        if path.is_file():
            with path.open("rb") as file:
                if file.read(len(_START)) not in (b"", _START):
                    return (
                        "that file exists, and is not a trace that mpirpc wrote. Name a new file, "
                        "as in --trace trace.json"
                    )
        path.open("a").close()
    except OSError as error:
        return error.strerror
    return None


@uninterruptible
def _offset_from_first(team: Team) -> float:
    """Return what to add to this rank's clock to get rank 0's. Every rank calls this.

    Each rank asks its parent in a binary tree for the time, several times over. It trusts the
    quickest round trip, and takes the answer to date from the middle of it.
    """
    comm, moment, offset = team.comm, array("d", [0.0]), 0.0
    if team.rank:
        parent, samples = (team.rank - 1) // 2, []
        for _ in range(_ROUND_TRIPS):
            asked = time.monotonic()
            requests = [comm.Irecv(moment, parent), comm.Isend(b"", parent)]
            team.wait(requests, _OPERATION, peers=[parent], keep=moment)
            answered = time.monotonic()
            samples.append((answered - asked, moment[0] - (asked + answered) / 2))
        offset = min(samples)[1]
    for child in range(2 * team.rank + 1, min(2 * team.rank + 3, team.size)):
        for _ in range(_ROUND_TRIPS):
            team.wait([comm.Irecv(bytearray(), child)], _OPERATION, peers=[child])
            moment[0] = time.monotonic() + offset
            team.wait([comm.Isend(moment, child)], _OPERATION, peers=[child], keep=moment)
    return offset


class LiveTraceWriter:
    """Keeps the trace's file valid and up to date while the job runs.

    A thread on each rank sends its new spans to the first rank, which appends them to the file.
    After the finished spans comes a *tail*: the handlers that are still running, and the JSON's
    closing brackets. Each update overwrites the tail.
    """

    def __init__(self, path: Path, team: Team, tracer: Tracer, origin: float) -> None:
        self._team, self._spans, self._path = team, tracer.spans, path
        self._mailbox, self._rows = RankMailbox(team.comm), TraceRows(team.rank, origin)
        self._running = tracer.running
        self._tails: dict[int, tuple[float, bytes]] = {}  # by rank, the latest tail and its time
        self._sent = 0  # how many of this rank's spans have been passed on
        self._written = 0  # the offset in the file at which the tail begins
        self._length = 0  # the size of the file
        self._file: int | None = None
        if team.rank == 0:
            self._file = os.open(path, os.O_WRONLY | os.O_TRUNC)
            self._write(f'{{"traceEvents": [{json.dumps(_process_title(0, "rank 0"))}'.encode())
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="mpirpc-trace", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Stop the thread, and wait until no update is in flight. Every rank calls this."""
        self._stopping.set()
        self._thread.join()
        team, mailbox = self._team, self._mailbox

        def drain() -> bool:
            mailbox.receive()
            return not (mailbox.behind() or mailbox.is_receiving())

        team.wait_for(drain, "--trace", peers=[0])
        team.enter("--trace")
        all_are_drained = team.comm.Ibarrier()
        team.wait_for(lambda: drain() and all_are_drained.Test(), "--trace")
        team.close()
        self._close()

    def _run(self) -> None:
        had_tail = False
        while not self._stopping.wait(_TICK):
            text, tail = self._take_new_spans()
            arrived = self._mailbox.receive()
            if text or tail or had_tail:
                # The tail is dated, because a short message can overtake a long one.
                update = text, (time.monotonic(), tail)
                if self._team.rank == 0:
                    arrived.append((0, update))
                else:
                    self._mailbox.send(0, update)
            had_tail = bool(tail)
            for rank, (_, dated) in arrived:
                self._tails[rank] = max(dated, self._tails.get(rank, dated))
            if arrived:
                self._write(b"".join(text for _, (text, _) in arrived))

    def _take_new_spans(self) -> tuple[bytes, bytes]:
        """Return, as JSON, the spans that have ended since the last call, and this rank's tail."""
        end, now, texts = len(self._spans), time.monotonic(), []
        slow = [
            span._replace(function=f"{span.function} (unfinished)", ended=now)
            for span in self._running.copy().values()
            if now - span.began > _TICK
        ]
        while self._sent < end:
            spans = self._spans[self._sent : min(end, self._sent + _SPANS_AT_ONCE)]
            self._sent += len(spans)
            texts.append(_encode(spans, self._rows))
        tail = _encode(slow[:_SPANS_AT_ONCE], copy.deepcopy(self._rows)) if slow else b""
        return b"".join(texts), tail

    def _write(self, text: bytes) -> None:
        """Write new spans over the old tail, and a new tail after them. Only the first rank
        does."""
        if self._file is None:
            return
        try:
            whole = b"".join([text, *(tail for _, tail in self._tails.values()), _END])
            # Pad with spaces, so that nothing is left of a longer tail.
            data, at = memoryview(whole.ljust(self._length - self._written)), self._written
            self._length = at + len(data)
            while data:
                count = os.pwrite(self._file, data, at)
                data, at = data[count:], at + count
            self._written += len(text)
        except OSError as error:
            log.warning("mpirpc: cannot add to the trace %s: %s", self._path, error.strerror)
            self._close()

    def _close(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None


def _encode(spans: list[Span], rows: TraceRows) -> bytes:
    """Return spans as items of a JSON list, with a comma in front."""
    events = [event for span in spans for event in rows.events(span, str(span.call))]
    return f",{json.dumps(events)[1:-1]}".encode()


class TraceRows:
    """Lays one rank's spans out in rows, which the format calls threads.

    Spans on one row may not overlap, so each takes the first row that is free. Calls and handlers
    have separate rows.
    """

    def __init__(self, rank: int, origin: float) -> None:
        self._rank, self._origin = rank, origin
        # By `is_handler`, when each row is free.
        self._ends: dict[bool, list[float]] = {True: [], False: []}

    def events(self, span: Span, arrow: int | str | None) -> Iterator[Event]:
        """Yield a span's events. A call and a handler with the same `arrow` are drawn joined."""
        rank, ends = self._rank, self._ends[span.is_handler]
        if not any(self._ends.values()):
            yield _process_title(rank, f"{span.worker} (rank {rank})")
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


def _process_title(rank: int, name: str) -> Event:
    return {"ph": "M", "name": "process_name", "pid": rank, "args": {"name": name}}


def _all_events(by_rank: list[list[Span]], origin: float) -> Iterator[Event]:
    """Yield the events of a whole trace. Each rank is shown as a process."""
    handled = {span.call for spans in by_rank for span in spans if span.is_handler}
    made = {span.call for spans in by_rank for span in spans if not span.is_handler}
    arrows = {call: number for number, call in enumerate(sorted(handled & made))}
    for rank, spans in enumerate(by_rank):
        if not spans:
            yield _process_title(rank, f"rank {rank}")
        rows = TraceRows(rank, origin)
        for span in sorted(spans, key=lambda span: span.began):
            yield from rows.events(span, arrows.get(span.call))


class _Totals:
    """The sums for one function."""

    calls = size = 0
    seconds = handler_seconds = 0.0


def _summary(by_rank: list[list[Span]]) -> str:
    """Return a table of the functions whose calls took the most time, as their callers saw it."""
    totals: dict[str, _Totals] = defaultdict(_Totals)
    for spans in by_rank:
        for span in spans:
            total, seconds = totals[span.name], span.ended - span.began
            if span.is_handler:
                total.handler_seconds += seconds
            else:
                total.calls += 1
                total.seconds += seconds
                total.size += span.size
    slowest = sorted(totals.items(), key=lambda item: -item[1].seconds)[:_FUNCTIONS_SHOWN]
    lines = [f"{'calls':>10} {'total s':>10} {'handler s':>10} {'bytes':>15}  function"]
    lines += [
        f"{it.calls:10,} {it.seconds:10.3f} {it.handler_seconds:10.3f} {it.size:15,}  {name}"
        for name, it in slowest
    ]
    return "\n".join(lines)
