"""`mpirpc run`: what the script sees, spawn, and how the job ends."""

import json
import sys
from pathlib import Path

import pytest

from tests.support import launch

pytestmark = pytest.mark.any_mpi

HERE = Path(__file__).resolve().parent
RUN = ("-m", "mpirpc", "run")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
ARGUMENTS = ["-n", "7", "--", "--trace", "two words", "$HOME;"]


@pytest.fixture(scope="module")
def notes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notes")
    command = [sys.executable, *RUN, "-n", 3, HERE / "spawning.py", folder, *ARGUMENTS]
    launch.succeeded(launch.run(command, env=LOOPBACK, cwd=folder))
    return {path.stem: json.loads(path.read_text()) for path in folder.iterdir()}


@pytest.fixture(scope="module")
def pids(notes):
    return [notes[f"start{rank}"]["pid"] for rank in range(3)]


def test_the_script_is_main_with_its_own_arguments_and_path(notes):
    start = notes["start1"]
    assert start["argv"][0] == str(HERE / "spawning.py") and start["argv"][2:] == ARGUMENTS
    assert start["path"] == str(HERE)
    assert start["main"] == [str(HERE / "spawning.py"), True]


def test_torchruns_variables_are_set(notes):
    for rank in "012":
        assert notes[f"start{rank}"]["place"] == [rank, "3", rank, "3"]
        assert notes[f"start{rank}"]["master"] == ["127.0.0.1", notes["start0"]["master"][1]]


@pytest.mark.parametrize(("label", "size"), [("three", 3), ("two", 2)])
def test_ranks_are_the_children_of_a_spawn_and_rank_0_is_their_parent(notes, pids, label, size):
    for index in range(size):
        assert notes[f"{label}{index}"] == {
            "place": [str(index), str(size)] * 2,
            "total": size * (size + 1) // 2,
            "pids": pids[:size],
            "parent": [pids[0], str(pids[0])],
        }
    assert f"{label}{size}" not in notes


def test_children_share_the_parents_tensors_and_queues(notes):
    assert notes["end0"]["counts"] == [2, 2, 1]
    assert notes["end0"]["queued"] == [0, 0, 1, 1, 2]


def test_too_few_ranks_is_an_error_that_gives_the_right_number(notes):
    for rank in "012":
        assert "launch with -n 4" in notes[f"refused{rank}"]["error"]
        assert notes[f"refused{rank}"]["place"] == notes[f"start{rank}"]["place"]


def test_without_join_only_rank_0_carries_on_and_can_spawn_again(notes, pids):
    assert notes["end0"]["children"] == [pids[1:], pids[1:], False, True]
    assert [notes[f"late{index}"]["pid"] for index in range(3)] == pids
    assert "end1" not in notes and "end2" not in notes


def test_data_loader_workers_are_real_processes(notes, pids):
    assert len(set(notes["end0"]["loaders"]) - set(pids)) == 2


def test_a_child_that_fails_ends_the_job_with_its_traceback(tmp_path):
    script = launch.write_script(
        tmp_path,
        """
        import mpirpc.compat
        mpirpc.compat.install()
        mpirpc.compat.install()
        import torch.distributed.rpc as rpc, torch.multiprocessing as mp

        def child(index):
            rpc.init_rpc(f"worker{index}", rank=index, world_size=2)
            if index == 1:
                raise KeyError("a mistake")
            rpc.shutdown()

        try:
            mp.spawn(child, nprocs=2)
        except Exception:
            pass
        """,
    )
    job = launch.mpiexec(2, script)
    assert job.returncode == 1
    assert "KeyError: 'a mistake'" in job.stderr and "rank 1: the spawned function" in job.stderr


def test_a_small_world_uses_the_first_ranks_and_the_scripts_status_is_the_jobs(tmp_path):
    script = launch.write_script(
        tmp_path,
        """
        import os, sys, torch.distributed as dist, torch.distributed.rpc as rpc
        dist.init_process_group("mpi")
        dist.barrier()
        dist.destroy_process_group()
        rank = int(os.environ["RANK"])
        rpc.init_rpc(f"worker{rank}", rank=rank, world_size=2)
        if rank == 0:
            peer = rpc.rpc_sync("worker1", os.getenv, ("RANK",))
            print(peer, os.environ["LOCAL_RANK"], flush=True)
        rpc.shutdown()
        sys.exit(7 if rank == 0 else 0)
        """,
    )
    job = launch.mpiexec(3, *RUN, script, env={"LOCAL_RANK": "mine"})
    assert (job.returncode, job.stdout.split()[:2]) == (7, ["1", "mine"]), job.stderr


def test_the_replaced_modules_on_two_ranks(tmp_path):
    trace, tests = tmp_path / "trace.json", HERE / "on_ranks.py"
    pytest_command = ["-m", "pytest", "-p", "mpirpc.testing", "-q", "--with-mpi", tests]
    job = launch.mpiexec(2, *RUN, "--trace", trace, *pytest_command, cwd=launch.ROOT, env=LOOPBACK)
    assert " passed" in launch.succeeded(job) and "skipped" not in job.stdout
    assert "add_one" in trace.read_text()


def test_spawn_refuses_to_copy_what_the_program_has_shared(tmp_path):
    script = launch.write_script(
        tmp_path,
        """
        import os, pytest, torch, torch.multiprocessing as mp
        from mpirpc.compat import _environment
        from mpirpc.errors import LaunchError

        def child(index, tensor, *_):
            assert tensor.sum() == 3

        model, plain = torch.nn.Linear(2, 3).share_memory(), torch.ones(3)
        for shared in (model, mp.Value("i")):
            with pytest.raises(LaunchError, match="cannot send spawn's args"):
                mp.start_processes(child, (plain, lambda: 0, shared), 2, start_method="fork")
        _environment.hosts[1] = "elsewhere"
        with pytest.raises(LaunchError, match=r"shape .3, 2. in shared .* another host, elsewhere"):
            mp.spawn(child, args=(plain, {"models": [model]}), nprocs=2)
        for _ in range(2):  # the first moves it to shared memory, as torch's would
            mp.spawn(child, args=(plain,), nprocs=2)
        """,
    )
    launch.succeeded(launch.mpiexec(2, *RUN, script))
