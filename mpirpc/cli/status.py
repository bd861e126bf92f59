"""`mpirpc status`: shows what each rank of a running job is doing, and whom it waits for.

The command is no part of the job, and does not start MPI. It finds this host's ranks in /proc, and
asks each through the pipe that `_process/inquiry.py` describes. For the ranks of other hosts, it
has one local rank hold a roll call. With `--job`, it instead has srun start this command on every
node of a SLURM job, and merges what those print.

A lock on the first rank's file of answers keeps two commands from asking at the same time.
"""

from __future__ import annotations

import argparse
import base64
import contextlib
import fcntl
import itertools
import json
import os
import pickle
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mpirpc._mpi.health import diagnosis
from mpirpc._mpi.health.diagnosis import JobReport
from mpirpc._mpi.registry import Report
from mpirpc._mpi.waiting import wait_until
from mpirpc._process import inquiry, processes, stacks
from mpirpc._process.inquiry import RankInfo
from mpirpc._process.processes import Process
from mpirpc._text import name_ranks
from mpirpc.errors import MpirpcError

_SECONDS_FOR_RANK = 2.0
_SECONDS_FOR_JOB = 15.0
_SECONDS_FOR_DUMP = 0.5
_SECONDS_FOR_SLURM = 90
_ANSWER = re.compile(re.escape(inquiry.ANSWER) + rb"(\S+)\n")
_WHERE = (
    "Run this as the job's user on a host that has one of its ranks, or give a SLURM job's id with "
    "--job. A rank can be asked once it has imported mpirpc."
)


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="mpirpc status",
        description="Show what each rank of a running job is doing, and whom it waits for.",
    )
    which = parser.add_mutually_exclusive_group()
    which.add_argument("pid", nargs="?", type=int, help="of mpiexec or a rank, if several jobs run")
    which.add_argument("--job", type=int, metavar="ID", help="a SLURM job, from any of its hosts")
    parser.add_argument("--on-node", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    try:
        if options.on_node:
            _report_to_srun(options.job)
            return 0
        if options.job is None:
            jobs = [question(_chosen(options.pid), ask_other_hosts=True)]
        else:
            jobs = _through_slurm(options.job)
    except MpirpcError as error:
        print(f"mpirpc status: {error}", file=sys.stderr)
        return 1
    print("\n\n".join(diagnosis.render(job.reports, job.silent) for job in jobs))
    return 0


def _jobs_here() -> list[list[LocalRank]]:
    """Return this user's ranks on this host, grouped by job."""
    jobs: dict[int | None, list[LocalRank]] = defaultdict(list)
    for rank in find(processes.own_processes()):
        starter = processes.starter(rank.info.pid)
        if any(other.info.rank == rank.info.rank for other in jobs[starter]):
            starter = rank.info.pid  # programs that one shell started, with no launcher
        jobs[starter].append(rank)
    return list(jobs.values())


def _chosen(pid: int | None) -> list[LocalRank]:
    """Return the ranks of the job that `pid` belongs to, or of the only job if `pid` is None."""

    def has_pid(ranks: list[LocalRank]) -> bool:
        return any(pid in (r.info.pid, *processes.ancestors(r.info.pid)) for r in ranks)

    jobs = [ranks for ranks in _jobs_here() if pid is None or has_pid(ranks)]
    if not jobs:
        what = "of yours runs on this host" if pid is None else f"is process {pid} or under it"
        raise MpirpcError(f"no rank {what}. {_WHERE}")
    if len(jobs) > 1:
        lines = [
            f"  mpirpc status {ranks[0].info.pid}   # {name_ranks(r.info.rank for r in ranks)}: "
            + shlex.join(ranks[0].info.command)[:200].replace("\n", " ")
            for ranks in jobs
        ]
        raise MpirpcError("\n".join(["several jobs run here. Name one:", *lines]))
    return jobs[0]


def _report_to_srun(job: int) -> None:
    """Print the answers of this node's ranks for `_through_slurm` to read.

    They go as short lines of base64, since srun may cut long lines and mix them with another
    node's.
    """
    jobs = [ranks for ranks in _jobs_here() if ranks[0].info.slurm_job == str(job)]
    found = [(r[0].info.command, question(r, ask_other_hosts=False)) for r in jobs]
    for line in base64.encodebytes(pickle.dumps(found)).decode().splitlines():
        print("status", line)


def _through_slurm(job: int) -> list[JobReport]:
    """Ask on every node of the job, and return a report for each of its SLURM steps."""
    listed = _run(["squeue", "--noheader", f"--jobs={job}", "--format=%T %D"]).split()
    if listed[:1] != ["RUNNING"]:
        raise MpirpcError(f"job {job} is not running: it is {(listed or ['over'])[0].lower()}")
    step = [f"--jobid={job}", "--overlap", "--mpi=none", "--label", "--cpus-per-task=1"]
    step += [f"--nodes={listed[1]}", f"--ntasks={listed[1]}", "--ntasks-per-node=1"]
    ours = [sys.executable, "-m", "mpirpc", "status", f"--job={job}", "--on-node"]
    by_node: dict[str, str] = defaultdict(str)
    for node, text in re.findall(r"^ *(\d+): status (\S+)$", _run(["srun", *step, *ours]), re.M):
        by_node[node] += text
    steps: list[tuple[list[str], JobReport]] = []
    for text in by_node.values():
        for command, part in pickle.loads(base64.b64decode(text)):
            # Parts from two nodes are of one step if they ran the same command and have no rank in
            # common.
            same = (
                f for c, f in steps if c == command and f.reports.keys().isdisjoint(part.reports)
            )
            if (job_report := next(same, None)) is None:
                steps.append((command, part))
            else:
                job_report.reports.update(part.reports)
                job_report.silent.update(part.silent)
    if not steps:
        raise MpirpcError(f"no process of job {job} has imported mpirpc")
    return [job_report for _, job_report in steps]


def _run(command: list[str]) -> str:
    # Leave out the variables of any allocation that this shell is in, which would change srun's
    # step.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("SLURM_") or name.startswith(("SLURM_CONF", "SLURM_JWT"))
    }
    try:
        result = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            env=environment,
            timeout=_SECONDS_FOR_SLURM,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise MpirpcError(f"cannot run SLURM's {command[0]}: {error}") from error
    if result.returncode:
        raise MpirpcError(f"{command[0]} failed: {result.stderr.strip()}")
    return result.stdout


