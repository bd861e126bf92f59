"""The ways in which a rank can end. These jobs do without torch, which makes them quick."""

import re
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support.endings import EARLY_FAILURE, OPENING, VICTIM
from tests.support.launch import mpiexec, run, succeeded, write_script


def job(folder, source, ranks=2, **options):
    return mpiexec(ranks, write_script(folder, OPENING + textwrap.dedent(source)), **options)


def test_an_uncaught_exception_shows_its_traceback_and_ends_the_job():
    result = mpiexec(3, VICTIM, "team", "raise", timeout=40)
    assert result.returncode == 1
    assert "in fail\n" in result.stderr
    assert "KeyError: 'the fault of rank one'" in result.stderr
    assert "rank 1: uncaught KeyError; ending the job" in result.stderr
    assert "rank 1 was here" in result.stdout


def test_what_another_rank_has_printed_outlasts_an_abort(tmp_path):
    source = """
        print("rank", team.rank, "was here")
        team.barrier("ready")
        sys.exit(3) if team.rank else time.sleep(60)
    """
    assert "rank 0 was here" in job(tmp_path, source, env={"PYTHONUNBUFFERED": ""}).stdout


@pytest.mark.parametrize(
    ("ending", "status", "text"),
    [
        ("raise SystemExit(3)", 3, "rank 1: exited with status 3"),
        ("sys.exit('out of cheese')", 1, "out of cheese"),
        ("sys.excepthook = lambda *_: None; raise KeyboardInterrupt", 130, "KeyboardInterrupt"),
        ("os._exit(0)", 1, "rank 1: called os._exit(0)"),
    ],
)
def test_a_failure_aborts_at_once_whatever_else_is_running(tmp_path, ending, status, text):
    source = f"""
        from concurrent.futures import ThreadPoolExecutor
        library.at_exit(lambda: say("callback"))
        if team.rank == 1:
            threading.Thread(target=threading.Event().wait).start()
            ThreadPoolExecutor().submit(threading.Event().wait)
            {ending}
        library.start().COMM_WORLD.Barrier()
    """
    result = job(tmp_path, source, timeout=40)
    assert result.returncode == status
    assert text in result.stderr
    assert "callback" not in result.stdout


@pytest.mark.parametrize(
    ("first", "failure"),
    [("from mpi4py import MPI", "sys.exit('no data')"), ("", "raise OSError('no data')")],
)
def test_a_failure_before_the_first_use_of_mpirpc_ends_the_job_too(first, failure):
    result = mpiexec(2, "-c", EARLY_FAILURE.format(first=first, failure=failure), timeout=40)
    assert result.returncode == 1  # and not a crash of the launcher
    assert "no data" in result.stderr


def test_a_good_end_runs_things_in_order_and_ignores_caught_failures(tmp_path):
    source = """
        try:
            sys.exit(4)
        except SystemExit as error:
            assert error.code == 4
        try:
            1 / 0
        except ZeroDivisionError:
            sys.last_type, sys.last_value, sys.last_traceback = sys.exc_info()
            sys.last_traceback = sys.last_traceback.tb_next

        def step(name):
            team.barrier(name)
            if team.rank == 0:
                say(name)

        def on_a_new_thread():
            thread = threading.Thread(target=step, args=["at_exit"])
            thread.start()
            thread.join()

        library.before_finalize(lambda: step("before_finalize"))
        atexit.register(step, "atexit")
        library.at_exit(on_a_new_thread)
        library.at_exit(lambda: step("cancelled"))()
        threading.Thread(target=lambda: (threading.main_thread().join(), step("thread"))).start()
        sys.exit(0)
    """
    result = job(tmp_path, source)
    assert succeeded(result).split() == ["thread", "at_exit", "atexit", "before_finalize"]
    assert result.stderr == ""


def test_the_user_may_finalize_mpi_with_teams_open(tmp_path):
    source = """
        library.at_exit(lambda: say(team.allgather(team.rank, "last words")))
        library.start().Finalize()
        say(len(threading.enumerate()))
        team.close()
    """
    assert sorted(succeeded(job(tmp_path, source)).splitlines()) == ["1", "1", "[0, 1]", "[0, 1]"]


def test_a_job_of_one_rank_fails_like_any_program(tmp_path):
    script = write_script(tmp_path, OPENING + "atexit.register(say, 'tidied'); sys.exit(5)")
    result = run([sys.executable, script])
    assert (result.returncode, result.stdout, result.stderr) == (5, "tidied\n", "")


