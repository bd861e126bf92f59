import re

import pytest

from tests.support import ulfm
from tests.support.endings import OPENING, VICTIM
from tests.support.launch import succeeded, write_script

SURVIVORS = """
told, record = [], open(f"rank{team.rank}.txt", "w")
team.on_lost(lambda *news: told.append(news))
team.barrier("ready")
if team.rank == 1:
    os.kill(os.getpid(), signal.SIGKILL)
for wait in (
    lambda: team.wait([team.comm.Irecv(bytearray(1), 1)], "recv", peers=[1]),
    lambda: team.barrier("barrier"),
):
    try:
        wait()
    except WorkerLostError as error:
        print(error, file=record)
assert wait_until(lambda: told, 30) and told == [(1, "has died")]
assert "rank 1 has died" in diagnosis.diagnose(30)
rest = open_subteam(team, [0, 2, 3], "the rest")
print(rest.allgather(team.rank, "x"), file=record)  # left for Python to flush as it exits
"""


def test_the_survivors_are_told_and_go_on(tmp_path):
    result = ulfm.mpiexec(4, write_script(tmp_path, OPENING + SURVIVORS), cwd=tmp_path, timeout=60)
    succeeded(result)
    assert re.findall(r"rank (\d) \(process .*\) has died", result.stderr) == ["1"]
    for rank in (0, 2, 3):
        assert (tmp_path / f"rank{rank}.txt").read_text().splitlines() == [
            f"rank {rank}: recv cannot finish: rank 1 has died",
            f"rank {rank}: barrier cannot finish: rank 1 has died",
            "[0, 2, 3]",
        ]


def test_a_loss_that_nobody_catches_still_fails_the_job():
    result = ulfm.mpiexec(3, VICTIM, "team", "kill", timeout=60)
    assert result.returncode != 0
    assert "the meeting cannot finish: rank 1 has died" in result.stderr


@pytest.mark.parametrize("others", ["sys.exit(3)", "time.sleep(600)"])
def test_a_failure_ends_every_rank_even_a_frozen_one(tmp_path, others):
    fates = ["sys.exit(3)", "os.kill(os.getpid(), signal.SIGSTOP)", *[others] * 3]
    source = f"{OPENING}team.barrier('ready')\nexec({fates}[team.rank])"
    result = ulfm.mpiexec(5, write_script(tmp_path, source), timeout=60)
    assert result.returncode != 0
    assert "rank 0: exited with status 3" in result.stderr


def test_calls_and_rrefs_of_a_dead_worker_raise_and_the_rest_shut_down(tmp_path):
    source = """
        import os, signal, threading
        import pytest, torch
        import mpirpc
        from mpirpc.errors import WorkerLostError

        def fetch(rref):
            return rref.to_here()

        def die():
            os.kill(os.getpid(), signal.SIGKILL)

        def hang():
            threading.Event().wait()

        mpirpc.init_rpc()
        if mpirpc.get_worker_info().id == 0:
            theirs, safe = mpirpc.remote(1, int), mpirpc.remote(2, abs, args=(-5,))
            assert mpirpc.rpc_sync(1, fetch, args=(safe,)) == 5
            in_flight = mpirpc.rpc_async(1, hang)
            for doomed in (
                lambda: mpirpc.rpc_sync(1, die),
                in_flight.wait,
                theirs.to_here,
                lambda: mpirpc.rpc_sync(1, torch.neg, args=(torch.ones(1 << 20),)),
                lambda: mpirpc.rpc_sync(2, fetch, args=(theirs,)),
            ):
                with pytest.raises(WorkerLostError, match="worker1"):
                    doomed()
            assert safe.to_here() == 5
        mpirpc.shutdown()
        assert threading.active_count() == 1, threading.enumerate()
        print("shut down", flush=True)
    """
    result = ulfm.mpiexec(3, write_script(tmp_path, source), timeout=90)
    assert succeeded(result).count("shut down") == 2
