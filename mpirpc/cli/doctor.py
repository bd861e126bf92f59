"""`mpirpc doctor`: reports on the MPI set-up, alone or under a launcher, and says what to fix.

`_facts.py` and `_gpus.py` find things out, `_advice.py` judges them, and this file prints both.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from mpirpc._mpi import library
from mpirpc._mpi.teams.create import open_team
from mpirpc._mpi.teams.team import Team
from mpirpc._process import launcher
from mpirpc._text import name_ranks
from mpirpc.cli import _advice, _facts
from mpirpc.cli._advice import spread
from mpirpc.errors import MpirpcError

_HOSTS_LISTED = 8


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="mpirpc doctor",
        description="Check the MPI set-up. Start it the way that you start your jobs.",
    )
    parser.add_argument(
        "--checkpoint", type=Path, metavar="DIR", help="a folder that all ranks must share"
    )
    parser.add_argument(
        "--timeout", type=float, default=120, help="seconds to wait for other ranks (default: 120)"
    )
    options = parser.parse_args(arguments)
    try:
        launcher.gpu_route()  # raises for a bad value, as `init_rpc` would even with no GPU
        team = open_team("doctor", timeout=options.timeout)
        status = _examine(team, options.checkpoint)
    except MpirpcError as error:
        sys.stderr.write(f"error: {error}\n")
        return 1
    team.close()
    library.exit_together()
    return status


def _examine(team: Team, checkpoints: Path | None) -> int:
    """Run the checks on all ranks, print the report on rank 0, and return the exit status."""
    ranks = team.allgather(_facts.gather(team.rank), "gathering the facts")
    trips = _facts.time_round_trips(team, [facts.host for facts in ranks])
    folder = checkpoints or Path()
    problems = _facts.try_folder(team, folder)
    findings = _advice.advise(ranks) + _advice.about_folder(problems, checkpoints is not None)
    routes: list[tuple[str, str]] = []
    if not any(each.is_fatal for each in findings) and all(facts.gpus for facts in ranks):
        from mpirpc.cli import _gpus  # only now is torch known to work

        routes, more = _gpus.examine(team, [facts.host for facts in ranks])
        findings += team.broadcast(more, "the GPU check")
    if team.rank == 0:
        rows = _rows(ranks, trips) + routes
        verdict = "not usable" if problems else "usable"
        rows.append(("folder", f"{folder.absolute()} is {verdict} by all"))
        lines = [f"{title:14}{text}" for title, text in rows]
        for is_fatal, problem, cure in sorted(findings, key=lambda finding: not finding.is_fatal):
            lines += ["", f"{'error' if is_fatal else 'warning'}: {problem}", f"    {cure}"]
        if not findings:
            lines += ["", "No problems found."]
        print("\n".join(lines), flush=True)
    team.barrier("the end of the report")
    return int(any(finding.is_fatal for finding in findings))


def _rows(ranks: list[_facts.Facts], trips: list[_facts.RoundTrip]) -> list[tuple[str, str]]:
    def origin(facts: _facts.Facts) -> str:
        return facts.mpi_file + (f" (the {facts.wheel} wheel)" if facts.wheel else "")

    launch = launcher.find_launch(os.environ)
    hosts = _advice.group(ranks, lambda facts: facts.host)
    listed = [f"{host} ({name_ranks(members)})" for host, members in hosts.items()]
    more = ", ..." if listed[_HOSTS_LISTED:] else ""
    rows = [
        ("MPI library", spread(ranks, lambda facts: facts.mpi)),
        ("loaded from", spread(ranks, origin)),
        ("thread level", "MPI_THREAD_MULTIPLE"),  # or MPI would not have started
        ("launcher", launch.launcher if launch else "none"),
        ("ranks", str(len(ranks))),
        ("hosts", f"{len(hosts)}: {', '.join(listed[:_HOSTS_LISTED])}{more}"),
        ("cores a rank", spread(ranks, lambda facts: f"{len(facts.cores)} of {facts.host_cores}")),
        ("Python", spread(ranks, lambda facts: facts.python)),
        ("mpirpc", spread(ranks, lambda facts: facts.mpirpc)),
        ("torch", spread(ranks, lambda facts: facts.torch or "missing")),
        ("torch threads", spread(ranks, lambda facts: facts.torch_threads)),
        ("GPUs", spread(ranks, lambda facts: facts.gpus or "none that torch can use")),
    ]
    for peer, seconds, speed in trips:
        ends = f"rank 0 on {ranks[0].host} to rank {peer} on {ranks[peer].host}"
        rows.append(("round trip", f"{seconds * 1e6:.0f} us, {speed / 1e9:.2f} GB/s, {ends}"))
    if launch is None:
        srun = f"srun {launcher.srun_option(library.describe())} -K"
        mpiexec = launcher.find_mpiexec() or "mpiexec"
        rows.append(("start jobs by", f"`{mpiexec} -n N ...` or `{srun} ...`"))
    return rows
