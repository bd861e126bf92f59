"""Closing an actor and `shutdown` reach a generator that is in the middle of an item."""

import asyncio
import time

import pytest

import mpirpc
from mpirpc import Actor, ActorGroup, rpc_stream
from tests.support.peers import event, hold, me, peer, signal, token, world

pytestmark = pytest.mark.mpi


def sleep_until_cancelled():
    while not mpirpc.cancelled():
        time.sleep(0.001)


def call_until_cancelled():
    while not mpirpc.cancelled():
        mpirpc.rpc_sync(peer(), int)


def read_another():
    list(rpc_stream(peer(), follow, (token(), sleep_until_cancelled)))


def follow(name, wait):
    try:
        yield "first"
        signal((name, "inside"))
        wait()
    finally:
        mpirpc.rpc_sync(peer(), signal, (name,))


async def follow_async(name, _):
    try:
        yield "first"
        signal((name, "inside"))
        await asyncio.Event().wait()
    finally:
        await asyncio.sleep(0.01)
        await mpirpc.rpc_async(peer(), signal, (name,))


class Feed:
    follow = staticmethod(follow)


class AsyncFeed(Feed):
    follow_async = staticmethod(follow_async)

    def tokens(self):
        while True:
            time.sleep(0.002)
            yield 1

    async def refresh(self):
        for _ in range(5):
            await asyncio.sleep(0.001)
        return "fresh"


def read_first(stream, name):
    assert next(stream) == "first"
    mpirpc.rpc_sync(peer(), hold, ((name, "inside"),))


@pytest.mark.parametrize(
    ("cls", "method", "wait"),
    [
        (None, "follow", sleep_until_cancelled),
        (None, "follow", call_until_cancelled),
        (None, "follow", read_another),
        (None, "follow_async", None),
        (Feed, "follow", sleep_until_cancelled),
        (AsyncFeed, "follow", sleep_until_cancelled),
        (AsyncFeed, "follow_async", None),
    ],
)
def test_shutdown_reaches_a_waiting_generator_whose_finally_can_make_calls(
    caplog, cls, method, wait
):
    name = world().bcast(token())
    mpirpc.init_rpc()
    if cls is None:
        stream = rpc_stream(peer(), globals()[method], (name, wait))
    else:
        stream = getattr(Actor(peer(), cls).rpc_stream(), method)(name, wait)
    read_first(stream, name)
    mpirpc.shutdown(timeout=30)
    assert event(name).is_set() and not caplog.records
    with pytest.raises(mpirpc.MpirpcError, match="shut down, which closed the stream"):
        next(stream)


def slowly(count):
    for number in range(count):
        time.sleep(0.01)
        if mpirpc.cancelled():
            return
        yield number


class Reader:
    def __init__(self):
        self.stream = rpc_stream(peer(), slowly, (12,), ahead=1)

    def take(self):
        return next(self.stream, None)


def take_all(name, reader):
    items = []
    while (item := reader.rpc_sync().take()) is not None:
        items.append(item)
        time.sleep(0.02)
    signal((name, *items))


@pytest.mark.parametrize("way", ["call", "timed-out call", "callback"])
def test_shutdown_closes_no_stream_that_a_handler_may_still_read(way):
    name = token()
    with mpirpc.init_rpc():
        reader = Actor(peer(), Reader)
        if way == "call":
            mpirpc.rpc_async(me(), take_all, (name, reader))
        elif way == "callback":
            mpirpc.rpc_async(me(), time.sleep, (0.05,)).then(lambda _: take_all(name, reader))
        else:
            with pytest.raises(mpirpc.DeadlineError):
                mpirpc.rpc_sync(me(), take_all, (name, reader), timeout=0.01)
    assert event((name, *range(12))).is_set()


@pytest.mark.parametrize("cls", [Feed, AsyncFeed])
@pytest.mark.parametrize("is_group", [False, True])
def test_closing_an_actor_reaches_a_waiting_generator_and_its_reader(rpc, cls, is_group):
    group, name = ActorGroup([peer(), me()], cls), token()
    stream = group[0].rpc_stream().follow(name, sleep_until_cancelled)
    read_first(stream, name)
    (group if is_group else group[0]).close()
    assert rpc.rpc_sync(peer(2), lambda: event(name).is_set())
    with pytest.raises(rpc.MpirpcError, match="has been closed"):
        next(stream)


def test_a_plain_generator_lets_its_actors_coroutines_run(rpc):
    actor = Actor(peer(), AsyncFeed)
    stream = actor.rpc_stream(ahead=1 << 40).tokens()
    next(stream)
    assert actor.rpc_sync(timeout=30).refresh() == "fresh"
    stream.close()
