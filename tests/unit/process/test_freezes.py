import os
import signal
import subprocess
import sys

import pytest

from mpirpc._mpi.waiting import wait_until
from mpirpc._process import freezes, launcher
from mpirpc._process.freezes import FreezeClock

TRACED = """
import ctypes, os, signal
ctypes.CDLL(None).ptrace(0, 0, 0, 0)  # PTRACE_TRACEME: the test is now its debugger
os.kill(os.getpid(), signal.SIGTRAP)
"""


@pytest.fixture
def start():
    children = []

    def start(source):
        children.append(subprocess.Popen([sys.executable, "-IS", "-c", source]))
        return children[-1]

    yield start
    for child in children:
        child.kill()
        child.wait()


def test_a_process_that_is_stopped_is_idle_unless_a_debugger_has_stopped_it(start):
    stopped, traced = start("import os; os.kill(os.getpid(), 19)"), start(TRACED)
    clocks = []
    for child in (stopped, traced):
        assert os.WIFSTOPPED(os.waitpid(child.pid, os.WUNTRACED)[1])
        clocks.append(FreezeClock(child.pid))
    assert wait_until(lambda: clocks[0].look() > 0.05, 30)
    assert [clocks[1].look() for _ in range(3)] == [0, 0, 0]


def test_the_watchdog_kills_a_silent_rank_and_runs_its_command(start):
    rank = start("import time; time.sleep(600)")
    command = [
        sys.executable,
        "-IS",
        freezes.__file__,
        str(rank.pid),
        "0.1",
        "frozen",
        "echo",
        "ran",
    ]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, **pipes) as watchdog:
        assert rank.wait(60) == -signal.SIGKILL
        assert (watchdog.stderr.read(), watchdog.stdout.read()) == (b"frozen\n", b"ran\n")


def test_the_default_follows_the_warning_and_gives_way_to_the_users_limit(monkeypatch):
    monkeypatch.setenv("MPIRPC_WARN_AFTER", "2")
    assert launcher.frozen_after() == 60
    monkeypatch.setenv("MPIRPC_LOST_AFTER", "inf")
    assert launcher.frozen_after() == float("inf")
