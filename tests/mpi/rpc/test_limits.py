"""Nesting, floods and sizes."""

import threading

import pytest
import torch

import mpirpc
from mpirpc.functions import async_execution
from tests.support.peers import (
    PATIENCE,
    barrier,
    echo,
    eventually,
    hold,
    me,
    peer,
    signal,
    size,
    stat,
    token,
)

pytestmark = pytest.mark.mpi


def wait_on_an_event(*call):
    done, future = threading.Event(), mpirpc.rpc_async(*call)
    future.add_done_callback(lambda _: done.set())
    assert done.wait(PATIENCE)
    return future.value()


def wait_in_a_callback(*call):
    return mpirpc.rpc_async(peer(), int).then(lambda _: mpirpc.rpc_sync(*call)).wait()


WAITS = {
    "rpc_sync": mpirpc.rpc_sync,
    "wait": lambda *call: mpirpc.rpc_async(*call).wait(),
    "wait_all": lambda *call: torch.futures.wait_all([mpirpc.rpc_async(*call)])[0],
    "collect_all": lambda *c: torch.futures.collect_all([mpirpc.rpc_async(*c)]).wait()[0].value(),
    "then": lambda *call: mpirpc.rpc_async(*call).then(lambda future: future.wait()).wait(),
    "event": wait_on_an_event,
    "callback": wait_in_a_callback,
    "to_here": lambda *call: mpirpc.remote(*call).to_here(),
    "local_value": lambda _, *call: mpirpc.remote(me(), *call).local_value(),
    "proxy": lambda *call: mpirpc.remote(*call).rpc_sync().conjugate(),
    "rpc_all": lambda to, *call: mpirpc.rpc_all(*call, workers=[to])[0],
    "rpc_all_async": lambda to, *call: mpirpc.rpc_all_async(*call, workers=[to]).wait()[0],
}


def descend(wait, depth):
    return 1 + WAITS[wait](peer(), descend, (wait, depth - 1)) if depth else 0


@pytest.mark.rpc_options(num_worker_threads=1)
@pytest.mark.parametrize("wait", WAITS)
def test_calls_nest_deeper_than_the_pool(rpc, wait):
    assert descend(wait, 3 * size()) == 3 * size()


@pytest.mark.rpc_options(max_nesting_depth=20)
def test_nesting_past_the_limit_is_an_error(rpc):
    if me() == 0:
        assert descend("rpc_sync", 20) == 20
        for wait in ("rpc_sync", "wait_all", "to_here"):
            with pytest.raises(rpc.LimitError, match="max_nesting_depth"):
                descend(wait, 10**6)


def test_the_default_limit_on_nesting_is_reached_without_a_crash(rpc):
    if me() == 0:
        with pytest.raises(rpc.LimitError, match="1000 deep") as caught:
            descend("rpc_sync", 10**6)
        assert len(str(caught.value.__cause__)) < 50_000


def hop(left, home, name):
    if left:
        mpirpc.rpc_async(peer(), hop, (left - 1, home, name))
    else:
        mpirpc.rpc_async(home, signal, (name,))


@pytest.mark.rpc_options(max_nesting_depth=40)
def test_calls_that_nobody_waits_for_may_hop_past_the_limit(rpc):
    if me() == 0:
        name = token()
        hop(200, me(), name)
        assert hold(name, True)


_inside = []


def count_company(meeting):
    _inside.append(None)
    company = len(_inside)
    meeting.local_value().wait(PATIENCE)
    _inside.pop()
    return company


@pytest.mark.rpc_options(num_worker_threads=3)
def test_handlers_run_at_once_up_to_the_pool_size(rpc):
    meeting = rpc.remote(peer(), threading.Barrier, (3,))
    eventually(meeting.confirmed_by_owner)
    futures = [rpc.rpc_async(peer(), count_company, (meeting,)) for _ in range(12)]
    assert max(torch.futures.wait_all(futures)) == 3


@pytest.mark.rpc_options(num_worker_threads=1, max_calls_in_flight=8)
def test_a_flood_slows_its_sender(rpc):
    if me() == 0:
        futures = [rpc.rpc_async(1, hold, ("flood", at)) for at in range(8)]
        with pytest.raises(TimeoutError, match="held back by 8 calls"):
            rpc.rpc_async(1, echo, (0,), timeout=0.05).wait()
        with pytest.raises(TimeoutError, match="held back by 8 calls"):
            rpc.remote(1, echo, (0,), timeout=0.05)
    barrier()
    if me() == 0:
        futures += [rpc.rpc_async(1, echo, (at,)) for at in range(8, 200)]
        assert torch.futures.wait_all(futures) == list(range(200))
    elif me() == 1:
        eventually(lambda: rpc.stats()["queued_handlers"] == 7)
        signal("flood")


def call_back(to, value):
    return mpirpc.rpc_sync(to, echo, (value,))


@async_execution
def call_back_later(to, value):
    return mpirpc.rpc_async(to, echo, (value,))


@pytest.mark.rpc_options(num_worker_threads=2, max_calls_in_flight=16)
@pytest.mark.parametrize("function", [call_back, call_back_later])
def test_ranks_that_flood_each_other_with_nested_calls_finish(rpc, function):
    futures = [rpc.rpc_async(peer(), function, (me(), at)) for at in range(300)]
    assert torch.futures.wait_all(futures) == list(range(300))


def test_more_calls_than_the_default_window_complete(rpc):
    if me() == 0:
        futures = [rpc.rpc_async(1, abs, (-at,)) for at in range(6000)]
        assert torch.futures.wait_all(futures) == list(range(6000))
        assert rpc.stats()["pending_calls"] == rpc.stats()["deadlines"] == 0


@pytest.mark.rpc_options(max_message_bytes=1 << 20)
def test_a_message_past_the_limit_is_refused(rpc):
    for call in (rpc.rpc_sync, rpc.rpc_async, rpc.remote):
        with pytest.raises(rpc.LimitError, match="the call.*max_message_bytes"):
            call(peer(), len, (torch.empty(1 << 19),))
    with pytest.raises(rpc.LimitError, match="the result.*max_message_bytes"):
        rpc.rpc_sync(peer(), bytes, (1 << 21,))
    assert rpc.rpc_sync(peer(), len, (bytes(1_000_000),)) == 1_000_000


def test_stats_count_what_is_under_way(rpc):
    if me() == 0:
        name, before = token(), rpc.stats()
        future = rpc.rpc_async(1, hold, (name, torch.ones(250_000)))
        assert (rpc.stats()["pending_calls"], rpc.stats()["deadlines"]) == (1, 1)
        eventually(lambda: stat(1, "running_handlers") == 2)
        rpc.rpc_sync(1, signal, (name,))
        future.wait()
        for count in ("bytes_sent", "bytes_received"):
            assert 1_000_000 < rpc.stats()[count] - before[count] < 1_100_000
        assert (rpc.stats()["pending_calls"], rpc.stats()["deadlines"]) == (0, 0)
