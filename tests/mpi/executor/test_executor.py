import asyncio
import concurrent.futures
import itertools
import threading
from concurrent.futures import BrokenExecutor, CancelledError

import pytest
import torch

import mpirpc
from mpirpc import Executor, autograd
from tests.support.peers import echo, event, held_on, hold, me, peer, signal, size, token

pytestmark = pytest.mark.mpi


async def doubled(number):
    return 2 * number


@pytest.mark.parametrize("chunksize", [1, 7])
@pytest.mark.parametrize("buffersize", [None, 3])
def test_map_gives_what_the_builtin_does(rpc, chunksize, buffersize):
    terms = {"chunksize": chunksize, "buffersize": buffersize}
    expected = list(map(divmod, range(100), range(1, 60)))
    with Executor(tasks_per_worker=2) as pool:
        assert list(pool.map(divmod, range(100), range(1, 60), **terms)) == expected
        assert sorted(pool.map(doubled, range(20), unordered=True, **terms)) == [*range(0, 40, 2)]
        with pytest.raises(ZeroDivisionError):
            list(pool.map(divmod, [1, 1], [1, 0], **terms))
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(int)


def test_map_reads_no_further_than_its_buffer(rpc):
    numbers = itertools.count()
    with Executor() as pool:
        results = pool.map(echo, numbers, buffersize=4)
        assert [next(results), next(results)] == [0, 1] and next(numbers) == 6
        results.close()


def test_it_works_with_the_standard_library(rpc):
    async def main():
        return await asyncio.get_running_loop().run_in_executor(pool, pow, 2, 5)

    with Executor() as pool:
        futures = [pool.submit(dict, fn=at) for at in range(20)]
        done = concurrent.futures.as_completed(futures)
        assert sorted(future.result()["fn"] for future in done) == list(range(20))
        assert asyncio.run(main()) == 32
        assert {*pool.map(lambda _: me(), range(30))} == set(range(size())) - {me()}


def test_a_slow_task_delays_no_other(rpc):
    name = token()
    with Executor(rpc.workers()) as pool:
        slow = pool.submit(hold, name, "slow")
        assert list(pool.map(echo, range(50))) == list(range(50))
        with pytest.raises(concurrent.futures.TimeoutError):
            slow.result(0.01)
        rpc.rpc_all(signal, (name,))
    assert slow.result(0) == "slow"


def test_a_task_can_be_cancelled_until_it_starts_and_keeps_its_arguments(rpc):
    pool, tensor = Executor([peer()]), torch.zeros(1 << 18)
    with held_on(peer()) as name:
        running, dropped = pool.submit(hold, name), pool.submit(signal, (name, "ran"))
        kept = pool.submit(torch.sum, tensor)
        tensor += 1
        assert rpc.stats()["queued_tasks"] == 2
        assert "an executor with 1 tasks running and 2 queued" in rpc.diagnose()
        assert not running.cancel() and dropped.cancel()
        assert concurrent.futures.wait([dropped], 0).done
    assert kept.result() == 0
    with held_on(peer()) as other:
        futures = [pool.submit(hold, other) for _ in range(3)]
        pool.shutdown(wait=False, cancel_futures=True)
    assert [future.cancelled() for future in futures] == [False, True, True]
    with pytest.raises(CancelledError):
        dropped.result()
    assert not rpc.rpc_sync(peer(), lambda: event((name, "ran")).is_set())


def fail_on(ranks, error):
    if me() in ranks:
        raise error
    return me()


def test_only_chosen_errors_are_retried_and_on_another_worker(rpc):
    everyone = range(size())
    with Executor(everyone, retries=size() - 1, retry_on=OSError) as pool:
        futures = [pool.submit(fail_on, everyone[1:], OSError()) for _ in range(10)]
        assert [future.result() for future in futures] == [0] * 10
        error = pool.submit(fail_on, everyone, OSError("all")).exception()
        assert type(error) is OSError
        assert all(error.__notes__[0].count(f"worker{rank} ") == 1 for rank in everyone)
        for own in (KeyError(), rpc.WorkerLostError("another's")):
            error = pool.submit(fail_on, everyone, own).exception()
            assert type(error) is type(own) and not hasattr(error, "__notes__")


def test_a_task_that_times_out_keeps_its_slot_and_is_not_retried(rpc):
    with Executor([peer()], timeout=2, retry_on=Exception) as pool:
        with held_on(peer()) as name:
            late, after = pool.submit(hold, name), pool.submit(echo, "after")
            with pytest.raises(rpc.DeadlineError):
                late.result()
            assert not after.running()
        assert after.result() == "after"


def test_the_initializer_runs_first_or_breaks_the_executor(rpc):
    name = token()
    with Executor(initializer=signal, initargs=(name,)) as pool:
        assert all(pool.map(lambda _: event(name).is_set(), range(10)))
    with held_on(peer()) as other:
        pool = Executor([peer()], initializer=lambda: 1 / hold(other, 0))
        queued = pool.submit(int)
    with pytest.raises(BrokenExecutor, match="initializer raised ZeroDivisionError"):
        queued.result()
    with pytest.raises(BrokenExecutor):
        pool.submit(int)


def test_callbacks_run_on_the_pool(rpc):
    threads = []
    with Executor([peer()]) as pool:
        with held_on(peer()) as name:
            future = pool.submit(hold, name)
            future.add_done_callback(lambda _: threads.append(threading.current_thread().name))
            future.add_done_callback(lambda _: pool.shutdown())
        future.result()
    assert threads == ["mpirpc-rpc"]


def fan_out(to):
    with Executor([to]) as pool:
        return sum(pool.map(echo, range(10)))


@pytest.mark.rpc_options(num_worker_threads=1)
def test_a_handler_that_waits_for_a_task_gives_up_its_slot(rpc):
    assert rpc.rpc_sync(peer(), fan_out, (peer(),)) == 45


def test_shutdown_of_rpc_waits_for_queued_tasks():
    with mpirpc.init_rpc():
        pool = Executor()
        futures = [pool.submit(echo, at) for at in range(200)]
    assert [future.result(0) for future in futures] == list(range(200))
    with pytest.raises(mpirpc.MpirpcError, match="shut down"):
        pool.submit(int)


def test_misuse_is_refused_with_the_cause(rpc):
    for terms in ({"tasks_per_worker": 0}, {"retries": -1}, {"workers": []}, {"timeout": -2}):
        with pytest.raises(ValueError, match=next(iter(terms))):
            Executor(**terms)
    for terms in ({"workers": 4}, {"retry_on": [OSError()]}):
        with pytest.raises(TypeError, match=next(iter(terms))):
            Executor(**terms)
    with Executor() as pool:
        with pytest.raises(rpc.SerializationError):
            pool.submit(echo, threading.Lock())
        assert type(pool.submit(threading.Lock).exception()) is rpc.SerializationError
        with autograd.context(), pytest.raises(rpc.MpirpcError, match="autograd context"):
            pool.submit(int)
