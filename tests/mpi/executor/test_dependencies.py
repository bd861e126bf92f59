"""Futures as the arguments of other tasks."""

import operator
import threading
from concurrent.futures import CancelledError

import pytest
import torch

from mpirpc import Executor
from tests.support.peers import echo, held_on, hold, peer, signal

pytestmark = pytest.mark.mpi


@pytest.mark.parametrize("isolate", [False, True], ids=["threads", "children"])
def test_a_tree_of_tasks_on_two_executors_gives_the_sum(rpc, isolate):
    with Executor([peer()], isolate=isolate) as pool, Executor() as other:
        level = [other.submit(torch.full, (50_000,), at) for at in range(16)]
        level[3].result()
        while len(level) > 1:
            pairs = zip(level[::2], level[1::2], strict=True)
            level = [pool.submit(torch.add, left, other=right) for left, right in pairs]
        assert torch.equal(level[0].result(), torch.full((50_000,), sum(range(16))))
        inputs = [other.submit(echo, at) for at in range(5)]
        assert list(pool.map(operator.neg, inputs, chunksize=2)) == [0, -1, -2, -3, -4]


def test_a_waiting_task_holds_no_slot_and_sees_no_later_change(rpc):
    with Executor([peer()]) as pool, Executor([peer()]) as other:
        with held_on(peer()) as late, held_on(peer()) as early:
            slow, quick = other.submit(hold, late, "slow"), pool.submit(hold, early, ["quick"])
            tensor, captured = torch.zeros(1 << 18), 1
            joined = pool.submit(lambda *them: (*them, captured), slow, quick, tensor, rpc.RRef(7))
            assert rpc.stats()["queued_tasks"] == 1
            tensor, captured = tensor.add_(1), 2
            rpc.rpc_sync(peer(), signal, (early,))
            quick.result().append("changed")
            assert pool.submit(echo, "passes").result() == "passes"
        first, second, zeros, rref, captured = joined.result()
    assert (first, second, zeros.sum(), rref.to_here(), captured) == ("slow", ["quick"], 0, 7, 1)


def test_a_failure_or_a_cancellation_goes_down_a_long_chain(rpc):
    with Executor([peer()]) as pool:
        with held_on(peer()) as name:
            first = pool.submit(hold, name, 0)
            failed = last = pool.submit(operator.truediv, 1, first)
            for _ in range(2000):
                last = pool.submit(echo, last)
            cancelled = pool.submit(echo, first)
            before = pool.submit(echo, cancelled)
            assert cancelled.cancel()
            with pytest.raises(rpc.SerializationError):
                pool.submit(max, first, threading.Lock())
            with pytest.raises(rpc.SerializationError, match="top level"):
                pool.submit(sum, [first])
        for future in last, pool.submit(echo, failed):
            assert type(future.exception()) is ZeroDivisionError
        for future in before, pool.submit(echo, cancelled):
            with pytest.raises(CancelledError, match="needs the result of echo"):
                future.result()


def test_the_future_of_a_call_is_refused_with_advice_that_works(rpc):
    future = rpc.rpc_async(peer(), echo, (7,))
    with Executor([peer()]) as pool:
        for args, kwargs in [
            ((future,), {}),
            ((pool.submit(echo, 1),), {"default": future.then(lambda it: it.wait())}),
        ]:
            with pytest.raises(rpc.SerializationError, match="of max is the future of a call"):
                pool.submit(max, *args, **kwargs)
        assert pool.submit(echo, future.wait()).result() == 7
        assert pool.submit(lambda it: it.to_here(), rpc.remote(peer(), echo, (8,))).result() == 8


def test_shutdown_cancels_the_waiting_tasks_or_waits_for_them(rpc):
    pools = [Executor([peer()]) for _ in range(2)]
    with held_on(peer()) as name:
        first = pools[0].submit(hold, name, -1)
        dropped, kept = (pool.submit(abs, first) for pool in pools)
        pools[0].shutdown(wait=False, cancel_futures=True)
    pools[1].shutdown()
    assert dropped.cancelled() and kept.result(0) == 1
