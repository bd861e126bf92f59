"""Isolated tasks in whole jobs: beside traces, `mpirpc status`, signals and each kind of ending."""

import json
import signal
import sys

import pytest

from tests.support import isolated_job, ulfm
from tests.support.launch import mpiexec, run, succeeded, write_script


def test_isolated_tasks_under_mpirpc_run_with_a_trace_and_labels(tmp_path):
    trace = tmp_path / "trace.json"
    options = ["-n", 2, "--label", "--trace", trace]
    job = run([sys.executable, "-m", "mpirpc", "run", *options, isolated_job.__file__, tmp_path])
    out = succeeded(job)
    assert "[1] a child prints" in out and "[0] all is well" in out
    names = [event.get("name") for event in json.loads(trace.read_text())["traceEvents"]]
    assert names.count("segfault") == 2  # on the submitter, and on the worker


@pytest.mark.any_mpi
@pytest.mark.parametrize("ending", ["without shutdown", "at once", "by an error"])
def test_no_child_is_left_after_a_job(tmp_path, ending):
    source = """
        import os, pathlib, sys, time
        import mpirpc

        def work(path, seconds):
            path.write_text(f"{os.getpid()} {os.getppid()}")
            time.sleep(seconds)
            print("the task has ended")

        path, ending = pathlib.Path(sys.argv[1]), sys.argv[2]
        if mpirpc.init_rpc().__enter__().id == 0:
            pool = mpirpc.Executor(isolate=True)
            pool.submit(work, path, 0.5 if ending == "without shutdown" else 100)
            while not (path.exists() and path.read_text()):
                time.sleep(0.01)
            if ending == "at once":
                mpirpc.shutdown(graceful=False)
            elif ending == "by an error":
                raise ValueError
    """
    job = mpiexec(2, write_script(tmp_path, source), tmp_path / "pids", ending, timeout=60)
    assert (job.returncode != 0) == (ending == "by an error"), job.stderr
    assert ("the task has ended" in job.stdout) == (ending == "without shutdown")
    isolated_job.wait_until_gone(tmp_path / "pids")


def test_by_default_one_task_takes_only_one_worker_with_it(tmp_path):
    source = f"""
        import signal
        import mpirpc

        with mpirpc.init_rpc() as me:
            if me.id == 0:
                with mpirpc.Executor() as pool:
                    error = pool.submit(signal.raise_signal, {signal.SIGKILL:d}).exception()
                    print(type(error).__name__, list(pool.map(abs, [-1, -2])))
    """
    assert "WorkerLostError [1, 2]" in succeeded(ulfm.mpiexec(3, write_script(tmp_path, source)))
