import json
import re

import pytest

from tests.support.launch import mpiexec, succeeded, write_script

# Each rank's clock is hours from the others', as on different hosts.
SKEWED = """
    import os, sys, time

    real, rank = time.monotonic, int(os.environ.get("PMI_RANK") or os.environ["PMIX_RANK"])
    time.monotonic = lambda: real() + 10_000 * rank

    from mpirpc.cli import main

    sys.exit(main(sys.argv[1:]))
"""

PROGRAM = """
    import time
    import torch
    import mpirpc

    def outer(tensor):
        time.sleep(0.1)
        mpirpc.rpc_sync(2, inner)
        time.sleep(0.1)

    def inner():
        pass

    with mpirpc.init_rpc() as me:
        if me.id == 0:
            mpirpc.rpc_all(outer, (torch.ones(50_000),), workers=[1, 1])
"""


def test_a_trace_joins_calls_to_their_handlers_on_one_clock(tmp_path):
    skewed, program = write_script(tmp_path, SKEWED, "skewed.py"), write_script(tmp_path, PROGRAM)
    job = mpiexec(3, skewed, "run", "--trace", tmp_path / "a trace.json", program)
    succeeded(job)
    events = json.loads((tmp_path / "a trace.json").read_text())["traceEvents"]

    spans = {(e["pid"], e["tid"], e["ts"]): e for e in events if e["ph"] == "X"}
    ends = {(e["ph"], e["id"]): spans[e["pid"], e["tid"], e["ts"]] for e in events if "id" in e}
    arrows = [(ends["s", number], ends["f", number]) for number in range(len(ends) // 2)]
    routes = sorted((call["name"], call["pid"], handler["pid"]) for call, handler in arrows)
    assert routes == [("inner", 1, 2)] * 2 + [("outer", 0, 1)] * 2
    slack = 50_000  # microseconds, of a skew of ten thousand seconds
    for call, handler in arrows:
        assert (call["cat"], handler["cat"]) == ("call", "handler")
        assert call["ts"] - slack < handler["ts"]
        assert handler["ts"] + handler["dur"] < call["ts"] + call["dur"] + slack
    assert len({call["tid"] for call, _ in arrows if call["name"] == "outer"}) == 2

    calls, total, in_handler, size = re.search(
        r"(\S+) +(\S+) +(\S+) +(\S+)  outer", job.stderr
    ).groups()
    assert int(calls) == 2
    assert float(total) >= float(in_handler) >= 0.4
    assert 400_000 <= int(size.replace(",", "")) < 402_000


@pytest.mark.any_mpi
def test_a_backward_pass_shows_on_every_rank_that_runs_it(tmp_path):
    source = """
        import torch
        import mpirpc

        with mpirpc.init_rpc() as me, mpirpc.autograd.context() as context:
            if me.id == 0:
                loss = mpirpc.rpc_sync(1, torch.sum, (torch.ones(2, requires_grad=True),))
                mpirpc.autograd.backward(context, [loss])
    """
    trace = tmp_path / "trace.json"
    succeeded(mpiexec(2, "-m", "mpirpc", "run", "--trace", trace, write_script(tmp_path, source)))
    handlers = [
        e for e in json.loads(trace.read_text())["traceEvents"] if e.get("cat") == "handler"
    ]
    assert sorted(e["pid"] for e in handlers if e["name"] == "backward_pass") == [0, 1]


@pytest.mark.any_mpi
def test_a_trace_that_cannot_be_written_is_refused_before_the_program_runs(tmp_path):
    program = write_script(tmp_path, "print('it ran')")
    job = mpiexec(1, "-m", "mpirpc", "run", "--trace", tmp_path / "absent" / "t.json", program)
    assert job.returncode != 0
    assert "cannot write the trace" in job.stderr
    assert "it ran" not in job.stdout


@pytest.mark.any_mpi
@pytest.mark.parametrize("by", ["flag", "variable"])
def test_a_trace_replaces_only_an_earlier_trace(tmp_path, by):
    program = write_script(tmp_path, "import mpirpc; mpirpc.init_rpc(); mpirpc.shutdown()")

    def trace_to(path):
        if by == "flag":
            return mpiexec(2, "-m", "mpirpc", "run", "--trace", path, program)
        return mpiexec(2, program, env={"MPIRPC_TRACE": str(path)})

    text = program.read_text()
    job = trace_to(program)
    assert job.returncode != 0 and "is not a trace that mpirpc wrote" in job.stderr
    assert program.read_text() == text
    for _ in range(2):
        succeeded(trace_to(tmp_path / "trace.json"))


@pytest.mark.parametrize("ending", ["raise KeyboardInterrupt", "os.kill(os.getpid(), 9)"])
def test_a_job_that_ends_badly_leaves_the_calls_so_far(tmp_path, ending):
    source = f"""
        import os, pathlib
        from mpi4py import MPI
        from mpirpc._mpi.waiting import wait_until

        trace = pathlib.Path({str(tmp_path / "t.json")!r})
        if MPI.COMM_WORLD.rank == 1:  # a launcher may not pass it to all
            os.environ["MPIRPC_TRACE"] = str(trace)

        import mpirpc

        if mpirpc.init_rpc().__enter__().id == 1:
            for number in range(600):
                mpirpc.rpc_sync(0, abs, (number,))
            assert wait_until(lambda: trace.read_text().count('"abs"') == 1200, 60)
            {ending}
    """
    assert mpiexec(2, write_script(tmp_path, source)).returncode != 0
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    spans = [(e["cat"], e["pid"]) for e in events if e["ph"] == "X"]
    assert sorted(spans) == [("call", 1)] * 600 + [("handler", 0)] * 600
    starts, ends = ({e["id"] for e in events if e["ph"] == kind} for kind in "sf")
    assert starts == ends and len(starts) == 600


@pytest.mark.any_mpi
def test_a_job_that_is_killed_shows_the_handlers_that_were_running(tmp_path):
    source = """
        import os, pathlib, sys, threading
        import mpirpc
        from mpirpc._mpi.waiting import wait_until

        def shows(name, count):
            trace = pathlib.Path(sys.argv[1])
            assert wait_until(lambda: trace.read_text().count(f'"{name}"') == count, 60)

        def slow():
            shows("slow (unfinished)", 1)

        def stuck():
            threading.Event().wait()

        with mpirpc.init_rpc() as me:
            if me.id == 0:
                mpirpc.rpc_async(0, stuck), mpirpc.rpc_async(1, stuck)
                mpirpc.rpc_sync(1, slow)
                shows("stuck (unfinished)", 2), shows("slow", 2), shows("slow (unfinished)", 0)
                os.kill(os.getpid(), 9)
    """
    trace = tmp_path / "t.json"
    job = mpiexec(2, write_script(tmp_path, source), trace, env={"MPIRPC_TRACE": str(trace)})
    events = json.loads(trace.read_text())["traceEvents"]
    assert sorted((e["pid"], e["cat"], e["name"]) for e in events if e["ph"] == "X") == [
        (0, "call", "slow"),
        (0, "handler", "stuck (unfinished)"),
        (1, "handler", "slow"),
        (1, "handler", "stuck (unfinished)"),
    ], job.stderr


@pytest.mark.any_mpi
def test_a_call_that_the_failure_of_a_run_cuts_off_is_marked(tmp_path):
    source = """
        import pathlib, sys, time
        import mpirpc
        from mpirpc._mpi.waiting import wait_until

        try:
            with mpirpc.init_rpc() as me:
                if me.id == 0:
                    mpirpc.rpc_async(1, time.sleep, (600,))
                    mpirpc.rpc_sync(1, abs, (1,))
                    raise KeyError("the fault")
        finally:
            trace = pathlib.Path(sys.argv[1])
            wait_until(lambda: '"call", "name": "sleep' in trace.read_text(), 30)
    """
    trace = tmp_path / "t.json"
    job = mpiexec(2, write_script(tmp_path, source), trace, env={"MPIRPC_TRACE": str(trace)})
    assert job.returncode != 0
    events = json.loads(trace.read_text())["traceEvents"]
    calls = {e["name"]: e["args"].get("why") for e in events if e.get("cat") == "call"}
    assert calls.keys() == {"abs", "sleep (unanswered)"} and calls["abs"] is None
    assert "sleep" in calls["sleep (unanswered)"]
