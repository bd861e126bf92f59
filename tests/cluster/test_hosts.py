import re
import subprocess
import sys

import pytest

from mpirpc._process import launcher
from tests.support import ulfm
from tests.support.endings import VICTIM
from tests.support.launch import ROOT, run, succeeded, write_script
from tests.support.stuck import STUCK, is_stuck


def test_rpc_the_backend_and_checkpoints_work_across_hosts(hosts, tmp_path):
    source = """
        import socket
        import torch
        import torch.distributed as dist

        import mpirpc
        import mpirpc.autograd
        import mpirpc.distributed
        from mpirpc import checkpoint

        mpirpc.init_rpc()
        dist.init_process_group("mpi")
        rank, size = dist.get_rank(), dist.get_world_size()
        far = (rank + size // 2) % size
        assert mpirpc.rpc_sync(far, socket.gethostname) != socket.gethostname()

        large = torch.arange(2 << 20, dtype=torch.int32)
        assert torch.equal(mpirpc.rpc_sync(far, torch.neg, args=(large,)), -large)
        calls = [mpirpc.rpc_async(far, abs, args=(-i,)) for i in range(500)]
        assert torch.futures.wait_all(calls) == list(range(500))
        kept = mpirpc.remote(far, torch.full, args=((3,), rank))
        assert mpirpc.rpc_sync((rank + 1) % size, lambda: kept.to_here().tolist()) == [rank] * 3
        x = torch.tensor(3.0, requires_grad=True)
        with mpirpc.autograd.context() as context:
            mpirpc.autograd.backward(context, [mpirpc.rpc_sync(far, torch.mul, args=(x, x))])
            assert mpirpc.autograd.get_gradients(context)[x] == 6

        total = large.clone()
        dist.all_reduce(total)
        assert torch.equal(total, large * size)

        checkpoint.save({"same": large, "own": checkpoint.PerRank(rank)}, "saved")
        state = {"same": torch.zeros_like(large), "own": checkpoint.PerRank(None)}
        checkpoint.load(state, "saved")
        assert torch.equal(state["same"], large) and state["own"].value == rank

        report = mpirpc.diagnose()
        assert "ranks 0-3 " in report or all(f"rank {r} " in report for r in range(size))
        assert "does not answer" not in report
        dist.barrier()
        dist.destroy_process_group()
        mpirpc.shutdown()
    """
    before = hosts.bytes_received()
    succeeded(hosts.mpiexec(2, write_script(tmp_path, source), cwd=tmp_path))
    assert hosts.bytes_received() - before > 4 * (8 << 20)


def test_doctor_sees_both_hosts_and_a_folder_that_they_do_not_share(hosts):
    result = hosts.mpiexec(1, "-m", "mpirpc", "doctor", "--checkpoint", hosts.folder / "local")
    assert result.returncode != 0
    assert "2: h1 (rank 0), h2 (rank 1)" in result.stdout
    assert re.search(r"round trip +\d+ us, .* rank 0 on h1 to rank 1 on h2", result.stdout)
    assert "error: rank 1 cannot see what rank 0 wrote" in result.stdout


@pytest.mark.parametrize(
    ("fate", "text"),
    [
        ("exit0", r"the meeting cannot finish: rank 1 has exited"),
        ("freeze", r"rank 1 \(process \d+ on h2\) has been silent[^$]*no answer from rank 1"),
    ],
)
def test_a_rank_on_the_other_host_is_named(hosts, fate, text):
    env = {"MPIRPC_WARN_AFTER": "1"}
    result = hosts.mpiexec(1, VICTIM, "team", fate, 1.5 if fate == "freeze" else 30, env=env)
    assert result.returncode != 0
    assert re.search(text, result.stderr), result.stderr


def test_the_learner_outlives_an_actor_on_the_other_host(hosts):
    if not ulfm.is_available():
        pytest.skip("only Open MPI 5 has ULFM")
    example = ROOT / "examples" / "actor_learner.py"
    result = hosts.mpiexec(2, example, "--kill-actor", launch_options=["--with-ft", "ulfm"])
    assert "with 2 of 3 actors" in succeeded(result)


def test_status_asks_the_other_host_over_mpi(hosts, tmp_path):
    command = [*hosts.command(2), STUCK, tmp_path]
    with subprocess.Popen(command, env=launcher.environment(), stdin=subprocess.DEVNULL) as job:
        try:
            assert is_stuck(tmp_path)
            first = (tmp_path / "stuck").read_text()
            report = succeeded(run([sys.executable, "-m", "mpirpc", "status", first]))
            (tmp_path / "go").write_text("x")
            assert job.wait(60) == 0
        finally:
            job.terminate()
    assert "rank 0 holds the GIL" in report and "\nranks 2, 3, MainThread:" in report


def test_a_hugging_face_model_over_two_hosts(hosts, tmp_path):
    source = """
        import pathlib, sys
        import pytest
        import mpirpc
        from tests.support.tiny_models import BATCH, TOKENS, assert_same_results, both

        def used(model):
            model(**BATCH, labels=TOKENS).loss.backward()
            tokens = model.generate(**BATCH, max_new_tokens=5, num_beams=2)
            return tokens, [each.grad for each in model.parameters()]

        with mpirpc.init_rpc() as me:
            if me.id == 0:
                assert_same_results(both("llama", pathlib.Path.cwd()), used)
                with pytest.raises(mpirpc.CheckpointError, match=r"rank 1., on h2, cannot see"):
                    both("llama", pathlib.Path(sys.argv[1]))
    """
    script, options = write_script(tmp_path, source), {"env": {"PYTHONPATH": str(ROOT)}}
    succeeded(hosts.mpiexec(1, script, hosts.folder / "local", cwd=tmp_path, **options))
