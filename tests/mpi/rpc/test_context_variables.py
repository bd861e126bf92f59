"""Actors, generators and coroutines keep their context variables, and no call sees another's."""

import asyncio
import contextvars
import decimal

import pytest

from mpirpc import Actor, Executor, rpc_stream
from tests.support.peers import peer

pytestmark = pytest.mark.mpi

run = contextvars.ContextVar("run", default=None)


def swap(value, error=None):
    old = run.get()
    run.set(value)
    if error:
        raise error
    return old


async def swap_later(value):
    old = swap(value)
    await asyncio.sleep(0.001)
    assert run.get() == value
    return old


def third():
    return str(decimal.Decimal(1) / 3)


def thirds():
    before = run.set("stream")
    try:
        with decimal.localcontext() as context:
            context.prec = 3
            for _ in range(10):
                yield run.get(), third()
    finally:
        run.reset(before)


async def thirds_async():
    for item in thirds():
        yield item


class Plain:
    swap, third, thirds = map(staticmethod, (swap, third, thirds))

    def __init__(self):
        run.set("constructor")

    def call(self, function, *args):
        return function(*args)


class WithLoop(Plain):
    swap_later, thirds_async = map(staticmethod, (swap_later, thirds_async))


def test_no_call_task_or_callback_sees_anothers_variables(rpc):
    with Executor([peer()]) as pool:
        for at in range(10):
            with pytest.raises(KeyError):
                rpc.rpc_sync(peer(), swap, (at, KeyError()))
            assert rpc.rpc_sync(peer(), swap, (at,)) is None
            assert rpc.rpc_sync(peer(), swap_later, (at,)) is None
            assert pool.submit(swap, at).result() is None
    assert run.get() is None


@pytest.mark.parametrize("cls", [Plain, WithLoop])
def test_an_actor_keeps_its_variables_from_one_method_to_the_next(rpc, cls):
    actor, other = Actor(peer(), cls).rpc_sync(), Actor(peer(), cls).rpc_sync()
    assert [actor.swap(at) for at in range(3)] == ["constructor", 0, 1]
    assert actor.call(swap_later, "coroutine") == 2  # this gives even a plain actor a loop
    assert [actor.swap(at) for at in range(3)] == [2, 0, 1]
    assert other.swap(None) == "constructor" and rpc.rpc_sync(peer(), swap, (0,)) is None


@pytest.mark.parametrize("generator", [thirds, thirds_async])
def test_a_generator_keeps_its_variables_to_itself(rpc, generator):
    for item in rpc_stream(peer(), generator, ahead=1):
        assert item == ("stream", "0.333")
        assert rpc.rpc_sync(peer(), third) == third()
    for cls in (WithLoop, Plain) if generator is thirds else (WithLoop,):
        actor = Actor(peer(), cls)
        for item in getattr(actor.rpc_stream(ahead=1), generator.__name__)():
            assert item == ("stream", "0.333")
            assert actor.rpc_sync().third() == third()
            assert actor.rpc_sync().swap("constructor") == "constructor"


def test_a_generator_in_an_rref_keeps_its_variables_too(rpc):
    generator = rpc.remote(peer(), thirds).rpc_sync()
    for _ in range(3):
        assert generator.send(None) == generator.__next__() == ("stream", "0.333")
        assert rpc.rpc_sync(peer(), third) == third()
    generator.close()
