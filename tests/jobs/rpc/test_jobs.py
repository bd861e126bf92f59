import sys

from tests.support.launch import mpiexec, run, succeeded, write_script


def test_plain_python_is_a_world_of_one_and_may_forget_shutdown(tmp_path):
    script = write_script(
        tmp_path,
        """
        import sys
        import threading

        import torch

        import mpirpc
        from mpirpc import autograd

        assert "mpi4py.MPI" not in sys.modules
        with mpirpc.init_rpc():
            assert mpirpc.workers() == [mpirpc.WorkerInfo("worker0", 0)]
            x = torch.ones(100_000, requires_grad=True)
            with autograd.context() as context:
                autograd.backward(context, [mpirpc.remote(0, torch.square, (x,)).to_here().sum()])
                print("gradient", autograd.get_gradients(context)[x].mean().item())
        print("threads", threading.active_count())
        assert "sympy" not in sys.modules, "the first backward pass paid for a slow import"

        def hop(left):
            mpirpc.rpc_async("solo", hop, (left - 1,)) if left else print("landed")

        mpirpc.init_rpc("solo")
        kept = mpirpc.remote("solo", int)
        hop(100)
        """,
    )
    job = run([sys.executable, script])
    assert succeeded(job).splitlines() == ["gradient 2.0", "threads 1", "landed"]
    assert job.stderr == ""


def test_a_script_sends_its_own_functions_and_shared_tensors(tmp_path):
    script = write_script(
        tmp_path,
        """
        import torch

        import mpirpc

        calls = 0

        class Refusal(Exception):
            def __init__(self, *, code):
                self.code = code

        def count():
            global calls
            calls += 1
            if calls == 3:
                raise Refusal(code=calls)
            return calls

        options = mpirpc.Options(pickler=mpirpc.SharedMemoryPickler())
        with mpirpc.init_rpc(rpc_backend_options=options) as me:
            if me.id == 0:
                print(mpirpc.rpc_sync(1, count), mpirpc.rpc_sync(1, lambda: count()), calls)
                try:
                    mpirpc.rpc_sync(1, count)
                except Refusal as refusal:
                    print("refused", refusal.code)
                shared, private = torch.zeros(3).share_memory_(), torch.zeros(3)
                for tensor in (shared[1:], private):
                    mpirpc.rpc_sync(1, torch.Tensor.add_, (tensor, 1))
                print(shared.tolist(), private.tolist())
        """,
    )
    lines = succeeded(mpiexec(2, script)).splitlines()
    assert lines == ["1 2 0", "refused 3", "[0.0, 1.0, 1.0] [0.0, 0.0, 0.0]"]


def test_a_thread_level_below_multiple_fails_every_rank_with_the_cause(tmp_path):
    script = write_script(
        tmp_path,
        """
        import os

        import mpi4py

        mpi4py.rc.thread_level = "funneled"
        from mpi4py import MPI

        import mpirpc

        try:
            mpirpc.init_rpc()
        except mpirpc.LaunchError as error:
            os.write(1, f"{MPI.COMM_WORLD.rank} {'MPI_THREAD_MULTIPLE' in str(error)}\\n".encode())
        """,
    )
    assert sorted(mpiexec(2, script).stdout.splitlines()) == ["0 True", "1 True"]
