"""Compares the ranks' monotonic clocks, which on different hosts have nothing in common."""

from __future__ import annotations

import time
from array import array

from mpirpc._mpi.teams.team import Team
from mpirpc._process.interrupts import uninterruptible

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
