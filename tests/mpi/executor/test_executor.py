import asyncio
import concurrent.futures
import contextvars
import itertools
import sqlite3
import threading
import weakref
from concurrent.futures import BrokenExecutor, CancelledError

import pytest
import torch

import mpirpc
from mpirpc import Executor, autograd
from mpirpc.rpc._executor.task import Task
from tests.support.peers import (
    echo,
    event,
    eventually,
    held_on,
    hold,
    me,
    peer,
    signal,
    size,
    stat,
    token,
)

pytestmark = pytest.mark.mpi

either_way = pytest.mark.parametrize("isolate", [False, True], ids=["threads", "children"])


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


def test_a_buffered_map_gives_what_it_has_submitted_before_an_error(rpc):
    def cut_short():
        yield from range(5)
        raise OSError

    with Executor() as pool:
        maps = [pool.map(echo, cut_short(), buffersize=3), pool.map(echo, range(9), buffersize=3)]
        assert [next(maps[0]) for _ in range(5)] == [0, 1, 2, 3, 4]
    assert [next(maps[1]) for _ in range(3)] == [0, 1, 2]
    for results, error in zip(maps, (OSError, RuntimeError), strict=True):
        with pytest.raises(error):
            next(results)


@pytest.mark.parametrize("chunksize", [1, 2])
def test_a_map_keeps_no_result_and_only_closing_cancels_it_unread(rpc, chunksize):
    with Executor([peer()]) as pool:
        for result in pool.map(torch.zeros, range(3), chunksize=chunksize):
            watched = weakref.ref(result)
            del result
            assert watched() is None
        with held_on(peer()) as name:
            pool.map(hold, [name] * 6, chunksize=chunksize).close()
            assert rpc.stats()["queued_tasks"] == 0
            pool.map(signal, [(name, "ran")], chunksize=chunksize)
    assert rpc.rpc_sync(peer(), lambda: event((name, "ran")).is_set())


@pytest.mark.parametrize("chunksize", [1, 2])
def test_nor_does_the_thread_that_has_completed_the_task(rpc, chunksize, monkeypatch):
    publish, published, checked = Task.publish, threading.Event(), threading.Event()

    def publish_and_linger(task):
        publish(task)
        published.set()
        checked.wait(30)

    monkeypatch.setattr(Task, "publish", publish_and_linger)
    with Executor([peer()]) as pool:
        results = pool.map(torch.zeros, [1], chunksize=chunksize)
        assert published.wait(30)
        is_freed = weakref.ref(next(results))() is None
        checked.set()
    assert is_freed


@mpirpc.functions.async_execution
def doubled_later(number):
    return mpirpc.rpc_async(peer(), doubled, (number,))


class Doubler:
    async def __call__(self, number):
        return 2 * number


def test_chunks_wait_for_later_answers(rpc):
    with Executor() as pool:
        for function in doubled_later, Doubler():
            assert list(pool.map(function, range(5), chunksize=2)) == [0, 2, 4, 6, 8]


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
        assert "an executor with 1 task running and 2 queued" in rpc.diagnose()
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


def test_retry_on_alone_gives_two_retries(rpc):
    with Executor([peer()], retry_on=OSError) as pool:
        error = pool.submit(fail_on, [peer()], OSError()).exception()
    assert error.__notes__[0].count(f"worker{peer()} ") == 3


def until_cancelled(name):
    signal((name, "began"))
    eventually(mpirpc.cancelled)
    return threading.get_ident()


async def sleep_for_ever(name):
    signal((name, "began"))
    await asyncio.Event().wait()


@pytest.mark.parametrize("initializer", [None, int])
def test_a_running_task_hears_of_its_cancellation(rpc, initializer):
    with Executor([peer()], initializer=initializer) as pool:
        plain = pool.submit(until_cancelled, token())
        eventually(plain.running)
        assert not plain.cancel()
        assert plain.result() == pool.submit(threading.get_ident).result()
        awaiting = pool.submit(sleep_for_ever, name := token())
        rpc.rpc_sync(peer(), hold, ((name, "began"),))
        assert stat(peer(), "running_handlers") >= 2
        awaiting.cancel()
        with pytest.raises(CancelledError):
            awaiting.result()
        assert pool.submit(doubled, 2).result() == 4


own, variable = threading.local(), contextvars.ContextVar("variable", default="unset")


def prepare():
    own.database = sqlite3.connect(":memory:")  # which only its own thread may use
    own.serial = token()
    variable.set("set")
    torch.set_grad_enabled(False)


