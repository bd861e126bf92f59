"""A job that is stuck until something is written to the pipe `go` in the folder that it is given.

Rank 0 waits for that in a call that holds the GIL, rank 1 waits for its data, the rest for both.
"""

import ctypes
import os
import re
import sys
import threading
import time
from pathlib import Path

from mpirpc._mpi import registry
from mpirpc._mpi.teams.create import open_team
from mpirpc._mpi.waiting import wait_until

STUCK = Path(__file__)


def hold_the_gil(folder):
    pipe = os.open(folder / "go", os.O_RDWR)
    libc = ctypes.PyDLL(None)
    (folder / "pid").write_text(str(os.getpid()))
    libc.rename(os.fsencode(folder / "pid"), os.fsencode(folder / "stuck"))
    libc.read(pipe, ctypes.create_string_buffer(1), 1)
    (folder / "data").touch()


def wait_for_data(folder):
    arrived = threading.Event()
    watcher = threading.Timer(
        0, lambda: wait_until((folder / "data").exists, None) and arrived.set()
    )
    watcher.start()
    arrived.wait()


def train(folder):
    team = open_team("training", timeout=120)
    if team.rank == 0:
        os.mkfifo(folder / "go")
        others = range(2, team.size)
        while not all(report.waits for report in team.roll_call(others, 60).values()):
            time.sleep(0.01)
        hold_the_gil(folder)
    elif team.rank == 1:
        wait_for_data(folder)
    team.barrier("the step")
    team.close()
    assert not registry.teams


def is_stuck(folder):
    return wait_until((folder / "stuck").exists, 120)


def check_report(report, size):
    assert re.search(r"^rank 0 holds the GIL in a long call \(process \d+ on ", report), report
    assert "\nrank 1 is not waiting in mpirpc\n" in report, report
    others = f"ranks 2-{size - 1}"
    assert f"\neach of {others} waits for ranks 0, 1 in the step (training, " in report, report
    stacks = dict(re.findall(r"^(ranks? [-\d]+), MainThread:\n((?: .*\n?)+)", report, re.M))
    assert list(stacks) == ["rank 0", "rank 1", others], report
    assert "in hold_the_gil\n      libc.read(" in stacks["rank 0"]
    assert "arrived.wait()\n    inside wait (" in stacks["rank 1"]
    assert 'team.barrier("the step")\n    inside ' in stacks[others]
    assert set(re.findall(r'File "(.*)"', report)) == {str(STUCK)}
    assert "mpirpc-" not in "".join(re.findall(r"^rank.*:$", report, re.M)), "an idle thread"


if __name__ == "__main__":
    train(Path(sys.argv[1]))
