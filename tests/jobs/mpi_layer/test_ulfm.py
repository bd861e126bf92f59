import re
import sys

import pytest

from tests.support import ulfm
from tests.support.endings import OPENING, VICTIM
from tests.support.launch import ROOT, run, succeeded, write_script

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


def test_a_group_with_a_dead_rank_raises_and_its_survivors_go_on(tmp_path):
    source = """
        import os, signal, time
        import pytest, torch, torch.distributed as dist
        import mpirpc.distributed
        from mpirpc import WorkerLostError

        dist.init_process_group("mpi")
        rank, unused, one = dist.get_rank(), dist.new_group(), torch.ones(1)
        dist.barrier()
        if rank == 3:
            time.sleep(0.3)
            os.kill(os.getpid(), signal.SIGKILL)
        if rank == 0:
            time.sleep(0.6)  # so that the others' parts of the collective arrive before the news
        for doomed in (
            lambda: dist.all_reduce(torch.ones(600_001)),
            dist.barrier,
            lambda: dist.send(one, 3),
            lambda: dist.recv(one, 3),
            dist.new_group,
        ):
            with pytest.raises(WorkerLostError, match="rank 3 has died"):
                doomed()
        for step in (1, -1):
            works = [dist.irecv(one, (rank - step) % 3), dist.isend(one * 0, (rank + step) % 3)]
            assert all(work.wait() for work in works) and one == 0
        for backend in ("mpi", "gloo"):
            rest = dist.new_group([0, 1, 2], backend=backend)
            dist.all_reduce(total := torch.ones(1), group=rest)
            assert total == 3
        dist.destroy_process_group()
        print("done")
    """
    result = ulfm.mpiexec(4, write_script(tmp_path, source), timeout=90)
    assert succeeded(result).count("done") == 3 and "Traceback" not in result.stderr


@pytest.mark.parametrize("step", range(3))
def test_a_death_while_a_communicator_is_made_stops_no_later_one(tmp_path, step):
    source = f"""{OPENING}
from mpirpc._mpi.teams import create

def dying(*arguments, steps=create.create_in_steps):
    for number, test in enumerate(steps(*arguments)):
        if number == {step}:
            break
        yield test
    time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGKILL)

if team.rank == 1:
    create.create_in_steps = dying
try:
    open_team("doomed")
except WorkerLostError as error:
    say(open_team("the rest", ranks=[0, 2, 3]).allgather(team.rank, "x"))
"""
    result = ulfm.mpiexec(4, write_script(tmp_path, source), timeout=60)
    assert succeeded(result).splitlines() == ["[0, 2, 3]"] * 3


@pytest.mark.parametrize("step", ["Agent", "_connect_devices"])
def test_a_worker_that_a_death_kept_from_starting_counts_as_lost(tmp_path, step):
    source = f"""
        import pytest, mpirpc
        from mpirpc._mpi import library
        from mpirpc.rpc._agent import startup

        def fail(*_):
            raise mpirpc.WorkerLostError("the last round has failed on this rank alone")

        if library.start().COMM_WORLD.rank == 1:
            startup.{step} = fail
        with pytest.raises(mpirpc.WorkerLostError, match="this rank alone|could not start"):
            mpirpc.init_rpc()
            try:
                mpirpc.rpc_sync(1, int)
            finally:
                mpirpc.shutdown()
        library.start().COMM_WORLD.Barrier()
    """
    succeeded(ulfm.mpiexec(2, write_script(tmp_path, source), timeout=90))


@pytest.mark.slow
def test_a_frozen_rank_is_killed_and_the_rest_go_on(tmp_path):
    source = f"""
from mpirpc._process import launcher
launcher._WARNINGS_UNTIL_FROZEN = 2
{OPENING}
if team.rank == 1:
    ctypes.PyDLL(None).sleep(600)
try:
    team.barrier("the meeting")
except WorkerLostError as error:
    say(error)
"""
    script = write_script(tmp_path, source)
    result = ulfm.mpiexec(2, script, env={"MPIRPC_WARN_AFTER": "1"}, timeout=60)
    assert succeeded(result) == "rank 0: the meeting cannot finish: rank 1 has died\n"
    assert "used no processor, for 2 s; ending it" in result.stderr


@pytest.mark.slow
def test_a_short_soak_of_kills():
    if not ulfm.is_available():
        pytest.skip("only Open MPI 5 has ULFM")
    command = [sys.executable, ROOT / "scripts" / "soak_ulfm.py", "--ranks", 4]
    job = run([*command, "--parts", "autograd", "checkpoints"], timeout=300)
    assert succeeded(job).count("1 of 1 kills were sound") == 2
