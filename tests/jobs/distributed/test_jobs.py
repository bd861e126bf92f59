import sys

import pytest

from tests.support.launch import ROOT, mpiexec, run, succeeded, write_script


@pytest.mark.any_mpi
def test_the_example_trains_as_one_process_does():
    lines = succeeded(mpiexec(2, ROOT / "examples" / "data_parallel.py")).splitlines()
    assert [line.split(":")[0] for line in lines] == ["DDP", "FSDP2"]


@pytest.mark.any_mpi
def test_importing_starts_nothing_and_leaves_a_built_in_backend_alone(tmp_path):
    source = """
        import sys
        import threading
        import torch
        import torch.distributed as dist
        import mpirpc

        assert not dist.is_backend_available("mpirpc")
        c10d = dist.distributed_c10d
        c10d._MPI_AVAILABLE, c10d.ProcessGroupMPI = True, "built in"
        helper = c10d._new_process_group_helper

        import mpirpc.distributed

        assert c10d.ProcessGroupMPI == "built in" and c10d._new_process_group_helper is helper
        assert "mpi4py.MPI" not in sys.modules and not torch.cuda.is_initialized()
        assert threading.active_count() == 1

        dist.init_process_group("mpirpc", init_method="mpi://")  # a job of one, with no launcher
        tensor = torch.ones(1)
        dist.all_reduce(tensor)
        print(dist.get_backend(), dist.get_world_size(), tensor.item())
    """
    assert succeeded(run([sys.executable, write_script(tmp_path, source)])) == "mpirpc 1 1.0\n"


def test_a_rank_that_exits_finishes_its_work_and_is_then_named(tmp_path):
    source = """
        import atexit
        import torch
        import torch.distributed as dist
        import mpirpc.distributed

        dist.init_process_group("mpi")
        other = dist.new_group()
        tensor = torch.full((500_000,), dist.get_rank() + 1)
        try:
            dist.all_reduce(tensor[: 1 + dist.get_rank()])
        except RuntimeError as error:
            if dist.get_rank() == 0:
                print(error)

        if dist.get_rank() == 1:  # ends with no wait and no destroy_process_group
            dist.all_reduce(tensor.clone(), async_op=True)
            dist.isend(tensor, 0)
            atexit.register(dist.barrier)
        else:
            dist.all_reduce(tensor)
            print(tensor.unique().tolist())
            dist.barrier()
            dist.recv(tensor, 1)
            print(tensor.unique().tolist())
            for call in (dist.barrier, lambda: dist.recv(tensor, 1, other)):
                try:
                    call()
                except RuntimeError as error:
                    print(type(error).__name__, error)
    """
    job = mpiexec(2, write_script(tmp_path, source))
    mismatch, total, sent, barrier, receive = succeeded(job).splitlines()
    assert "1 of torch.int64" in mismatch and "2 of torch.int64" in mismatch
    assert (total, sent) == ("[3]", "[2]")
    assert barrier.startswith("WorkerLostError rank 0: barrier") and "rank 1 has exited" in barrier
    assert receive.startswith("WorkerLostError rank 0: recv") and "rank 1 has exited" in receive