def test_a_rank_that_exits_early_fails_only_the_waits_that_need_it(tmp_path):
    source = """
        def lost(wait):
            try:
                wait()
            except WorkerLostError as error:
                say(error)

        told, done = [], open_team("done")
        team.on_lost(lambda *news: told.append(news))
        done.on_lost(lambda *news: told.append("it closed this one cleanly"))
        pair = open_subteam(team, [4, 0], "pair") if team.rank in (0, 4) else None
        if team.rank == 4:
            done.close()
        if team.rank == 3:  # the others wait in a collective that rank 4 has done its part of
            assert wait_until(lambda: told, 30)
        mine = bytearray(1)
        team.enter("gather")
        if team.rank == 0:
            requests = [team.comm.Irecv(bytearray(1), rank, 1) for rank in range(1, team.size)]
        else:
            requests = [team.comm.Isend(mine, 0, 1)]
        team.wait(requests, "gather")
        if team.rank == 4:
            sys.exit()

        if team.rank == 0:
            lost(lambda: pair.barrier("the pair's barrier"))
            lost(lambda: open_subteam(team, [0, 4], "another"))
            assert "rank 4 has exited" in diagnosis.diagnose(30)
        if team.rank == 1:
            receive = team.comm.Irecv(bytearray(1), 4, 2)
            lost(lambda: team.wait([receive], "recv", peers=[4]))
            receive.Cancel()
            receive.Wait()
        assert wait_until(lambda: told, 30)
        open_subteam(team, range(4), "the rest").barrier("goodbye")
        assert told == [(4, "has exited")], told
    """
    assert sorted(succeeded(job(tmp_path, source, ranks=5)).splitlines()) == [
        "rank 0: the pair's barrier cannot finish: rank 4 has exited without entering it",
        "rank 0: the start of another cannot finish: rank 4 has exited without entering it",
        "rank 1: recv cannot finish: rank 4 has exited",
    ]


def test_a_rank_that_is_busy_is_named_but_not_given_up_and_one_at_rest_is_not_named(tmp_path):
    source = """
        if team.rank == 1:
            ctypes.PyDLL(None).sleep(2)  # with the GIL
        team.barrier("the meeting")
        if team.rank == 2:
            team.close()
            time.sleep(2)
    """
    result = job(tmp_path, source, ranks=3, env={"MPIRPC_WARN_AFTER": "1.2"})
    succeeded(result)
    assert re.findall(r"rank (\d) \(process \d+ on .*\) has been silent", result.stderr) == ["1"]


def test_a_frozen_rank_is_named_in_a_timeout():
    result = mpiexec(2, VICTIM, "team", "freeze", "0.5", timeout=40)
    assert result.returncode != 0
    assert "the meeting timed out after 0.5 s: no answer from rank 1" in result.stderr


def test_a_rank_that_freezes_while_the_others_exit_is_named_until_the_users_deadline(tmp_path):
    source = """
        team.close()
        if team.rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
    """
    env = {"MPIRPC_WARN_AFTER": "1", "MPIRPC_LOST_AFTER": "1.5"}
    result = job(tmp_path, source, env=env, timeout=40)
    assert result.returncode != 0
    assert re.search(r"rank 1 \(.*\) has been silent for 1 s", result.stderr)
    assert "silent for MPIRPC_LOST_AFTER=1.5 s; ending the job" in result.stderr


def test_ranks_that_wait_to_start_say_so(tmp_path):
    source = """
        import os, time
        from mpirpc._mpi import library
        from mpirpc._mpi.teams.create import open_subteam, open_team

        if os.environ.get("PMI_RANK", os.environ.get("PMIX_RANK")) == "1":
            time.sleep(2)
        if library.start().COMM_WORLD.rank == 0:
            open_team("training", timeout=1.5)
        time.sleep(60)
    """
    script = write_script(tmp_path, source)
    result = mpiexec(2, script, env={"MPIRPC_WARN_AFTER": "1"}, timeout=40)
    assert result.returncode != 0
    assert "has waited 1 s for all 2 ranks to start MPI" in result.stderr
    assert "has waited 1 s for every rank to arrive at the start of training" in result.stderr
    assert "the start of training timed out after 1.5 s, waiting for rank 1" in result.stderr


def test_some_ranks_can_meet_while_the_rest_never_use_mpirpc(tmp_path):
    source = """
        from mpi4py import MPI
        from mpirpc._mpi.teams.create import open_subteam, open_team

        world, into = MPI.COMM_WORLD, bytearray(1000)
        anything = world.Irecv(into, MPI.ANY_SOURCE, MPI.ANY_TAG)
        if world.rank > 0:
            team = open_team("some", ranks=[2, 1], timeout=20)
            assert team.allgather(world.rank, "x") == [2, 1]
        world.Barrier()
        world.Send(b"mine", (world.rank + 1) % 3)
        anything.Wait()
        assert into[:4] == b"mine"
    """
    succeeded(mpiexec(3, write_script(tmp_path, source), timeout=40))


