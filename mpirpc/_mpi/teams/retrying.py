"""Opens a team although its members have not all tried equally often.

A rank that never came to an attempt would meet that one on its next try, and stay one behind for
good. So if the rank that gave up is waiting again, this one goes on to its own next attempt.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from mpirpc._mpi.teams import opening
from mpirpc._mpi.teams.opening import Steps
from mpirpc._mpi.teams.team import Team
from mpirpc._mpi.waiting import wait_until

_SECONDS_TO_COME_BACK = 3.0


class _Superseded(Exception):
    pass


def run(attempt: Callable[[], tuple[Team, Steps]], timeout: float | None) -> Team:
    deadline = math.inf if timeout is None else time.monotonic() + timeout

    def follow_quitter(team: Team) -> None:
        seconds = min(_SECONDS_TO_COME_BACK, deadline - time.monotonic())
        if seconds > 0 and wait_until(lambda: _is_back(team), seconds):
            raise _Superseded

    while True:
        team, steps = attempt()
        try:
            return opening.run(team, _confirmed(team, steps), follow_quitter)
        except _Superseded:
            continue


def _confirmed(team: Team, steps: Steps) -> Steps:
    """MPI can finish a communicator with what a rank left behind when it gave up."""
    yield from steps
    yield lambda: True  # such a rank takes no step after this
    yield team.comm.Ibarrier().Test


def _is_back(team: Team) -> bool:
    quitter = team.quitter()
    reports = team.roll_call([team.job_ranks.index(quitter[0])]) if quitter else {}
    return any(
        wait.team != team.id
        and (wait.purpose, wait.collective, [*wait.ranks]) == (team.purpose, 0, [*team.job_ranks])
        for report in reports.values()
        for wait in report.waits
    )