async def prepare_async():
    await asyncio.sleep(0)
    prepare()


def look_and_meddle(_=None):
    seen = own.database.execute("select 1").fetchone(), variable.get(), torch.is_grad_enabled()
    variable.set("meddled")
    torch.set_grad_enabled(True)
    return seen, own.serial


async def look_async(_):
    await asyncio.sleep(0)
    return look_and_meddle()


@either_way
@pytest.mark.parametrize("initializer", [prepare, prepare_async])
def test_each_task_begins_with_what_its_slots_initializer_has_set(rpc, isolate, initializer):
    with Executor([peer()], tasks_per_worker=2, isolate=isolate, initializer=initializer) as pool:
        found = [*pool.map(look_and_meddle, range(10)), *pool.map(look_async, range(10))]
    assert {seen for seen, _ in found} == {((1,), "set", False)}
    assert len({serial for _, serial in found}) <= 2


@pytest.mark.slow
def test_a_task_that_times_out_is_told_and_loses_its_slot_if_it_runs_on(rpc):
    with Executor([peer()], timeout=1, retry_on=Exception, initializer=prepare) as pool:
        serial = pool.submit(look_and_meddle).result()[1]
        for stops in until_cancelled, sleep_for_ever:
            assert type(pool.submit(stops, token()).exception()) is rpc.DeadlineError
        assert pool.submit(look_and_meddle).result()[1] == serial
        with held_on(peer()) as name:
            late, after = pool.submit(hold, name), pool.submit(look_and_meddle)
            assert type(late.exception()) is rpc.DeadlineError and not after.running()
            assert after.result()[1] != serial
            assert "has been running hold for" in rpc.diagnose()


def task_threads():
    return sum(thread.name == "mpirpc-task" for thread in threading.enumerate())


def test_max_workers_caps_the_slots_and_dropping_the_executor_ends_them(rpc):
    everyone = range(size())
    assert Executor(everyone, tasks_per_worker=3)._max_workers == 3 * size()
    if me() == 0:
        pool, name = Executor(everyone, tasks_per_worker=3, max_workers=size() + 1), token()
        futures = [pool.submit(hold, name, at) for at in range(size() + 4)]
        assert (pool._max_workers, rpc.stats()["queued_tasks"]) == (size() + 1, 3)
        eventually(lambda: rpc.rpc_all(task_threads) == [2] + [1] * (size() - 1))
        del pool
        rpc.rpc_all(signal, (name,))
        assert [future.result() for future in futures] == [*range(size() + 4)]
        eventually(lambda: rpc.rpc_all(task_threads) == [0] * size())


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


def wait_for_call_back(name):
    with Executor([peer()]) as pool:
        futures = [pool.submit(mpirpc.rpc_sync, me(), echo, (at,)) for at in range(2)]
        if name == "wait":
            return sum(it.result(0) for it in concurrent.futures.wait(futures).done)
        return sum(it.result(0) for it in concurrent.futures.as_completed(futures))


@pytest.mark.rpc_options(num_worker_threads=1)
@pytest.mark.parametrize("name", ["wait", "as_completed"])
def test_a_handler_gives_up_its_slot_in_the_standard_waits(rpc, name):
    assert rpc.rpc_sync(peer(), wait_for_call_back, (name,)) == 1


def paths(steps):
    if steps < 2:
        return 1
    with Executor(mpirpc.workers()) as pool:
        futures = [pool.submit(paths, steps - size) for size in (1, 2)]
        return sum(future.result() for future in concurrent.futures.as_completed(futures))


def endless():
    return Executor([peer()]).submit(endless).result()


@pytest.mark.rpc_options(num_worker_threads=1, max_nesting_depth=12)
def test_tasks_nest_up_to_the_limit(rpc):
    assert paths(6) == 13
    with pytest.raises(rpc.LimitError, match="nested more than 12 deep"):
        endless()


def test_shutdown_of_rpc_waits_for_queued_tasks():
    with mpirpc.init_rpc():
        pool = Executor()
        futures = [pool.submit(echo, at) for at in range(200)]
    assert [future.result(0) for future in futures] == list(range(200))
    with pytest.raises(mpirpc.MpirpcError, match="shut down"):
        pool.submit(int)


def test_misuse_is_refused_with_the_cause(rpc):
    for terms in (
        {"tasks_per_worker": 0},
        {"retries": -1},
        {"max_workers": 0},
        {"workers": []},
        {"timeout": -2},
    ):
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