def test_a_communicator_that_mpi_never_finishes_is_named_and_ends_the_job(tmp_path):
    source = f"""{OPENING}
from mpirpc._mpi.teams import create
if team.rank == 1:
    create.create_subset = lambda *_: time.sleep(600)
team.timeout = 3
open_subteam(team, [0, 1], "the pair")
"""
    result = mpiexec(2, write_script(tmp_path, source), env={"MPIRPC_WARN_AFTER": "1"}, timeout=60)
    said = re.findall(
        r"for MPI to make the communicator of the pair, with ranks? (.*)", result.stderr
    )
    assert result.returncode != 0
    assert "ending the job" not in said[0] and any("ending the job" in each for each in said)


ELSEWHERE = """
import os, socket
rank = os.environ.get("PMI_RANK", os.environ.get("PMIX_RANK"))
socket.gethostname = lambda: f"host{rank}"
"""
IMPATIENT = """
from mpirpc._process import launcher
launcher._WARNINGS_UNTIL_FROZEN = 2
"""
hosts = pytest.mark.parametrize("hosts", ["", ELSEWHERE], ids=["one host", "alone on its host"])


def impatient_job(folder, hosts, source, ranks):
    script = write_script(folder, hosts + IMPATIENT + OPENING + textwrap.dedent(source))
    return mpiexec(ranks, script, env={"MPIRPC_WARN_AFTER": "1"}, timeout=60)


@pytest.mark.slow
@hosts
def test_a_rank_that_deadlocks_with_the_gil_ends_the_job(tmp_path, hosts):
    source = """
        if team.rank == 1:
            sys.setswitchinterval(0.0001)  # so that the threads that want the GIL wake often
            ctypes.PyDLL(None).sleep(600)
    """
    result = impatient_job(tmp_path, hosts, source, ranks=2)
    assert result.returncode != 0
    assert re.search(
        r"rank 1 \(.*\) has been silent, and used no processor, for 2 s", result.stderr
    )


@pytest.mark.slow
@hosts
def test_a_rank_that_computes_or_waits_or_rests_is_never_ended(tmp_path, hosts):
    source = """
        if team.rank == 0:
            signal.signal(signal.SIGALRM, lambda *_: sys.exit())
            signal.alarm(6)
            __import__("re").match("(a+)+b", "a" * 99)  # holds the GIL until the signal
        if team.rank == 1:
            team.close()
        time.sleep(6)
    """
    result = impatient_job(tmp_path, hosts, source, ranks=3)
    succeeded(result)
    assert re.search(r"rank 0 \(.*\) has been silent for 4 s", result.stderr)


@pytest.mark.parametrize("fate", ["raise OSError", "os.kill(os.getpid(), signal.SIGKILL)"])
def test_a_job_that_fails_leaves_nothing_in_shared_memory(tmp_path, fate):
    source = f"""
        import multiprocessing
        if "raise" in {fate!r}:
            lock = multiprocessing.get_context("spawn").Lock()
            say("/dev/shm/sem." + lock._semlock.name[1:])
            say(openmp := f"/dev/shm/__KMP_REGISTERED_LIB_{{os.getpid()}}_{{os.getuid()}}")
            open(openmp, "w").close()
        say(*(line.split()[5] for line in open("/proc/self/maps") if " /dev/shm/" in line))
        team.barrier("ready")
        if team.rank == 1:
            time.sleep(0.2)  # for the launcher to forward the names
            {fate}
        time.sleep(60)
    """
    result = job(tmp_path, source, timeout=40)
    paths = {Path(word) for word in result.stdout.split() if word.startswith("/dev/shm/")}
    left = [path for path in paths if path.exists()]
    for path in left:
        path.unlink()
    assert result.returncode != 0 and paths and not left


def test_an_abort_clears_the_shared_memory_of_other_hosts_too(tmp_path):
    source = """
        from pathlib import Path
        from mpirpc._process import shared_memory

        folder = shared_memory.FOLDER = Path(f"shm{team.rank}")
        folder.mkdir()
        for name in ("__KMP_REGISTERED_LIB_{}_0", "__KMP_REGISTERED_LIB_1_0", "mpich_x"):
            (folder / name.format(os.getpid())).touch()
        team.barrier("ready")
        sys.exit(3) if team.rank == 0 else time.sleep(60)
    """
    script = write_script(tmp_path, ELSEWHERE + OPENING + textwrap.dedent(source))
    assert mpiexec(2, script, cwd=tmp_path, timeout=40).returncode == 3
    for rank in range(2):
        left = sorted(path.name for path in (tmp_path / f"shm{rank}").iterdir())
        assert left == ["__KMP_REGISTERED_LIB_1_0", "mpich_x"]  # those of other jobs
