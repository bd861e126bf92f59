"""Shared values, names and isolated actors in whole jobs."""

import json
import signal
import subprocess
import sys

from mpirpc._process import launcher
from tests.support import ulfm
from tests.support.launch import ROOT, run, succeeded, write_script


def test_a_traced_job_shows_in_status_and_ends_well_on_a_signal_though_a_killed_thread_runs(
    tmp_path,
):
    command = [*launcher.command(2), ROOT / "tests" / "support" / "sharing.py", tmp_path]
    env = {**launcher.environment(), "MPIRPC_TRACE": str(tmp_path / "trace.json")}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=env, **pipes) as job:
        try:
            assert job.stdout.readline() == "both spin\n"
            report = succeeded(run([sys.executable, "-m", "mpirpc", "status", job.pid]))
            job.send_signal(signal.SIGUSR1)
            out, _ = job.communicate(timeout=60)
        finally:
            job.terminate()
    assert job.returncode == 0 and "one copy on each of 1 hosts" in out
    assert report.count("has an actor Reader that has been running Reader.spin") == 2, report
    assert "in spin" in report.partition("child process")[2], report
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = {(event["pid"], event["name"]) for event in events if event["ph"] == "X"}
    assert spans >= {(1, "Reader.segments"), (1, "Reader.crash"), (0, "fetch_shared")}


def test_a_value_and_the_names_outlive_a_rank_that_is_killed(tmp_path):
    source = """
        import os, signal
        import pytest, torch
        import mpirpc

        def die():
            os.kill(os.getpid(), signal.SIGKILL)

        def put_two():
            return mpirpc.put(torch.ones(1 << 20)), mpirpc.put(torch.ones(1 << 20))

        with mpirpc.init_rpc() as me:
            if me.id == 0:
                read, unread = mpirpc.rpc_sync(2, put_two)
                read.to_here()
                mpirpc.Actor(2, list, name="lost", isolate=True)
                kept = {name: mpirpc.Actor(1, list, name=name) for name in "abcdefgh"}
                with pytest.raises(mpirpc.WorkerLostError):
                    mpirpc.rpc_sync(2, die)
                assert [it.id for it in mpirpc.workers(alive=True)] == [0, 1]
                assert read.to_here().sum() == 1 << 20
                with pytest.raises(mpirpc.WorkerLostError):
                    unread.to_here()
                assert {name: mpirpc.get_actor(name) for name in kept} == kept
                assert mpirpc.Actor(1, list, name="lost") == mpirpc.get_actor("lost")
                print("went on")
    """
    assert "went on" in succeeded(ulfm.mpiexec(3, write_script(tmp_path, source)))
