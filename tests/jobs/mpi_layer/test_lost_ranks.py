"""A lost rank is named in jobs that use only one part of mpirpc."""

import re

import pytest

from tests.support.endings import OPENING, VICTIM
from tests.support.launch import mpiexec, succeeded, write_script


@pytest.mark.parametrize(
    ("part", "fate", "pattern"),
    [
        ("backend", "exit0", r"WorkerLostError: rank 0: .*all_reduce.* rank 1 has exited"),
        ("backend", "freeze", r"DeadlineError: rank 0: .*all_reduce.* no answer from rank 1"),
        ("checkpoint", "exit0", r"rank 0: .* cannot finish: rank 1 has exited"),
        ("checkpoint", "freeze", r"rank 0: .* timed out after 1 s: no answer from rank 1"),
        ("rpc", "raise", r"KeyError: 'the fault of rank one'"),
        ("rpc", "freeze", r"DeadlineError: .*worker1"),
    ],
)
def test_the_job_fails_and_names_the_rank(tmp_path, part, fate, pattern):
    result = mpiexec(2, VICTIM, part, fate, 1 if fate == "freeze" else 60, cwd=tmp_path, timeout=60)
    assert result.returncode != 0
    assert re.search(pattern, result.stderr), result.stderr


def test_a_rank_that_forgets_shutdown_serves_until_the_others_are_done(tmp_path):
    source = """
        import threading
        import mpirpc

        def has_ended():
            return ending.wait(30)

        ending = threading.Event()
        mpirpc.init_rpc()
        if mpirpc.get_worker_info().id == 0:
            assert mpirpc.rpc_sync(1, has_ended)
            print(mpirpc.remote(1, abs, args=(-7,)).to_here())
        else:
            from mpirpc._mpi import library
            library.at_exit(ending.set)
    """
    result = mpiexec(2, write_script(tmp_path, source), timeout=60)
    assert succeeded(result) == "7\n"
    assert "Traceback" not in result.stderr


def test_a_rank_that_freezes_before_shutdown_is_named_while_the_others_wait_in_it(tmp_path):
    source = """
        import os, signal
        import mpirpc

        mpirpc.init_rpc()
        if mpirpc.get_worker_info().id == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        mpirpc.shutdown()
    """
    env = {"MPIRPC_WARN_AFTER": "1", "MPIRPC_LOST_AFTER": "1.5"}
    result = mpiexec(2, write_script(tmp_path, source), env=env, timeout=60)
    assert result.returncode != 0
    assert re.search(r"rank 1 \(.*\) has been silent for 1 s", result.stderr)


FROZEN = """
from mpirpc._process.processes import Process

sends = []
_, frozen, _ = team.allgather(Process.current(), "pids")
if team.rank == 0:
    os.kill(frozen.pid, signal.SIGSTOP)
    assert wait_until(lambda: frozen.state() == "stopped", 30)
    try:
        {action}
    finally:
        os.kill(frozen.pid, signal.SIGCONT)
count = team.broadcast(len(sends), "the meeting")
if team.rank == 1:
    for _ in range(count):
        team.comm.Recv(bytearray(400), 0, 5)
team.wait(sends, "send", peers=[1])
team.close()
"""


def beside_a_frozen_rank(tmp_path, *lines):
    source = OPENING + FROZEN.format(action="\n        ".join(lines))
    return succeeded(mpiexec(3, write_script(tmp_path, source), timeout=60))


def test_asking_a_frozen_rank_again_and_again_does_not_cut_off_a_healthy_one(tmp_path):
    out = beside_a_frozen_rank(
        tmp_path,
        "for _ in range(2000): team.roll_call([1], 0)",
        "say(*team.roll_call([2], 20))",
        "say(diagnosis.diagnose(0.5).splitlines()[1])",
    )
    assert out.startswith("2\nrank 1 does not answer: it is frozen")


def test_a_healthy_rank_is_not_called_frozen_when_the_program_has_used_up_the_buffers(tmp_path):
    out = beside_a_frozen_rank(
        tmp_path,
        "sends += [team.comm.Isend(bytes(400), 1, 5) for _ in range(2000)]",
        "say(diagnosis.diagnose(3))",
    )
    assert "\nrank 1 does not answer: it is frozen" in out
    assert re.search(r"^rank 2 (waits for|.* stuck behind those for the frozen rank 1$)", out, re.M)
