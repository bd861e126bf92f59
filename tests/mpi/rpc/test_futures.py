"""Coroutines as handlers, and all the ways to wait for a call or to stop waiting."""

import asyncio
import sys
import threading
from concurrent.futures import CancelledError

import pytest
import torch
from torch.futures import wait_all

import mpirpc
from mpirpc import autograd
from tests.support.modes import probe
from tests.support.peers import echo, event, eventually, held_on, hold, me, peer, signal, token

pytestmark = pytest.mark.mpi

_gates = {}


async def meet(name, count):
    """Returns only once so many calls are inside."""
    arrived, gate = _gates.setdefault(name, ([], asyncio.Event()))
    arrived.append(None)
    if len(arrived) == count:
        gate.set()
    await gate.wait()
    return threading.current_thread().name


async def relay(to, value):
    return 1 / await mpirpc.rpc_async(to, echo, (value,))


class Service:
    relay = staticmethod(relay)


@pytest.mark.rpc_options(num_worker_threads=1)
def test_async_functions_run_side_by_side_on_one_loop(rpc):
    name = token()
    assert (
        wait_all([rpc.rpc_async(peer(), meet, (name, 100)) for _ in range(100)])
        == ["mpirpc-async"] * 100
    )


def test_an_async_functions_outcome_comes_back_by_every_kind_of_call(rpc):
    assert rpc.rpc_sync(peer(), relay, (me(), 2)) == 0.5
    assert rpc.remote(peer(), relay, (me(), 4)).to_here() == 0.25
    assert rpc.remote(peer(), Service).rpc_sync().relay(me(), 1) == 1
    with pytest.raises(ZeroDivisionError):
        rpc.rpc_sync(peer(), relay, (me(), 0))
    with autograd.context(), pytest.raises(rpc.MpirpcError, match="cannot follow a coroutine"):
        rpc.rpc_sync(peer(), relay, (me(), 1))


def test_an_rref_still_holds_a_generator_that_a_method_returns(rpc):
    parameters = rpc.remote(peer(), torch.nn.Linear, (2, 3)).remote().parameters()
    assert rpc.rpc_sync(peer(), lambda it: next(it.local_value()).shape, (parameters,)) == (3, 2)


def test_remote_keeps_a_generator_on_its_owner(rpc):
    def count():
        yield from range(3)

    numbers = rpc.remote(peer(), count)
    assert [numbers.rpc_sync().send(None) for _ in range(3)] == [0, 1, 2]


def has_run(rank, name):
    return mpirpc.rpc_sync(rank, lambda: event(name).is_set())


def occupy(name):
    signal((name, "began"))
    eventually(mpirpc.cancelled)
    return "stopped"


async def occupy_loop(name):
    signal((name, "began"))
    while not mpirpc.cancelled():
        await asyncio.sleep(0.001)
    return "stopped"


@pytest.mark.rpc_options(num_worker_threads=1, max_calls_in_flight=8)
def test_a_cancelled_call_never_runs_and_returns_its_credit(rpc):
    if me() != 0:
        return
    for _ in range(5):
        name = token()
        running = rpc.rpc_async(0, occupy, (name,))
        hold((name, "began"))
        queued = [rpc.rpc_async(0, signal, (name,)) for _ in range(3)]
        queued.append(rpc.rpc_all_async(signal, (name,), workers=[0, 0]))
        assert all(future.cancel() and future.cancelled() and future.done() for future in queued)
        assert not running.cancel() and running.wait() == "stopped" and not running.cancelled()
        for future in queued:
            with pytest.raises(CancelledError):
                future.wait()
        assert not has_run(0, name) and not rpc.cancelled()


def test_a_coroutine_can_ask_whether_it_was_cancelled(rpc):
    name = token()
    running = rpc.rpc_async(peer(), occupy_loop, (name,))
    rpc.rpc_sync(peer(), hold, ((name, "began"),))
    assert not running.cancel() and running.wait() == "stopped"


@pytest.mark.rpc_options(num_worker_threads=1)
def test_cancelling_the_task_that_awaits_a_call_cancels_the_call(rpc):
    async def main():
        for future in (queued, running):
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(future, 0.01)

    if me() == 0:
        name = token()
        running, queued = rpc.rpc_async(0, occupy, (name,)), rpc.rpc_async(0, signal, (name,))
        hold((name, "began"))
        asyncio.run(main())
        assert running.wait() == "stopped" and not has_run(0, name) and queued.cancelled()


