import asyncio
import contextlib
import itertools
import threading

import pytest
import torch

import mpirpc
from mpirpc import Actor, rpc_stream
from tests.support.modes import MODES, probe
from tests.support.peers import barrier, echo, event, eventually, held_on, hold, peer, signal, token

pytestmark = pytest.mark.mpi

ENDLESS = range(1 << 60)

_made = {}


def plain(name, items, error=None):
    try:
        for at, item in enumerate(items):
            _made[name] = at + 1
            yield item
        if error:
            raise error
    finally:
        signal(name)


async def asynchronous(name, items, error=None):
    try:
        for item in plain((name, "inner"), items, error):
            _made[name] = _made[name, "inner"]
            yield item
    finally:
        await asyncio.sleep(0)
        signal(name)


class Source:
    plain, asynchronous = staticmethod(plain), staticmethod(asynchronous)
    total = 0

    def add(self):
        self.total += 1

    def totals(self):
        while True:
            yield self.total, threading.get_ident()


@pytest.fixture(
    params=itertools.product(["function", "method"], ["plain", "asynchronous"]), ids=" ".join
)
def start(request):
    """Opens a stream of each kind."""
    where, kind = request.param

    def start(*args, ahead=8):
        if where == "function":
            return rpc_stream(peer(), globals()[kind], args, ahead=ahead)
        return getattr(Actor(peer(), Source).rpc_stream(ahead=ahead), kind)(*args)

    return start


def made(name):
    return mpirpc.rpc_sync(peer(), _get, (name,))


def _get(name):
    return _made.get(name)


async def collect(stream):
    return [item async for item in stream]


def test_items_come_in_order_to_for_and_async_for(rpc, start):
    items = [None, *range(100), "end"]
    assert list(start(token(), items, ahead=1)) == items
    assert asyncio.run(collect(start(token(), items))) == items
    assert list(start(token(), [])) == []


def test_an_error_comes_after_the_items_before_it(rpc, start):
    stream = start(token(), range(5), KeyError("late"))
    assert list(itertools.islice(stream, 5)) == list(range(5))
    with pytest.raises(KeyError, match="late"):
        next(stream)
    assert list(stream) == []


def test_the_producer_stays_ahead_by_no_more_than_it_may(rpc, start):
    name = token()
    stream = start(name, range(100), ahead=4)
    eventually(lambda: made(name) == 4)
    for taken in range(1, 20):
        next(stream)
        assert made(name) <= taken + 4


@pytest.mark.parametrize("closes", [True, False])
def test_closing_or_dropping_it_runs_the_generators_finally(rpc, start, closes):
    name = token()
    stream = start(name, ENDLESS)
    assert next(stream) == 0
    if closes:
        stream.close()
        assert list(stream) == []
    else:
        del stream
    rpc.rpc_sync(peer(), hold, (name,))
    barrier()
    eventually(lambda: rpc.stats()["streams"] == rpc.stats()["actors"] == 0)


def test_shutdown_closes_it(start):
    name = "a stream at shutdown"
    event(name).clear()
    with mpirpc.init_rpc():
        stream = start(name, ENDLESS)
        assert next(stream) == 0
    assert event(name).is_set()
    with pytest.raises(mpirpc.MpirpcError, match="shut down, which closed the stream"):
        list(stream)


async def wait_for_ever(name):
    try:
        yield 0
        await asyncio.Event().wait()
    finally:
        signal(name)


def test_a_waiting_async_generator_is_closed_too():
    with mpirpc.init_rpc():
        name = token()
        with contextlib.closing(rpc_stream(peer(), wait_for_ever, (name,))) as stream:
            next(stream)
        mpirpc.rpc_sync(peer(), hold, (name,))
        stream = rpc_stream(peer(), wait_for_ever, ("for ever",))
        next(stream)
    assert event("for ever").is_set()


@pytest.mark.parametrize("kind", ["plain", "asynchronous"])
def test_closing_an_actor_fails_its_streams(rpc, kind):
    actor, name = Actor(peer(), Source), token()
    stream = getattr(actor.rpc_stream(), kind)(name, ENDLESS)
    next(stream)
    actor.close()
    assert rpc.rpc_sync(peer(), lambda: event(name).is_set())
    with pytest.raises(rpc.MpirpcError, match="has been closed"):
        list(stream)


