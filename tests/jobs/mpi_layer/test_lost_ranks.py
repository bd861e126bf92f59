"""A lost rank is named in jobs that use only one part of mpirpc."""

import re

import pytest

from tests.support.endings import VICTIM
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