class LocalRank(NamedTuple):
    """A rank on this host. `file` is its file of answers, whose first `info_bytes` hold `info`."""

    info: RankInfo
    file: Path
    info_bytes: int

    def written(self) -> bytes:
        """Return what the rank has written since the last question."""
        try:
            return self.file.read_bytes()[self.info_bytes :]
        except OSError:
            return b""

    def answer(self) -> Any:
        """Return the rank's latest answer, or None if there is none yet."""
        found = _ANSWER.findall(self.written())
        return pickle.loads(base64.b64decode(found[-1])) if found else None

    def ask(self, question: bytes) -> None:
        with contextlib.suppress(OSError):  # it has just ended
            os.truncate(self.file, self.info_bytes)
            pipe = os.open(self.file.with_name(str(self.info.pipe)), os.O_WRONLY | os.O_NONBLOCK)
            with open(pipe, "wb", buffering=0) as file:
                file.write(question)


def find(pids: Iterator[int]) -> list[LocalRank]:
    """Return the ranks among these processes, in the order of their numbers."""
    ranks = []
    for pid in pids:
        with contextlib.suppress(OSError):
            for link in list((processes.PROC / str(pid) / "fd").iterdir()):
                if rank := _rank_behind(link, pid):
                    ranks.append(rank)
                    break
    # A child that a rank started before MPI has the rank's variables, and so claims the same
    # number. Leave out every process that has such an ancestor.
    pids_of = {(rank.info.rank, rank.info.pid) for rank in ranks}
    ranks = [
        rank
        for rank in ranks
        if not any((rank.info.rank, pid) in pids_of for pid in _up_to_starter(rank.info.pid))
    ]
    return sorted(ranks, key=lambda rank: rank.info.rank)