def test_an_actor_runs_other_calls_between_items_on_its_one_thread(rpc):
    actor = Actor(peer(), Source)
    stream = actor.rpc_stream(ahead=1 << 40).totals()
    first = next(stream)
    actor.rpc_sync().add()
    assert next(item for item in stream if item != first) == (1, first[1])
    stream.close()


@pytest.mark.rpc_options(num_worker_threads=1)
def test_paused_streams_hold_no_thread(rpc):
    streams = [rpc_stream(peer(), range, (at, at + 10), ahead=2) for at in range(200)]
    assert [next(stream) for stream in streams] == list(range(200))
    assert rpc.rpc_sync(peer(), threading.active_count) < 20
    assert [sum(stream) for stream in streams] == [9 * at + 45 for at in range(200)]


def reused():
    buffer = torch.zeros(1 << 18)
    for _ in range(20):
        yield buffer
        buffer += 1


def test_each_item_is_copied_as_it_is_yielded(rpc):
    assert [item.aminmax() for item in rpc_stream(peer(), reused)] == [(n, n) for n in range(20)]


def inside(mode):
    with mode():
        while True:
            yield probe()


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_a_paused_generator_keeps_its_modes_to_itself(rpc, mode):
    with mode():
        expected = probe()
    stream = rpc_stream(peer(), inside, (mode,), ahead=1)
    for _ in range(10):
        assert next(stream) == expected
        assert rpc.rpc_sync(peer(), probe) == probe()
    stream.close()
    assert rpc.rpc_sync(peer(), probe) == probe()


def slow(name):
    yield "first"
    signal((name, "first"))
    yield hold(name, "second")
    signal((name, "second"))


@pytest.mark.parametrize("take", [next, lambda it: asyncio.run(it.__anext__())])
def test_the_timeout_is_for_each_item_and_loses_none(rpc, take):
    def take_when_here(item):
        # The item was sent before the signal, so it arrives before this call's answer.
        rpc.rpc_sync(peer(), hold, ((name, item),))
        return take(stream)

    with held_on(peer()) as name:
        stream = rpc_stream(peer(), slow, (name,), timeout=0.05)
        assert take_when_here("first") == "first"
        with pytest.raises(rpc.DeadlineError, match="item 1 of slow"):
            take(stream)
    assert take_when_here("second") == "second"


def until_cancelled(name):
    yield 0
    signal((name, "inside"))
    eventually(mpirpc.cancelled)
    signal(name)
    yield 1


def test_a_running_generator_can_ask_whether_it_is_wanted(rpc):
    name = token()
    stream = rpc_stream(peer(), until_cancelled, (name,), ahead=1)
    next(stream)
    rpc.rpc_sync(peer(), hold, ((name, "inside"),))
    stream.close()
    rpc.rpc_sync(peer(), hold, (name,))


def test_misuse_is_refused_with_the_cause(rpc):
    with pytest.raises(TypeError, match="needs a function that yields, and echo gave int"):
        next(rpc_stream(peer(), echo, (1,)))
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        list(rpc_stream(peer(), next, (iter(()),)))
    with pytest.raises(rpc.SerializationError, match="stream's item"):
        list(rpc_stream(peer(), lambda: [threading.Lock()]))
    with pytest.raises(rpc.SerializationError, match="a stream cannot be sent"):
        rpc.rpc_sync(peer(), echo, (rpc_stream(peer(), range, (1,)),))
    with pytest.raises(ValueError, match="ahead"):
        rpc_stream(peer(), range, (1,), ahead=0)
    for function in (plain, asynchronous):
        with pytest.raises(rpc.SerializationError, match="generator' object. Use rpc_stream"):
            rpc.rpc_sync(peer(), echo, ([function(0, ())],))
        call = (peer(), function, (0, ()))
        for wait in (rpc.rpc_async(*call).wait, rpc.remote(*call).to_here):
            with pytest.raises(rpc.MpirpcError, match="Use rpc_stream"):
                wait()