def test_a_wait_can_time_out_and_be_repeated(rpc):
    with held_on(peer()) as name:
        futures = [rpc.rpc_async(peer(), hold, (name, 1))]
        futures.append(rpc.rpc_all_async(hold, (name, 1), workers=[peer()]))
        for future in futures:
            for timeout in (0, 0.01):
                with pytest.raises(rpc.DeadlineError, match="not done after"):
                    future.wait(timeout=timeout)
    assert [future.wait(timeout=30) for future in futures] == [1, [1]]


def test_as_completed_gives_each_future_as_it_is_done(rpc):
    names = [token() for _ in range(4)]
    futures = [rpc.rpc_async(peer(), hold, (name, at)) for at, name in enumerate(names)]
    futures[1] = futures[1].then(lambda it: it.value())
    with pytest.raises(rpc.DeadlineError, match="4 of 4"):
        next(rpc.as_completed(futures, timeout=0.01))
    each = rpc.as_completed(futures + futures)
    for at in (2, 1, 3, 0):
        rpc.rpc_sync(peer(), signal, (names[at],))
        assert next(each).wait() == at
    assert list(each) == []


def test_asyncio_can_wait_for_futures_and_rrefs(rpc):
    async def main():
        with held_on(peer()) as name:
            slow, made = rpc.rpc_async(peer(), hold, (name,)), rpc.remote(peer(), hold, (name, 5))
            child = slow.then(lambda _: 4)
            for when, call in (("FIRST_COMPLETED", (1, 1)), ("FIRST_EXCEPTION", (1, 0))):
                quick = rpc.rpc_async(peer(), divmod, call)
                (done,), (_,) = await asyncio.wait([slow, quick], return_when=when)
                assert quick.done() and not slow.done()
            assert type(done.exception()) is ZeroDivisionError
        assert len((await asyncio.wait([slow, child]))[0]) == 2 and await child == 4
        assert await made == 5
        with held_on(me()) as name:
            own = asyncio.ensure_future(rpc.remote(me(), hold, (name, 6)))
            await asyncio.sleep(0.01)
        assert await own == 6
        with pytest.raises(ZeroDivisionError):
            await rpc.remote(peer(), divmod, (1, 0))

    asyncio.run(main(), debug=True)  # which refuses a callback from the wrong thread


def test_wait_all_raises_at_the_first_failure(rpc):
    with held_on(peer()) as name:
        slow = rpc.rpc_async(peer(), hold, (name,))
        with pytest.raises(ValueError, match="invalid literal"):
            wait_all([slow, rpc.rpc_async(peer(), int, ("x",))])
        assert not slow.done()


_left_open = []


@pytest.mark.parametrize(
    "setter",
    [
        lambda: torch.set_grad_enabled(False) and None,
        lambda: torch.set_autocast_enabled("cpu", True),
        lambda: torch.autocast("cpu", torch.float16).__enter__() and None,
        lambda: torch.set_default_device("meta"),
        lambda: leave_open(torch.inference_mode()),
    ],
)
def test_a_handlers_settings_do_not_reach_the_next(rpc, setter):
    for _ in range(3):
        rpc.rpc_sync(peer(), setter)
        assert [rpc.rpc_sync(peer(), probe) for _ in range(10)] == [probe()] * 10


def leave_open(mode):
    mode.__enter__()
    _left_open.append(mode)


class Refused(Exception):
    def __init__(self, code, *, why):
        super().__init__(f"{code}: {why}")
        self.code, self.lock = code, threading.Lock() if why == "locked" else None


def raise_group(why):
    inner = ExceptionGroup("inner", [Refused(2, why=why), KeyError("k")])  # noqa: F821
    raise ExceptionGroup("outer", [Refused(1, why=why), inner])  # noqa: F821


def raise_wrapped(why):
    error = RuntimeError(Refused(1, why=why))
    error.attempts, error.itself = [Refused(2, why=why)], error
    raise error


@pytest.mark.parametrize("why", ["gone", "locked"])
def test_exceptions_inside_exceptions_arrive_as_they_would_alone(rpc, why):
    error = next(rpc.as_completed([rpc.rpc_async(peer(), raise_wrapped, (why,))])).exception()
    found = [*error.args, *error.attempts]
    assert type(error) is RuntimeError
    if sys.version_info >= (3, 11):
        group = next(rpc.as_completed([rpc.rpc_async(peer(), raise_group, (why,))])).exception()
        first, inner = group.exceptions
        assert (group.message, inner.message, inner.exceptions[1].args) == (
            "outer",
            "inner",
            ("k",),
        )
        found += [first, inner.exceptions[0]]
    expected = [(Refused, code, f"{code}: {why}") for code in (1, 2, 1, 2)]
    assert [(type(it), it.code, str(it)) for it in found] == expected[: len(found)]
