"""Show what each rank of a running job is doing, and whom it waits for."""

from __future__ import annotations

import argparse
import base64
import os
import pickle
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from collections.abc import Sequence

from mpirpc._mpi.health import diagnosis
from mpirpc._mpi.health.diagnosis import Findings
from mpirpc._process import family
from mpirpc._text import name_ranks
from mpirpc.cli import _ranks_here
from mpirpc.cli._ranks_here import Rank
from mpirpc.errors import MpirpcError

_SECONDS_FOR_SLURM = 90
_WHERE = (
    "Run this as the job's user on a host that has one of its ranks, or give a SLURM job's id with "
    "--job. A rank can be asked once it has imported mpirpc."
)


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="mpirpc status", description=__doc__)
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
            jobs = [_ranks_here.question(_chosen(options.pid), ask_other_hosts=True)]
        else:
            jobs = _through_slurm(options.job)
    except MpirpcError as error:
        print(f"mpirpc status: {error}", file=sys.stderr)
        return 1
    print("\n\n".join(diagnosis.render(*findings) for findings in jobs))
    return 0


def _jobs_here() -> list[list[Rank]]:
    jobs: dict[int | None, list[Rank]] = defaultdict(list)
    for rank in _ranks_here.find(family.own_processes()):
        starter = family.starter(rank.card.pid)
        if any(other.card.rank == rank.card.rank for other in jobs[starter]):
            starter = rank.card.pid  # programs that one shell started, with no launcher
        jobs[starter].append(rank)
    return list(jobs.values())


def _chosen(pid: int | None) -> list[Rank]:
    def has_pid(ranks: list[Rank]) -> bool:
        return any(pid in (r.card.pid, *family.ancestors(r.card.pid)) for r in ranks)

    jobs = [ranks for ranks in _jobs_here() if pid is None or has_pid(ranks)]
    if not jobs:
        what = "of yours runs on this host" if pid is None else f"is process {pid} or under it"
        raise MpirpcError(f"no rank {what}. {_WHERE}")
    if len(jobs) > 1:
        lines = [
            f"  mpirpc status {ranks[0].card.pid}   # {name_ranks(r.card.rank for r in ranks)}: "
            + shlex.join(ranks[0].card.command)[:200].replace("\n", " ")
            for ranks in jobs
        ]
        raise MpirpcError("\n".join(["several jobs run here. Name one:", *lines]))
    return jobs[0]


def _report_to_srun(job: int) -> None:
    """In short lines, since srun may cut long ones and mix them with another node's."""
    jobs = [ranks for ranks in _jobs_here() if ranks[0].card.slurm_job == str(job)]
    found = [(r[0].card.command, _ranks_here.question(r, ask_other_hosts=False)) for r in jobs]
    for line in base64.encodebytes(pickle.dumps(found)).decode().splitlines():
        print("status", line)


def _through_slurm(job: int) -> list[Findings]:
    """Ask on every node of the job, in a step beside its own."""
    listed = _run(["squeue", "--noheader", f"--jobs={job}", "--format=%T %D"]).split()
    if listed[:1] != ["RUNNING"]:
        raise MpirpcError(f"job {job} is not running: it is {(listed or ['over'])[0].lower()}")
    step = [f"--jobid={job}", "--overlap", "--mpi=none", "--label", "--cpus-per-task=1"]
    step += [f"--nodes={listed[1]}", f"--ntasks={listed[1]}", "--ntasks-per-node=1"]
    ours = [sys.executable, "-m", "mpirpc", "status", f"--job={job}", "--on-node"]
    by_node: dict[str, str] = defaultdict(str)
    for node, text in re.findall(r"^ *(\d+): status (\S+)$", _run(["srun", *step, *ours]), re.M):
        by_node[node] += text
    steps: list[tuple[list[str], Findings]] = []
    for text in by_node.values():
        for command, part in pickle.loads(base64.b64decode(text)):
            same = (
                f for c, f in steps if c == command and f.reports.keys().isdisjoint(part.reports)
            )
            if (findings := next(same, None)) is None:
                steps.append((command, part))
            else:
                findings.reports.update(part.reports)
                findings.silent.update(part.silent)
    if not steps:
        raise MpirpcError(f"no process of job {job} has imported mpirpc")
    return [findings for _, findings in steps]


def _run(command: list[str]) -> str:
    # Those of an allocation that this shell is in would change the step.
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
