from tests.support import ulfm
from tests.support.launch import succeeded, write_script


def test_a_killed_reader_stops_no_trainer_and_a_killed_trainer_changes_no_model(tmp_path):
    source = """
        import os, signal
        import pytest, torch
        from mpi4py import MPI
        import mpirpc
        from mpirpc.weights import Publisher, Subscriber, _source

        def die(*_):
            os.kill(os.getpid(), signal.SIGKILL)

        with mpirpc.init_rpc() as me:
            state = {"w": torch.zeros(300_000)}
            if me.id == 1:
                publisher = Publisher(comm=MPI.COMM_SELF, keep=1, timeout=60)
                publisher.publish(1, {"w": torch.ones(300_000)})
                with pytest.raises(mpirpc.WorkerLostError):
                    mpirpc.rpc_sync(2, signal.pause)
                publisher.publish(2, {"w": torch.full((300_000,), 2.0)})
            elif me.id == 2:
                _source.receive = die  # with its pin, and its hold on the slot
                Subscriber(1, comm=MPI.COMM_SELF).pull(state, at_least=1)
            else:
                subscriber = Subscriber(1, comm=MPI.COMM_SELF)
                assert subscriber.pull(state, at_least=2) == 2
                mpirpc.rpc_async(1, die)
                with pytest.raises(mpirpc.WorkerLostError, match="worker1"):
                    subscriber.pull(state, at_least=3)
                print(subscriber.version, state["w"].unique().tolist())
        """
    result = ulfm.mpiexec(3, write_script(tmp_path, source), timeout=90)
    assert succeeded(result) == "2 [2.0]\n"
