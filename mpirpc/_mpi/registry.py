"""What this rank says about itself when asked: its teams, its waits and its threads' stacks.

There is no lock: each change is one operation on a dict, and readers work on copies.
"""

from __future__ import annotations

import sys
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from mpirpc._process import stacks

# The same on every member: the parent's id, a hash of the members, and how many such teams came
# before. The first two numbers are therefore the id of the root.
TeamId = tuple[int, ...]

MONITOR_THREAD = "mpirpc-monitor"
_RETIRED_KEPT = 64
_CLOSED_TEAMS_KEPT = 256


class Listed(Protocol):
    id: TeamId
    purpose: str
    collectives: int
    reporter: Callable[[], Any] | None

    def tell_lost(self) -> None: ...


class Wait(NamedTuple):
    team: TeamId
    purpose: str
    operation: str
    collective: int | None  # its number in the team; None for messages
    ranks: Sequence[int]  # in COMM_WORLD: the members, or the peers of the messages
    seconds: float = 0.0
    place: str = ""


class Report(NamedTuple):
    rank: int  # in COMM_WORLD
    exited: bool  # its program has ended, and it waits for the others to end
    collectives: int | None  # how many it has entered in the team asked about; None if unknown
    data: Any  # from that team's reporter
    waits: list[Wait]
    stacks: dict[str, str]  # by thread name
    all_collectives: dict[TeamId, int]
    all_data: dict[TeamId, Any]
    in_teams: bool = False  # so it can ask other ranks


teams: dict[TeamId, Listed] = {}
waits: dict[int, tuple[Wait, float]] = {}  # by thread, with the time at which each began
_closed: OrderedDict[TeamId, int] = OrderedDict()
_retired: OrderedDict[TeamId, Any] = OrderedDict()  # communicators that are yet to be freed
_missed: set[TeamId] = set()  # another rank gave up on a collective of these


def retire(team: TeamId, comm: Any) -> None:
    """Free a closed team's communicator, once others have had time to say that they missed us.

    MPI would reuse it for a later team, which would read what a failed collective left on it.
    """
    _retired[team] = comm
    if len(_retired) > _RETIRED_KEPT:
        team, comm = _retired.popitem(last=False)
        if team not in _missed and not _has_message(comm):
            comm.Free()


def _has_message(comm: Any) -> bool:
    try:
        return bool(comm.Iprobe())
    except RuntimeError:  # MPI's, after the death of a rank
        return True


def root_of(team: TeamId) -> int:
    return hash(team[:2])


def remove(team: Listed) -> None:
    """Take a team off the list. Others may still need to know how far this rank got in it."""
    _closed[team.id] = team.collectives
    if len(_closed) > _CLOSED_TEAMS_KEPT:
        _closed.popitem(last=False)
    teams.pop(team.id, None)


def last_closed(count: int) -> dict[TeamId, int]:
    return dict(list(_closed.items())[-count:])


def report(rank: int, team: TeamId, *, full: bool, exited: bool = False) -> Report:
    """This rank's report. One that is not `full` only says how far it got in `team`.

    That is asked by a rank whose collective is failing, and whose messages may lie here unread.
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
    shown = {} if exited else stacks.of_threads(frames)
    frames.clear()  # it holds this very frame: a cycle that would keep every thread's locals alive
    return Report(
        rank,
        exited,
        collectives,
        data.get(team),
        current_waits,
        shown,
        counts,
        data,
        bool(open_teams),
    )


def _ask(reporter: Callable[[], Any]) -> Any:
    try:
        return reporter()
    except Exception as error:
        return [f"could not report: {error!r}"]
