import re

from tests.support import ulfm
from tests.support.launch import mpiexec, succeeded, write_script


def test_a_shutdown_names_hung_handlers_and_a_driver_can_end_the_job_without_them(tmp_path):
    script = write_script(
        tmp_path,
        """
        import asyncio, contextlib, logging, threading
        import torch
        import mpirpc
        from mpirpc.rpc._agent import shutdown

        shutdown._FIRST_LOOK = 0.1
        told = threading.Event()

        class Teller(logging.Handler):
            def emit(self, record):
                if "whose callers have gone" in record.getMessage():
                    print(record.getMessage(), flush=True)
                    told.set()

        def until_told():
            told.wait()

        def compute():
            while True:
                torch.ones(64, 64).mm(torch.ones(64, 64))

        async def wait():
            await asyncio.Event().wait()

        class Runner:
            def run(self, function):
                function()

        def give_up(futures):
            for future in futures:
                with contextlib.suppress(TimeoutError):
                    future.wait()

        logging.getLogger("mpirpc").addHandler(Teller())
        with mpirpc.init_rpc() as me:
            if me.id == 0:
                actor = mpirpc.Actor(1, Runner)
                give_up([mpirpc.rpc_async(1, until_told, timeout=0.1)])
                give_up([actor.rpc_async(0.1).run(until_told)])

        with mpirpc.init_rpc() as me:
            if me.id == 0:
                actor = mpirpc.Actor(1, Runner)
                hung = [mpirpc.rpc_async(1, it, timeout=0.1) for it in (compute, wait)]
                give_up([*hung, actor.rpc_async(0.1).run(compute)])
                endless = mpirpc.rpc_async(1, lambda: threading.Event().wait(), timeout=0)
                mpirpc.shutdown(abandon=True)
                assert "shut down before" in str(endless.exception())

        with mpirpc.init_rpc() as me:
            assert mpirpc.rpc_sync(1 - me.id, abs, (-1,)) == 1
        """,
    )
    out = succeeded(mpiexec(2, script))
    assert "have one worker call shutdown(abandon=True)" in out
    for name in ("until_told", "Runner.run"):
        running = rf"worker1 \(rank 1\) has been running {name} for [\d.]+ s"
        assert re.search(rf"{running}, called by worker0 \(rank 0\), which has given up", out)


def test_under_ulfm_the_others_go_on_when_a_worker_dies(tmp_path):
    script = write_script(
        tmp_path,
        """
        import itertools, os, signal, threading
        import pytest
        import mpirpc

        closed = threading.Event()
        kept = []

        def count():
            try:
                yield from itertools.count()
            finally:
                closed.set()

        def make_and_read():
            kept.append(mpirpc.rpc_stream(1, count))
            next(kept[0])
            return mpirpc.Actor(1, list, ([5],))

        def was_closed():
            return closed.wait(30)

        class Member:
            def die_on(self, rank):
                if mpirpc.get_worker_info().id == rank:
                    os.kill(os.getpid(), signal.SIGKILL)
                return "alive"

        with mpirpc.init_rpc() as me:
            if me.id == 0:
                orphan = mpirpc.rpc_sync(2, make_and_read)
                group, stream = mpirpc.ActorGroup([1, 2], Member), mpirpc.rpc_stream(2, count)
                assert next(stream) == 0
                for use in (lambda: group.rpc_sync().die_on(2), lambda: list(stream)):
                    with pytest.raises(mpirpc.WorkerLostError, match="worker2"):
                        use()
                assert group.alive().rpc_sync().die_on(2) == ["alive"]
                assert mpirpc.rpc_sync(1, was_closed)
                assert orphan.rpc_sync().copy() == [5]
                with mpirpc.Executor() as pool:
                    assert list(pool.map(abs, range(-5, 0))) == [5, 4, 3, 2, 1]
                print("went on", flush=True)
        """,
    )
    assert "went on" in succeeded(ulfm.mpiexec(3, script))
