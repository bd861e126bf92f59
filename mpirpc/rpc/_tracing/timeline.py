"""Gathers every rank's calls into one timeline that Perfetto opens, and prints their sums."""

from __future__ import annotations

import json
import os
import sys
import time
from array import array
from pathlib import Path

from mpirpc._mpi import library
from mpirpc._mpi.teams.create import open_subteam
from mpirpc._mpi.teams.members import Members, open_team_of
from mpirpc._mpi.teams.team import Team
from mpirpc._process.interrupts import uninterruptible
from mpirpc.errors import LaunchError
from mpirpc.rpc._tracing import spans as recording
from mpirpc.rpc._tracing.draft import Draft
from mpirpc.rpc._tracing.events import events, summary

_START = b'{"traceEvents": [{"ph": "M", "name": "process_name", "pid": 0, '  # of all our traces


def asked_for() -> str | None:
    return os.environ.get("MPIRPC_TRACE", "") if recording.tracer is None else None


def start_if_asked(wishes: list[str | None], comm: Members | None) -> None:
    """Given each rank's `asked_for`, since a launcher may not pass a variable to other hosts."""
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
    began, first_offset = time.monotonic(), offset_from_first(team)
    origin = team.broadcast(began, "--trace") - first_offset
    draft = Draft(path, open_subteam(team, range(team.size), "tracing"), tracer, origin)

    def finish() -> None:
        team.barrier("--trace")
        draft.stop()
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


_ROUND_TRIPS = 20
_OPERATION = "aligning clocks"


@uninterruptible
def offset_from_first(team: Team) -> float:
    """What to add to this rank's clock to get rank 0's. Every rank calls this.

    Each asks its parent in a binary tree, and trusts the quickest round trip.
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
