"""What this rank says about itself when asked: its teams, its waits and its threads' stacks.

Teams and waits enter themselves here, and `report` puts them together for a roll call or for
`mpirpc status`. The communicators of closed teams are also kept here until it is safe to free them.

There is no lock: each change is one operation on a dict, and readers work on copies.
"""

from __future__ import annotations

import sys
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from mpirpc._process import children, stacks

# A team's id is the same on every member. It is the parent's id, if the team has a parent, followed
# by a hash of the members and by a count of the teams that these members have made. So the first
# two numbers are the id of the root team: the ancestor that has no parent.
TeamId = tuple[int, ...]

MONITOR_THREAD = "mpirpc-monitor"
_RETIRED_KEPT = 64
_CLOSED_TEAMS_KEPT = 256


class Listed(Protocol):
    """What the registry needs of a team. `health/membership.py` describes the members."""

    id: TeamId
    purpose: str
    collectives: int
    reporter: Callable[[], Any] | None

    def tell_lost(self) -> None: ...


class Wait(NamedTuple):
    """A wait for other ranks that is in progress on some thread."""

    team: TeamId
    purpose: str
    operation: str
    collective: int | None  # its number in the team; None for messages
    ranks: Sequence[int]  # in COMM_WORLD: the members, or the peers of the messages
    seconds: float = 0.0  # how long it has lasted; `report` fills this in, and `place`
    place: str = ""  # the innermost line of the user's code on the waiting thread


class Report(NamedTuple):
    """A rank's answer to a roll call, which may be about one team in particular."""

    rank: int  # in COMM_WORLD
    exited: bool  # its program has ended, and it waits for the others to end
    collectives: int | None  # how many it has entered in the team asked about; None if unknown
    data: Any  # from that team's reporter
    waits: list[Wait]
    stacks: dict[str, str]  # by thread name
    all_collectives: dict[TeamId, int]  # `collectives` for every team, open or lately closed
    all_data: dict[TeamId, Any]  # `data` for every open team that has a reporter
    in_teams: bool = False  # it has an open team, and so can ask other ranks


teams: dict[TeamId, Listed] = {}  # the open ones
waits: dict[int, tuple[Wait, float]] = {}  # by thread, with the time at which each began
_closed: OrderedDict[TeamId, int] = OrderedDict()  # how many collectives this rank entered in each
_retired: OrderedDict[TeamId, Any] = OrderedDict()  # communicators that are yet to be freed
_missed: set[TeamId] = set()  # teams in which another rank has given up on a collective


def retire(team: TeamId, comm: Any, second_comm: Any = None) -> None:
    """Queue a closed team's communicator to be freed, and free the oldest one if many are queued.

    Freeing it at once would be unsafe. Another rank may have started a collective that this rank
    never entered, and MPI would reuse the communicator for a later team, which would then read that
    collective's messages. The delay gives that rank time to tell us (see `report`). A communicator
    that may have such messages is never freed.
    """
    _retired[team] = comm, second_comm
    if len(_retired) > _RETIRED_KEPT:
        team, (comm, second_comm) = _retired.popitem(last=False)
        if team not in _missed and not _has_message(comm):
            comm.Free()
            if second_comm is not None:
                second_comm.Free()


def _has_message(comm: Any) -> bool:
    try:
        return bool(comm.Iprobe())
    except RuntimeError:  # MPI's, after the death of a rank
        return True


def root_of(team: TeamId) -> int:
    """Return a number that names the team's root team, the same on every rank."""
    return hash(team[:2])


def remove(team: Listed) -> None:
    """Take a team off the list. Others may still need to know how far this rank got in it."""
    _closed[team.id] = team.collectives
    if len(_closed) > _CLOSED_TEAMS_KEPT:
        _closed.popitem(last=False)
    teams.pop(team.id, None)


def last_closed(count: int) -> dict[TeamId, int]:
    """Return how many collectives this rank entered in each of the last `count` closed teams."""
    return dict(list(_closed.items())[-count:])


def report(rank: int, team: TeamId, *, full: bool, exited: bool = False) -> Report:
    """Return this rank's report. Unless it is `full`, it only says how far the rank got in `team`.

    The short report is asked for by a rank whose collective is failing. Messages of that collective
    may lie here unread, so the question also marks the team's communicator as never to be freed.
    """
    listed = teams.get(team)
    collectives = _closed.get(team) if listed is None else listed.collectives
    if not full:
        if listed is not None or team in _retired:
            _missed.add(team)
        return Report(rank, exited, collectives, None, [], {}, {}, {})
    frames, now, open_teams = sys._current_frames(), time.monotonic(), teams.copy()
    current_waits = [
        wait._replace(seconds=now - began, place=stacks.users_place(frames.get(thread)))
        for thread, (wait, began) in waits.copy().items()
    ]
    counts = {**_closed.copy(), **{key: each.collectives for key, each in open_teams.items()}}
    data = {key: _ask(reporter) for key, each in open_teams.items() if (reporter := each.reporter)}
    shown = {} if exited else stacks.of_threads(frames) | children.busy_stacks()
    frames.clear()  # it holds this very frame: a cycle that would keep every thread's locals alive
    return Report(
        rank=rank,
        exited=exited,
        collectives=collectives,
        data=data.get(team),
        waits=current_waits,
        stacks=shown,
        all_collectives=counts,
        all_data=data,
        in_teams=bool(open_teams),
    )


def _ask(reporter: Callable[[], Any]) -> Any:
    try:
        return reporter()
    except Exception as error:
        return [f"could not report: {error!r}"]
