"""A job of two ranks whose isolated tasks crash, are preempted, hang, and are shown by `status`.

    isolated_job.py FOLDER

Under SLURM, the signal comes from `scancel`, which reaches every process of the step.
"""

import ctypes
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import mpirpc
from mpirpc import checkpoint
from mpirpc._process.processes import Process


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def wait_until_gone(path):
    processes = [Process.current()._replace(pid=int(pid)) for pid in path.read_text().split()]
    assert processes
    until(lambda: all(process.state() == "gone" for process in processes))


def segfault():
    print("a child prints")
    ctypes.string_at(0)


def hang(path):
    assert not [name for name in os.environ if name.startswith(("PMI", "OMPI_", "SLURM_PROCID"))]
    path.with_suffix(".new").write_text(f"{os.getpid()} {os.getppid()}")
    path.with_suffix(".new").rename(path)
    while True:
        time.sleep(0.01)


def preempt(path):
    if "SLURM_STEP_NUM_TASKS" in os.environ:
        step = "{SLURM_JOB_ID}.{SLURM_STEP_ID}".format_map(os.environ)
        # `scancel` is itself a process of the step, so it has to ignore the signal.
        subprocess.run(f"trap '' USR1; scancel --signal=USR1 {step}", shell=True, check=True)
    else:
        for pid in (*path.read_text().split(), os.getpid()):
            os.kill(int(pid), signal.SIGUSR1)
    until(lambda: flag._received)


def status():
    command = [sys.executable, "-m", "mpirpc", "status", str(os.getpid())]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


if __name__ == "__main__":
    flag, path = checkpoint.watch_signals(), Path(sys.argv[1], "pids")
    with mpirpc.init_rpc() as me:
        if me.id == 0:
            with mpirpc.Executor([1], isolate=True) as pool:
                assert "died of SIGSEGV" in str(pool.submit(segfault).exception())
                hung = pool.submit(hang, path)
                try:
                    until(lambda: path.exists() or hung.done())
                    mpirpc.rpc_sync(1, preempt, (path,))
                    report = status()
                finally:
                    was_running = hung.cancel()  # or the pool would wait for it after a failure
                assert was_running, hung.exception()
                assert re.search(r"rank 1, child process \d+:\n.* in hang\n", report), report
                assert pool.submit(abs, -1).result() == 1
            print("all is well")
