"""Turns the answers to a roll call into text: who waits for whom, where and for how long.

The text goes into timeout errors, `mpirpc.diagnose()` and `mpirpc status`. This file has no state.
"""

from __future__ import annotations

import dataclasses
import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from mpirpc._mpi import library, registry
from mpirpc._mpi.health import monitor_thread
from mpirpc._mpi.health.monitor_thread import ROLL_CALL_SECONDS
from mpirpc._mpi.registry import Report, Wait
from mpirpc._process import children, inquiry
from mpirpc._process.interrupts import uninterruptible
from mpirpc._text import name_ranks

if TYPE_CHECKING:
    from mpirpc._mpi.health.membership import Membership

_RANKS_DESCRIBED = 4  # at most, in the message of an error
_RANKS_LISTED = 3  # if more ranks than this do the same, they share a line


class JobReport(NamedTuple):
    """What a roll call of the whole job found. Ranks are those of COMM_WORLD."""

    reports: dict[int, Report]
    silent: dict[int, str]  # why each rank has not answered


@dataclasses.dataclass(frozen=True)
class _TeamWait:
    """A rank's wait in a team. Like a reporter's records, its text reads well after "rank 3"."""

    what: str
    seconds: float
    place: str

    def __str__(self) -> str:
        called_from = f", called from {self.place}" if self.place else ""
        return f"{self.what} for {self.seconds:.1f} s{called_from}"


@uninterruptible
def diagnose(timeout: float = ROLL_CALL_SECONDS) -> str:
    """Return text that says what each rank is doing, and what it is waiting for.

    It asks every rank that shares RPC or a process group with this one.

    Args:
        timeout: Seconds to wait for their answers. Ranks that stay silent are named as such.
    """
    if not registry.teams:
        return "Nothing of mpirpc is running on this rank."
    return render(*ask_everyone(timeout))


def ask_everyone(timeout: float = ROLL_CALL_SECONDS) -> JobReport:
    """Hold a roll call of every rank that shares an active monitor with this one."""
    me = library.start().COMM_WORLD.rank
    reports = {me: registry.report(me, (), full=True)}
    silent: dict[int, str] = {}
    for monitor in monitor_thread.monitors.copy().values():
        if monitor.teams:
            known = reports.keys() | silent.keys()
            ranks = [rank for rank, name in enumerate(monitor.job_ranks) if name not in known]
            answers = monitor_thread.roll_call(monitor, ranks, (), timeout, full=True)
            reports |= {report.rank: report for report in answers.values()}
            silent |= {
                monitor.job_ranks[r]: monitor.why_silent(r) for r in ranks if r not in answers
            }
    return JobReport(reports, silent)


inquiry.answers[inquiry.ABOUT_JOB] = ask_everyone


def describe(team: Membership, ranks: Sequence[int], timeout: float = ROLL_CALL_SECONDS) -> str:
    """Return what the first few of these ranks of `team` are doing, for the message of an error."""
    ranks = ranks[:_RANKS_DESCRIBED]
    answers = team.roll_call(ranks, timeout)
    silent = {team.job_ranks[rank]: team.why_silent(rank) for rank in ranks if rank not in answers}
    return render({report.rank: report for report in answers.values()}, silent)


def render(reports: Mapping[int, Report], silent: Mapping[int, str]) -> str:
    """Return what each rank is doing, and then the stacks. Ranks are those of COMM_WORLD."""
    return "\n".join([*_activity_lines(reports, silent), *_stack_lines(reports)])


def _activity_lines(reports: Mapping[int, Report], silent: Mapping[int, str]) -> list[str]:
    """Ranks that do the same, apart from how long, share their lines if there are many of them."""
    alike: dict[tuple[str, ...], dict[int, list[object]]] = {}
    for rank in sorted({*reports, *silent}):
        activities = _activities(rank, reports, silent)
        untimed = tuple(str(_without_seconds(each)) for each in activities)
        alike.setdefault(untimed, {})[rank] = activities
    by_first_rank: dict[int, list[str]] = {}
    for group in alike.values():
        if len(group) <= _RANKS_LISTED:
            for rank, activities in group.items():
                by_first_rank[rank] = [f"rank {rank} {each}" for each in activities]
        else:
            longest = max(group.values(), key=lambda records: [*map(_seconds_of, records)])
            by_first_rank[min(group)] = [f"each of {name_ranks(group)} {each}" for each in longest]
    return [line for rank in sorted(by_first_rank) for line in by_first_rank[rank]]


def _fields_of(record: Any) -> dict[str, Any]:
    """Return a dataclass's fields by name. Any other record, such as a string, has none."""
    fields = dataclasses.fields(record) if dataclasses.is_dataclass(record) else ()
    return {field.name: getattr(record, field.name) for field in fields}


def _without_seconds(record: Any) -> object:
    """Return the record with 0 in its field `seconds`, and in that of any record inside it."""
    changes = {
        name: 0.0 if name == "seconds" else _without_seconds(value)
        for name, value in _fields_of(record).items()
    }
    return dataclasses.replace(record, **changes) if changes else record


def _seconds_of(record: object) -> float:
    """Return the field `seconds` of the record, or of a record inside it, or else 0."""
    fields = _fields_of(record)
    return fields.get("seconds") or max(map(_seconds_of, fields.values()), default=0.0)


def _stack_lines(reports: Mapping[int, Report]) -> list[str]:
    """Each distinct stack is shown once, since in a large job most threads are in a few places.

    Child processes are listed apart from threads, even where their stacks are equal.
    """
    lines: list[str] = []
    places: dict[tuple[str, str], dict[int, list[str]]] = {}
    for rank in sorted(reports):
        for thread, stack in reports[rank].stacks.items():
            kind = "children" if thread.startswith(children.PREFIX) else "threads"
            places.setdefault((kind, stack), {}).setdefault(rank, []).append(thread)
    for (kind, stack), threads in places.items():
        first, *more = dict.fromkeys(name for names in threads.values() for name in names)
        title = f"{first} and {len(more)} more {kind}" if more else first
        lines += ["", f"{name_ranks(threads)}, {title}:", textwrap.indent(stack.rstrip(), "  ")]
    return lines


def _activities(
    rank: int, reports: Mapping[int, Report], silent: Mapping[int, str]
) -> list[object]:
    """Return one record for each thing that the rank is doing. `str` turns a record into text."""
    if rank in silent:
        return [silent[rank]]
    if reports[rank].exited:
        return ["has exited"]
    activities: list[object] = [_waiting(wait, reports, silent) for wait in reports[rank].waits]
    for data in reports[rank].all_data.values():
        activities += data if isinstance(data, list) else [data]
    return activities or ["is not waiting in mpirpc"]


def _waiting(wait: Wait, reports: Mapping[int, Report], silent: Mapping[int, str]) -> _TeamWait:
    """Describe a wait. For a collective, it names only the ranks that may not have entered it."""

    def is_absent(rank: int) -> bool:
        if wait.collective is None or rank in silent:
            return True
        return (
            rank in reports and reports[rank].all_collectives.get(wait.team, -1) < wait.collective
        )

    absent = [rank for rank in wait.ranks if is_absent(rank)]
    whom = f" for {name_ranks(absent)}" if absent else ""
    number = f", collective {wait.collective}" if wait.collective else ""
    what = f"waits{whom} in {wait.operation} ({wait.purpose}{number})"
    return _TeamWait(what, wait.seconds, wait.place)
