"""A rank's own subprocesses neither start MPI nor end it."""

import sys

from tests.support.launch import mpiexec, run, succeeded, write_script

CHILDREN = """
    import multiprocessing, os, sys
    from mpi4py import MPI
    from mpirpc._mpi import library
    from mpirpc._mpi.teams.create import open_team
    from mpirpc.errors import LaunchError

    def try_to_join():
        try:
            open_team("child", timeout=5).close()
        except LaunchError as error:
            assert "is a child of rank" in str(error)
            sys.exit(7)

    if __name__ == "__main__":
        team, pid = open_team("test", timeout=60), os.getpid()
        library.at_exit(lambda: os.getpid() == pid or os._exit(99))
        for method in ("fork", "spawn", "forkserver"):
            child = multiprocessing.get_context(method).Process(target=try_to_join)
            child.start()
            child.join()
            assert child.exitcode == 7 or team.size == 1 and child.exitcode == 0, method
        if (forked := os.fork()) == 0:
            sys.exit(3)  # runs every exit handler
        assert os.waitstatus_to_exitcode(os.waitpid(forked, 0)[1]) == 3
        assert team.allgather(team.rank, "x") == list(range(team.size))
"""


def test_children_are_refused_and_leave_the_job_alone(tmp_path):
    succeeded(mpiexec(2, write_script(tmp_path, CHILDREN), timeout=60))


def test_children_leave_a_rank_with_no_launcher_alone(tmp_path):
    succeeded(run([sys.executable, write_script(tmp_path, CHILDREN)], timeout=60))


def test_data_loader_workers_run_beside_rpc_and_the_backend(tmp_path):
    source = """
        import torch
        import torch.distributed as dist
        from mpi4py import MPI
        from torch.utils.data import DataLoader

        import mpirpc
        import mpirpc.distributed

        if __name__ == "__main__":
            mpirpc.init_rpc()
            dist.init_process_group("mpi")
            rank = dist.get_rank()
            kept = mpirpc.remote(1 - rank, torch.ones, args=(4,))
            for method in ["fork", "spawn"][: 2 - rank]:  # spawning is slow: once will do
                loader = DataLoader(range(8), 4, num_workers=1, multiprocessing_context=method)
                sums = [mpirpc.rpc_sync(1 - rank, torch.sum, args=(x,)).item() for x in loader]
                assert sums == [6, 22]
            total = kept.to_here()
            dist.all_reduce(total)
            assert total.tolist() == [2] * 4
            mpirpc.shutdown()
    """
    result = mpiexec(2, write_script(tmp_path, source))
    succeeded(result)
    assert "Traceback" not in result.stderr
