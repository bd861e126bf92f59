"""Tasks that reach their own executor through a global, and wait for its tasks."""

import asyncio
import concurrent.futures
import threading
import time

import pytest

import mpirpc
from mpirpc import Executor, MpirpcError
from mpirpc.rpc._executor import deadlocks
from tests.support.peers import echo, me, peer

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("rpc")]

shared = {}

WAITS = {
    "result": lambda pool: pool.submit(echo, 7).result(),
    "dependent": lambda pool: pool.submit(echo, pool.submit(echo, 7)).result(),
    "map": lambda pool: next(pool.map(echo, [7])),
    "unordered": lambda pool: next(pool.map(echo, [7], unordered=True)),
    "wait": lambda pool: concurrent.futures.wait([pool.submit(echo, 7)]).done.pop().result(),
    "as_completed": lambda pool: next(
        concurrent.futures.as_completed([pool.submit(echo, 7)])
    ).result(),
    "our wait": lambda pool: mpirpc.wait([pool.submit(echo, 7)])[0][0].result(),
    "our as_completed": lambda pool: next(mpirpc.as_completed([pool.submit(echo, 7)])).result(),
}


@pytest.fixture(autouse=True)
def _look_often(monkeypatch):
    monkeypatch.setattr(deadlocks, "_SECONDS_BETWEEN_LOOKS", 0.005)


def own_pool(slots):
    shared["pool"] = Executor([me()], tasks_per_worker=slots)
    return shared["pool"]


def parent(how):
    return WAITS[how](shared["pool"])


async def async_parent(_):
    return await shared["pool"].submit(echo, 7)


@pytest.mark.parametrize("how", WAITS)
def test_a_wait_in_the_only_slot_raises_and_the_executor_goes_on(how):
    with own_pool(1) as pool:
        with pytest.raises(MpirpcError, match="another that can never finish"):
            pool.submit(parent, how).result()
        assert pool.submit(echo, 1).result() == 1


async def await_beside_other_work():
    inner = asyncio.ensure_future(shared["pool"].submit(echo, 7))
    while "awaits another that cannot start" not in shared["caplog"].text:
        await asyncio.sleep(0.005)
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(inner, 0.05)


def test_an_await_in_the_only_slot_warns_and_goes_on_until_its_timeout(caplog):
    shared["caplog"] = caplog
    with own_pool(1) as pool:
        pool.submit(await_beside_other_work).result()


@pytest.mark.parametrize(
    ("function", "how"), [*((parent, how) for how in WAITS), (async_parent, "await")]
)
def test_a_wait_goes_on_while_another_slot_is_only_busy(function, how):
    with own_pool(2) as pool:
        busy, waiting = pool.submit(time.sleep, 0.1), pool.submit(function, how)
        assert waiting.result() == 7 and busy.result() is None


def meet_and_wait():
    shared["barrier"].wait()
    return parent("result")


def test_of_several_slots_one_raises_and_the_others_finish():
    shared["barrier"] = threading.Barrier(3)
    with own_pool(3) as pool:
        futures = [pool.submit(meet_and_wait) for _ in range(3)]
        errors = [future.exception() for future in futures]
    assert [type(error) for error in errors if error is not None] == [MpirpcError]
    assert [future.result() for future in futures if future.exception() is None] == [7, 7]


def wait_for_another_executor():
    later = shared["pool"].submit(echo, 7)
    with pytest.raises(concurrent.futures.TimeoutError):
        later.result(0.05)
    with Executor([peer()]) as other:
        concurrent.futures.wait([shared["done"], other.submit(time.sleep, 0.1)])
        other.submit(time.sleep, 0.1).result()
        assert later not in mpirpc.wait([other.submit(time.sleep, 0.1), later])[0]
    assert later not in mpirpc.wait([mpirpc.remote(peer(), time.sleep, (0.1,)), later])[0]
    shared["later"] = later


def test_waits_with_a_timeout_or_for_another_executor_are_left_alone():
    with own_pool(1) as pool:
        shared["done"] = pool.submit(echo, 0)
        pool.submit(wait_for_another_executor).result()
        assert shared["later"].result() == 7


def wait_for_a_thread_or_a_task():
    later = shared["pool"].submit(echo, 7)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        futures = [later, threads.submit(time.sleep, 0.1)]
        assert later not in concurrent.futures.wait(futures, return_when="FIRST_COMPLETED").done
        futures = [later, threads.submit(time.sleep, 0.1)]
        assert next(concurrent.futures.as_completed(futures)) is not later


def test_a_wait_that_a_threads_future_can_end_is_left_alone():
    with own_pool(1) as pool:
        pool.submit(wait_for_a_thread_or_a_task).result()


async def give_up_waiting():
    future = shared["pool"].submit(echo, 7)
    waiter = asyncio.ensure_future(future)
    await asyncio.sleep(0)
    waiter.cancel()
    await asyncio.wait([waiter])
    return future.cancelled()


def test_cancelling_an_await_in_a_task_cancels_the_awaited_task(monkeypatch):
    monkeypatch.setattr(deadlocks, "_SECONDS_BETWEEN_LOOKS", 60)
    with own_pool(1) as pool:
        assert pool.submit(give_up_waiting).result()


def shut_down():
    shared["pool"].shutdown()


def test_a_task_that_shuts_its_executor_down_does_not_wait_for_itself():
    with own_pool(2) as pool, pytest.raises(MpirpcError, match="would wait for itself"):
        pool.submit(shut_down).result()
