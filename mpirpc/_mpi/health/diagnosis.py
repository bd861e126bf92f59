"""Puts roll calls into words: who waits for whom, where and for how long."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from mpirpc._mpi import library, registry
from mpirpc._mpi.health import monitor_thread
from mpirpc._mpi.health.monitor_thread import ROLL_CALL_SECONDS
from mpirpc._mpi.registry import Report, Wait
from mpirpc._process import inquiry
from mpirpc._process.interrupts import uninterruptible
from mpirpc._text import name_ranks

if TYPE_CHECKING:
    from mpirpc._mpi.health.membership import Membership

_RANKS_DESCRIBED = 4  # in the message of an error
_RANKS_LISTED = 3  # with more that do the same, they share a line
_SECONDS = re.compile(r"for ([0-9.]+) s\b")


class JobReport(NamedTuple):
    reports: dict[int, Report]
    silent: dict[int, str]  # why each rank has not answered


@uninterruptible
def diagnose(timeout: float = ROLL_CALL_SECONDS) -> str:
    """Ask every rank that shares RPC or a process group with this one what it is doing.

    Args:
        timeout: Seconds to wait for their answers. Ranks that stay silent are named as such.

    Returns:
        Text that says what each is waiting for.
    """
    if not registry.teams:
        return "Nothing of mpirpc is running on this rank."
    return render(*ask_everyone(timeout))


def ask_everyone(timeout: float = ROLL_CALL_SECONDS) -> JobReport:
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
    """What the first few of these ranks of `team` are doing, for the message of an error."""
    ranks = ranks[:_RANKS_DESCRIBED]
    answers = team.roll_call(ranks, timeout)
    silent = {team.job_ranks[rank]: team.why_silent(rank) for rank in ranks if rank not in answers}
    return render({report.rank: report for report in answers.values()}, silent)


def render(reports: Mapping[int, Report], silent: Mapping[int, str]) -> str:
    """First what each rank waits for, then the stacks. Ranks are those of COMM_WORLD."""
    alike: dict[tuple[str, ...], dict[int, list[str]]] = {}
    for rank in sorted({*reports, *silent}):
        doings = [silent[rank]] if rank in silent else _activities(reports[rank], reports, silent)
        alike.setdefault(tuple(_SECONDS.sub("", each) for each in doings), {})[rank] = doings
    by_first_rank: dict[int, list[str]] = {}
    for group in alike.values():
        if len(group) <= _RANKS_LISTED:
            by_first_rank |= {r: [f"rank {r} {it}" for it in its] for r, its in group.items()}
        else:
            longest = max(group.values(), key=lambda it: [*map(float, _SECONDS.findall(str(it)))])
            by_first_rank[min(group)] = [f"each of {name_ranks(group)} {it}" for it in longest]
    lines = [line for rank in sorted(by_first_rank) for line in by_first_rank[rank]]

    # In a large job most threads are in one of a few places.
    places: dict[str, dict[int, list[str]]] = {}
    for rank in sorted(reports):
        for thread, stack in reports[rank].stacks.items():
            places.setdefault(stack, {}).setdefault(rank, []).append(thread)
    for stack, threads in places.items():
        first, *more = dict.fromkeys(name for names in threads.values() for name in names)
        title = f"{first} and {len(more)} more threads" if more else first
        lines += ["", f"{name_ranks(threads)}, {title}:", textwrap.indent(stack.rstrip(), "  ")]
    return "\n".join(lines)


def _activities(
    report: Report, reports: Mapping[int, Report], silent: Mapping[int, str]
) -> list[str]:
    if report.exited:
        return ["has exited"]
    doings = [_waiting(wait, reports, silent) for wait in report.waits]
    for data in report.all_data.values():
        doings += map(str, data) if isinstance(data, list) else [str(data)]
    return doings or ["is not waiting in mpirpc"]


def _waiting(wait: Wait, reports: Mapping[int, Report], silent: Mapping[int, str]) -> str:
    def is_absent(rank: int) -> bool:
        if wait.collective is None or rank in silent:
            return True
        return (
            rank in reports and reports[rank].all_collectives.get(wait.team, -1) < wait.collective
        )

    absent = [rank for rank in wait.ranks if is_absent(rank)]
    whom = f" for {name_ranks(absent)}" if absent else ""
    number = f", collective {wait.collective}" if wait.collective else ""
    place = f", called from {wait.place}" if wait.place else ""
    return (
        f"waits{whom} in {wait.operation} ({wait.purpose}{number}) for {wait.seconds:.1f} s{place}"
    )
