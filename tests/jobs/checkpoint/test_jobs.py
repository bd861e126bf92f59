"""What only a whole job can show: real kills, real signals, and how the job ends."""

import sys

import pytest
import torch

from mpirpc import checkpoint
from tests.support.launch import ROOT, mpiexec, run, succeeded, write_script

pytestmark = pytest.mark.any_mpi


def test_real_kills_leave_whole_checkpoints():
    report = succeeded(run([sys.executable, ROOT / "scripts/soak_checkpoint.py", "--kills", 6]))
    assert report.startswith("6 kills, and each left a whole checkpoint")


def test_one_process_needs_neither_mpi_nor_cuda_and_reports_a_failed_save_at_exit(tmp_path):
    script = """
        import sys, torch
        from mpirpc import checkpoint, cli, sharding, testing

        with testing.fake_world(0, 1):
            state = {"w": sharding.ones(sharding.ChunkShardingSpec(0, ["rank:0/cpu"] * 2), 4)}
            checkpoint.async_save(state, "good")
        assert checkpoint.read("good")["w"].tolist() == [1] * 4
        assert cli.main(["ckpt", "verify", "good"]) == 0
        print("started:", "mpi4py.MPI" in sys.modules, torch.cuda.is_initialized())
        checkpoint.async_save({}, __file__, collective=False)
    """
    job = run([sys.executable, write_script(tmp_path, script)], cwd=tmp_path)
    assert "started: False False" in job.stdout, job.stderr
    assert job.returncode == 1 and "async_save failed" in job.stderr and "is a file" in job.stderr


def test_a_disk_that_fills_in_the_last_async_save_fails_the_job(tmp_path):
    script = """
        import resource, torch
        from mpi4py import MPI
        from mpirpc import checkpoint

        checkpoint.async_save({"w": torch.zeros(2**20)}, "saved").result()
        if MPI.COMM_WORLD.rank == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
        checkpoint.async_save({"w": torch.ones(2**20)}, "saved")
    """
    job = mpiexec(2, write_script(tmp_path, script), cwd=tmp_path)
    assert job.returncode != 0
    assert "async_save failed: rank 1: cannot write" in job.stderr and "too large" in job.stderr
    assert torch.equal(checkpoint.read(tmp_path / "saved")["w"], torch.zeros(2**20))


def test_a_rank_that_does_not_save_is_named(tmp_path):
    script = """
        import threading
        from mpi4py import MPI
        from mpirpc import checkpoint

        checkpoint.save({"step": 1}, "saved")
        if MPI.COMM_WORLD.rank == 1:
            threading.Event().wait()
        checkpoint.save({"step": 2}, "saved", timeout=0.5)
    """
    job = mpiexec(2, write_script(tmp_path, script), cwd=tmp_path)
    last_error = job.stderr[job.stderr.index("DeadlineError: ") :]
    assert job.returncode != 0 and "checkpoint.save" in last_error and "rank 1" in last_error
    assert checkpoint.read(tmp_path / "saved") == {"step": 1}


def test_the_benchmarks_run(tmp_path):
    table = succeeded(mpiexec(2, "-m", "mpirpc", "bench", "checkpoint", "--quick", cwd=tmp_path))
    assert all(word in table for word in ("DCP", "plain write", "memory copy", "warm cache"))
    growth = succeeded(
        mpiexec(2, ROOT / "benchmarks/checkpoint_growth.py", "--quick", cwd=tmp_path)
    )
    assert "extra memory" in growth and "ten times" in growth
    assert list(tmp_path.iterdir()) == []


def test_the_manifest_of_thousands_of_simulated_ranks_stays_small():
    script = ROOT / "benchmarks/simulate_checkpoint.py"
    table = succeeded(run([sys.executable, script, "--ranks", 4096]))
    sizes = [line.split(" | ")[7] for line in table.splitlines() if "| 4,096 |" in line]
    assert len(sizes) == 3 and all(int(size.removesuffix(" kB")) < 500 for size in sizes)


@pytest.mark.parametrize("sent", [("a worker", "SIGUSR1"), ("every rank", "SIGTERM")])
def test_a_signal_makes_a_driver_save_and_its_workers_live_to_write(tmp_path, sent):
    script = """
        import itertools, os, signal, sys, torch
        from mpi4py import MPI
        import mpirpc
        from mpirpc import checkpoint
        from mpirpc.nn import RemoteModule

        rank, pids = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.allgather(os.getpid())
        if rank == 0:
            manager = checkpoint.CheckpointManager("run", signals=True, collective=False)
        else:
            checkpoint.watch_signals()
        mpirpc.init_rpc(f"worker{rank}")
        if rank == 0:
            state = {"model": RemoteModule("worker1/cpu", torch.nn.Linear, (2, 3))}
            for state["step"] in itertools.count(1):
                if state["step"] == 3:
                    for pid in pids[1:] if sys.argv[1] == "a worker" else pids:
                        os.kill(pid, signal.Signals[sys.argv[2]])
                if manager.save_if_preempted(state["step"], state):
                    break
        mpirpc.shutdown()
    """
    succeeded(mpiexec(2, write_script(tmp_path, script), *sent, cwd=tmp_path, timeout=60))
    manager = checkpoint.CheckpointManager(tmp_path / "run")
    (step,) = manager.steps()
    saved = checkpoint.read(manager.path(step))
    assert saved["step"] == step >= 3 and saved["model"]["weight"].shape == (3, 2)