def _up_to_starter(pid: int) -> Iterator[int]:
    starter = processes.starter(pid)
    return itertools.takewhile(lambda each: each != starter, processes.ancestors(pid))


def _rank_behind(link: Path, pid: int) -> LocalRank | None:
    """Return the rank if this descriptor of the process is its file of answers, or else None."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        if os.path.basename(os.readlink(link)).startswith(inquiry.FILE_PREFIX) and link.is_file():
            with link.open("rb") as file:
                line = file.readline()
            info = RankInfo(*json.loads(line))
            if info.pid == processes.pid_as_it_sees_it(pid):  # else a child that inherited the file
                return LocalRank(info._replace(pid=pid), link, len(line))
    return None


def question(ranks: Sequence[LocalRank], ask_other_hosts: bool) -> JobReport:
    """Ask these ranks of one job. With `ask_other_hosts`, one of them also asks all the rest."""
    job_report = JobReport({}, {})
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # someone else may be asking
            fcntl.flock(stack.enter_context(ranks[0].file.open("rb")), fcntl.LOCK_EX)
        for rank in ranks:
            rank.ask(inquiry.ABOUT_RANK)
        wait_until(lambda: all(_ANSWER.search(r.written()) for r in ranks), _SECONDS_FOR_RANK)
        answers = {rank.info.rank: rank.answer() for rank in ranks}
        able = [r for r in ranks if isinstance(it := answers[r.info.rank], Report) and it.in_teams]
        if ask_other_hosts and able:
            able[0].ask(inquiry.ABOUT_JOB)
            if wait_until(able[0].answer, _SECONDS_FOR_JOB):
                heard = able[0].answer()
                job_report = heard if isinstance(heard, JobReport) else job_report
        mute = [rank for rank in ranks if answers[rank.info.rank] is None]
        _have_stacks_dumped(mute)
        for rank in ranks:
            _add(job_report, rank, answers[rank.info.rank])
    return job_report


def _have_stacks_dumped(ranks: Sequence[LocalRank]) -> None:
    """Signal the ranks that did not answer, so that `faulthandler` writes their stacks."""
    running = [r for r in ranks if r.info.dumps and _process_of(r).state() == "running"]
    for rank in running:
        with contextlib.suppress(OSError):
            os.kill(rank.info.pid, inquiry.DUMP_SIGNAL)
    if running:
        wait_until(lambda: False, _SECONDS_FOR_DUMP)  # nothing marks the end of a dump


def _process_of(rank: LocalRank) -> Process:
    return Process.current()._replace(pid=rank.info.pid)


def _add(job_report: JobReport, rank: LocalRank, answer: Any) -> None:
    """Add a rank's own answer to the report. That is a `Report`, only its stacks, or None."""
    number = rank.info.rank
    job_report.silent.pop(number, None)
    if answer is None:
        answer = stacks.from_dump(rank.written().decode(errors="replace"))
        process = _process_of(rank)
        busy = "holds the GIL in a long call" if answer else "is exiting, or holds the GIL"
        reason = {"running": busy, "stopped": "is stopped"}.get(process.state(), "has just ended")
        job_report.silent[number] = f"{reason} (process {process.pid} on {process.host})"
    if not isinstance(answer, Report):
        answer = Report(
            rank=number,
            exited=False,
            collectives=None,
            data=None,
            waits=[],
            stacks=answer,
            all_collectives={},
            all_data={},
        )
    job_report.reports[number] = answer
