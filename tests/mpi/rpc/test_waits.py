"""`wait` and `as_completed`, over futures of calls, futures of tasks and RRefs."""

import asyncio
import concurrent.futures

import pytest
import torch

import mpirpc
from tests.support.peers import echo, held_on, hold, me, peer, signal, stat, token

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("rpc")]


def of_call(*args):
    return mpirpc.rpc_async(peer(), hold, args)


def of_task(*args):
    return mpirpc.Executor([peer()]).submit(hold, *args)


def of_remote(*args):
    return mpirpc.remote(peer(), hold, args)


def of_anothers_remote(*args):
    return mpirpc.rpc_sync(peer(), mpirpc.remote, (peer(), hold, args))


def owned_here(name, value):
    return mpirpc.remote(me(), mpirpc.rpc_sync, (peer(), hold, (name, value)))


KINDS = [of_call, of_task, of_remote, of_anothers_remote, owned_here]


def value_of(handle):
    return handle.to_here() if isinstance(handle, mpirpc.RRef) else handle.result()


def test_each_kind_is_done_when_its_work_is():
    names = [token() for _ in KINDS]
    handles = [make(name, at) for at, (make, name) in enumerate(zip(KINDS, names, strict=True))]
    assert mpirpc.wait(handles, timeout=0.02) == ([], handles)
    completed = mpirpc.as_completed(handles)
    for at in reversed(range(len(KINDS))):
        mpirpc.rpc_sync(peer(), signal, (names[at],))
        assert mpirpc.wait(handles, len(KINDS) - at) == (handles[at:], handles[:at])
        assert next(completed) is handles[at] and value_of(handles[at]) == at
    assert mpirpc.wait(handles * 2, 2, timeout=0) == (handles[:2], handles[2:])


@pytest.mark.parametrize("make", KINDS)
def test_each_kind_is_done_when_it_has_failed(make):
    handle = make([], "a list is no name")
    assert mpirpc.wait([handle]) == ([handle], [])
    with pytest.raises(TypeError, match="unhashable"):
        value_of(handle)


def test_each_kind_can_be_awaited():
    async def await_all(handles):
        return [await handle for handle in handles]

    with held_on(peer()) as name:
        handles = [make(name, at) for at, make in enumerate(KINDS)]
    assert asyncio.run(await_all([*handles, mpirpc.put(5)])) == [0, 1, 2, 3, 4, 5]


def test_a_timeout_gives_those_that_are_done_and_a_loop_of_waits_adds_one_callback():
    class Counting(concurrent.futures.Future):
        added = 0

        def add_done_callback(self, fn):
            self.added += 1
            super().add_done_callback(fn)

    never, frozen = Counting(), mpirpc.put(1)
    for _ in range(20):
        assert mpirpc.wait([never, frozen], 2, timeout=0.001) == ([frozen], [never])
    assert never.added == 1


def test_waiting_for_an_rref_does_not_fetch_it():
    rref = mpirpc.rpc_sync(peer(), mpirpc.remote, (peer(), torch.ones, (1 << 20,)))
    before = stat(me(), "bytes_received")
    assert mpirpc.wait([rref]) == ([rref], [])
    assert stat(me(), "bytes_received") - before < 1 << 20


def test_an_actor_that_waits_only_for_itself_is_refused():
    class Waiter:
        def idle(self):
            pass

        def wait_for_self(self, actor):
            own, other = actor.rpc_async().idle(), mpirpc.rpc_async(0, echo, (1,))
            assert mpirpc.wait([own, other]) == ([other], [own])
            mpirpc.wait([own, other], 2)

    actor = mpirpc.Actor(peer(), Waiter)
    with pytest.raises(mpirpc.MpirpcError, match="waits for its own"):
        actor.rpc_sync().wait_for_self(actor)


def test_bad_arguments():
    assert mpirpc.wait([]) == ([], [])
    with pytest.raises(TypeError, match="futures and RRefs, not int"):
        mpirpc.wait([1])
    for count in (0, 2, 1.0):
        with pytest.raises(ValueError, match="from 1 to 1"):
            mpirpc.wait([mpirpc.put(1)], count)
