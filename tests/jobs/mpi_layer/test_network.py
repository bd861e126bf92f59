"""Traffic over MPI's network path, which differs from shared memory, with no need for two hosts."""

import pytest

from tests.support.launch import launcher_version, mpiexec, succeeded, write_script

NO_SHARED_MEMORY = {
    "MPIR_CVAR_NOLOCAL": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,tcp",
    "OMPI_MCA_btl_tcp_if_include": "lo",
}


def test_messages_that_arrive_before_their_receive_are_delivered(tmp_path):
    # With MPICH 5.0 on UCX, a receive from any source that matches one of these never completes.
    source = """
        from datetime import timedelta
        import torch
        import torch.distributed as dist
        import mpirpc
        import mpirpc.distributed

        mpirpc.init_rpc()
        other = 1 - mpirpc.get_worker_info().id
        calls = [mpirpc.rpc_async(other, abs, args=(-i,), timeout=20) for i in range(500)]
        assert torch.futures.wait_all(calls) == list(range(500))
        mpirpc.shutdown()

        dist.init_process_group("mpi", timeout=timedelta(seconds=20))
        sends = [dist.isend(torch.tensor(i), other) for i in range(3)]
        dist.barrier()
        for i, send in enumerate(sends):
            received = torch.tensor(-1)
            assert dist.recv(received) == other and received == i
            send.wait()
        dist.destroy_process_group()
    """
    succeeded(mpiexec(2, write_script(tmp_path, source), env=NO_SHARED_MEMORY))


def test_a_first_team_of_some_ranks_opens_over_ucx():
    if "Open MPI" not in launcher_version():
        pytest.skip("the variables are Open MPI's")
    ucx = {"pml": "ucx", "pml_ucx_tls": "any", "pml_ucx_devices": "any"}
    env = {f"OMPI_MCA_{name}": value for name, value in ucx.items()} | {"UCX_TLS": "sm,self"}
    program = """if True:
        from mpirpc._mpi import library
        from mpirpc._mpi.teams.create import open_team

        if (rank := library.start().COMM_WORLD.rank) > 0:
            team = open_team("test", ranks=[2, 1])
            assert team.allgather(rank, "x") == [2, 1]
            team.close()
    """
    succeeded(mpiexec(3, "-c", program, env=env))
