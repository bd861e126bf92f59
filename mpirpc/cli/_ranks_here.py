"""Finds the ranks on this host and questions them: the other side of `_process/inquiry.py`."""

from __future__ import annotations

import base64
import contextlib
import fcntl
import itertools
import json
import os
import pickle
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mpirpc._mpi.health.diagnosis import Findings
from mpirpc._mpi.registry import Report
from mpirpc._mpi.waiting import wait_until
from mpirpc._process import family, inquiry, stacks
from mpirpc._process.inquiry import Card
from mpirpc._process.processes import Process

_SECONDS_FOR_RANK = 2.0
_SECONDS_FOR_JOB = 15.0
_SECONDS_FOR_DUMP = 0.5
_ANSWER = re.compile(re.escape(inquiry.ANSWER) + rb"(\S+)\n")


class Rank(NamedTuple):
    card: Card
    file: Path
    card_bytes: int

    def written(self) -> bytes:
        try:
            return self.file.read_bytes()[self.card_bytes :]
        except OSError:
            return b""

    def answer(self) -> Any:
        found = _ANSWER.findall(self.written())
        return pickle.loads(base64.b64decode(found[-1])) if found else None

    def ask(self, question: bytes) -> None:
        with contextlib.suppress(OSError):  # it has just ended
            os.truncate(self.file, self.card_bytes)
            pipe = os.open(self.file.with_name(str(self.card.pipe)), os.O_WRONLY | os.O_NONBLOCK)
            with open(pipe, "wb", buffering=0) as file:
                file.write(question)


def find(pids: Iterator[int]) -> list[Rank]:
    ranks = []
    for pid in pids:
        with contextlib.suppress(OSError):
            for link in list((family.PROC / str(pid) / "fd").iterdir()):
                if rank := _rank_behind(link, pid):
                    ranks.append(rank)
                    break
    # A child that a rank started before MPI has its rank's variables, and takes itself for it.
    pids_of = {(rank.card.rank, rank.card.pid) for rank in ranks}
    ranks = [
        rank
        for rank in ranks
        if not any((rank.card.rank, pid) in pids_of for pid in _up_to_starter(rank.card.pid))
    ]
    return sorted(ranks, key=lambda rank: rank.card.rank)


def _up_to_starter(pid: int) -> Iterator[int]:
    starter = family.starter(pid)
    return itertools.takewhile(lambda each: each != starter, family.ancestors(pid))


def _rank_behind(link: Path, pid: int) -> Rank | None:
    with contextlib.suppress(OSError, ValueError, TypeError):
        if os.path.basename(os.readlink(link)).startswith(inquiry.FILE_PREFIX) and link.is_file():
            with link.open("rb") as file:
                line = file.readline()
            if (card := Card(*json.loads(line))).pid == pid:  # else a child that inherited it
                return Rank(card, link, len(line))
    return None


def question(ranks: Sequence[Rank], ask_other_hosts: bool) -> Findings:
    """What these ranks of one job say, and if wanted what one of them hears from the rest."""
    findings = Findings({}, {})
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # someone else may be asking
            fcntl.flock(stack.enter_context(ranks[0].file.open("rb")), fcntl.LOCK_EX)
        for rank in ranks:
            rank.ask(inquiry.ABOUT_RANK)
        wait_until(lambda: all(_ANSWER.search(r.written()) for r in ranks), _SECONDS_FOR_RANK)
        answers = {rank.card.rank: rank.answer() for rank in ranks}
        able = [r for r in ranks if isinstance(it := answers[r.card.rank], Report) and it.in_teams]
        if ask_other_hosts and able:
            able[0].ask(inquiry.ABOUT_JOB)
            if wait_until(able[0].answer, _SECONDS_FOR_JOB):
                heard = able[0].answer()
                findings = heard if isinstance(heard, Findings) else findings
        mute = [rank for rank in ranks if answers[rank.card.rank] is None]
        _have_stacks_dumped(mute)
        for rank in ranks:
            _add(findings, rank, answers[rank.card.rank])
    return findings


def _have_stacks_dumped(ranks: Sequence[Rank]) -> None:
    running = [r for r in ranks if r.card.dumps and _process_of(r).state() == "running"]
    for rank in running:
        with contextlib.suppress(OSError):
            os.kill(rank.card.pid, inquiry.DUMP_SIGNAL)
    if running:
        wait_until(lambda: False, _SECONDS_FOR_DUMP)  # a dump has no mark at its end


def _process_of(rank: Rank) -> Process:
    return Process.current()._replace(pid=rank.card.pid)


def _add(findings: Findings, rank: Rank, answer: Any) -> None:
    number = rank.card.rank
    findings.silent.pop(number, None)
    if answer is None:
        answer, process = (
            stacks.from_dump(rank.written().decode(errors="replace")),
            _process_of(rank),
        )
        busy = "holds the GIL in a long call" if answer else "is exiting, or holds the GIL"
        reason = {"running": busy, "stopped": "is stopped"}.get(process.state(), "has just ended")
        findings.silent[number] = f"{reason} (process {process.pid} on {process.host})"
    if not isinstance(answer, Report):
        answer = Report(number, False, None, None, [], answer, {}, {})
    findings.reports[number] = answer
