"""What `cancel()` says is true, and a call that is given up takes nothing with it."""

import asyncio
import contextlib
import random
import sys
from concurrent.futures import CancelledError

import pytest
import torch

import mpirpc
from mpirpc import Actor, ActorGroup, DeadlineError, Executor
from tests.support.peers import event, eventually, held_on, hold, me, peer, signal, size, token

pytestmark = pytest.mark.mpi


class Inbox:
    def __init__(self):
        self.queue, self.served = asyncio.Queue(), []

    def put(self, letter):
        self.queue.put_nowait(letter)

    async def get(self):
        return await self.queue.get()

    async def get_unless_cancelled(self):
        return None if mpirpc.cancelled() else await self.get()

    async def serve(self):
        while (letter := await self.queue.get()) is not None:
            self.served.append(letter)

    async def put_slowly(self, count):
        for letter in range(count):
            await asyncio.sleep(random.random() * 0.004)
            self.put(letter)

    def run(self, function, *args):
        return function(self, *args)


def run_nothing(_):
    pass


def by_cancel(inbox, get):
    future = get(inbox.rpc_async())
    assert future.cancel() and future.cancelled()
    with pytest.raises(CancelledError):
        future.wait()


def by_cancel_once_started(inbox, get):
    future = get(inbox.rpc_async())
    inbox.rpc_sync().run(run_nothing)
    assert future.cancel()


def by_wait_for(inbox, get):
    async def main():
        await asyncio.wait_for(get(inbox.rpc_async()), 0.01)

    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(main())


def by_timeout(inbox, get):
    with pytest.raises(DeadlineError):
        get(inbox.rpc_sync(timeout=0.01))


def by_timeout_of_a_future(inbox, get):
    with pytest.raises(DeadlineError):
        get(inbox.rpc_async(timeout=0.01)).wait()


@pytest.mark.parametrize("method", ["get", "get_unless_cancelled"])
@pytest.mark.parametrize(
    "give_up", [by_cancel, by_cancel_once_started, by_wait_for, by_timeout, by_timeout_of_a_future]
)
def test_an_inbox_loses_no_letter_to_a_get_that_was_given_up(rpc, give_up, method):
    inbox = Actor(peer(), Inbox)
    for letter in range(3):
        if give_up is by_cancel and method != "get":  # it may see the cancellation as it starts
            future = inbox.rpc_async().get_unless_cancelled()
            assert future.cancel() or future.wait() is None
        else:
            give_up(inbox, lambda proxy: getattr(proxy, method)())
        inbox.rpc_async().put(letter)
        assert inbox.rpc_sync().get() == letter


def test_a_get_that_times_out_before_it_starts_leaves_the_letter_that_is_there(rpc):
    inbox = Actor(peer(), Inbox)
    inbox.rpc_sync().put("letter")
    with held_on(peer()) as name:
        inbox.rpc_async().run(occupy, name)
        with pytest.raises(DeadlineError):
            inbox.rpc_sync(timeout=0.01).get()
    assert inbox.rpc_sync().get() == "letter"


@pytest.fixture
def patient(monkeypatch):
    """A busy machine must not make a callee's reply count as missing."""
    monkeypatch.setattr("mpirpc.rpc._handles.future.SECONDS_FOR_REPLY", 30)
    monkeypatch.setattr("mpirpc.rpc._calls.pending._SECONDS_TO_SAY_WHY", 30)


async def within_wait_for(future):
    return await asyncio.wait_for(future, 0.001)


async def within_timeout(future):
    async with asyncio.timeout(0.001):
        return await future


async def unless_cancelled(future):
    await asyncio.sleep(0.001)
    if future.cancel():
        raise asyncio.TimeoutError
    return future.wait()


WAYS_TO_TAKE = [within_wait_for, unless_cancelled]
if sys.version_info >= (3, 11):
    WAYS_TO_TAKE.append(within_timeout)


@pytest.mark.parametrize("take", WAYS_TO_TAKE)
def test_a_letter_that_comes_just_as_the_reader_gives_up_is_not_lost(rpc, patient, take):
    async def read():
        letters = []
        while letters[-1:] != [99]:
            with contextlib.suppress(asyncio.TimeoutError):
                letters.append(await take(inbox.rpc_async().get()))
        return letters

    inbox = Actor(peer(), Inbox)
    inbox.rpc_async().put_slowly(100)
    assert asyncio.run(asyncio.wait_for(read(), 30)) == list(range(100))


def test_a_task_that_gets_a_result_as_it_is_cancelled_still_ends(rpc, patient):
    async def read(future):
        while True:
            letters.append(await future)
            future = inbox.rpc_async().get()

    async def main():
        task = asyncio.create_task(read(future := inbox.rpc_async().get()))
        await asyncio.sleep(0)
        inbox.rpc_async().put("letter")
        future.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    inbox, letters = Actor(peer(), Inbox), []
    asyncio.run(main())
    assert letters == ["letter"] or sys.version_info < (3, 11)


async def finish_late(name):
    await asyncio.to_thread(hold, name)
    signal((name, "finished"))
    return name


def test_a_timeout_stops_no_other_coroutine(rpc):
    inbox = Actor(peer(), Inbox)
    with held_on(peer()) as name:
        for future in (
            rpc.rpc_async(peer(), finish_late, (name,), timeout=0.01),
            inbox.rpc_async(timeout=0.01).serve(),
        ):
            with pytest.raises(DeadlineError):
                future.wait()
    rpc.rpc_sync(peer(), hold, ((name, "finished"),))
    for letter in ("served", None):
        inbox.rpc_sync().put(letter)
    eventually(lambda: inbox.rpc_sync().run(getattr, "served") == ["served"])


async def wait_for_ever(name, then=None):
    try:
        signal((name, "began"))
        await asyncio.Event().wait()
    except asyncio.CancelledError:
        await asyncio.sleep(0.001)
        signal(name)
        if then is None:
            raise
        return then()


async def relay(name):
    return await mpirpc.rpc_async(peer(), wait_for_ever, (name,))


def start(name, *args):
    future = mpirpc.rpc_async(peer(), wait_for_ever, (name, *args))
    mpirpc.rpc_sync(peer(), hold, ((name, "began"),))
    return future


def test_cancel_says_how_a_coroutine_has_ended(rpc):
    future = start(name := token())
    assert future.cancel() and rpc.rpc_sync(peer(), lambda: event(name).is_set())
    future = start(token(), lambda: "best so far")
    assert not future.cancel() and future.wait() == "best so far"
    future = start(token(), lambda: 1 / 0)
    assert not future.cancel()
    with pytest.raises(ZeroDivisionError):
        future.wait()


def test_cancelling_reaches_the_call_that_a_coroutine_awaits(rpc):
    future = rpc.rpc_async(peer(), relay, (name := token(),))
    rpc.rpc_sync(peer(2), hold, ((name, "began"),))
    assert future.cancel()
    rpc.rpc_sync(peer(2), hold, (name,))


async def cancel_on_own_loop(start, name):
    future = start(name)
    await asyncio.to_thread(hold, (name, "began"))
    return future.cancel()


def test_a_coroutine_can_be_cancelled_from_its_own_event_loop(rpc):
    def on_actor(_, actor, name):
        call = actor.rpc_async().run
        return cancel_on_own_loop(lambda name: call(lambda _: wait_for_ever(name)), name)

    def on_worker(name):
        return mpirpc.rpc_async(me(), wait_for_ever, (name,))

    actor, first, second = Actor(peer(), Inbox), token(), token()
    assert actor.rpc_sync().run(on_actor, actor, first)
    assert rpc.rpc_sync(peer(), cancel_on_own_loop, (on_worker, second))
    for name in (first, second):
        rpc.rpc_sync(peer(), hold, (name,))


def until_cancelled(name):
    signal((name, "began"))
    eventually(mpirpc.cancelled)
    return me()


@pytest.mark.rpc_options(num_worker_threads=1)
def test_the_calls_of_rpc_all_async_are_cancelled_all_or_none(rpc):
    if me() != 0:
        return
    everyone = list(range(size()))
    for _ in range(3):
        # The last worker's call is queued, and the others have started.
        busy = rpc.rpc_async(size() - 1, until_cancelled, (token(),))
        future = rpc.rpc_all_async(until_cancelled, (name := token(),))
        hold((name, "began"))
        assert not future.cancel() and not future.cancel() and not future.cancelled()
        assert busy.cancel() or busy.wait()
        assert future.wait() == everyone

        future = rpc.rpc_all_async(wait_for_ever, (name := token(),))
        rpc.rpc_all(hold, ((name, "began"),))
        assert future.cancel() and future.cancelled()
        assert all(rpc.rpc_all(lambda name: event(name).is_set(), (name,)))
        with pytest.raises(CancelledError):
            future.wait()


def test_a_groups_future_is_not_cancelled_and_says_so(rpc):
    group = ActorGroup([me(), peer()], Inbox)
    letters = group.rpc_async().get()
    assert not letters.cancel()
    group.rpc_sync().put("letter")
    assert letters.wait() == ["letter"] * 2 and not letters.cancelled()


def occupy(_, name):
    hold(name)


@pytest.mark.rpc_options(max_calls_in_flight=8)
def test_cancelled_calls_and_closed_streams_free_their_credit_at_once(rpc):
    actor = Actor(peer(), Inbox)
    with held_on(peer()) as name:
        actor.rpc_async().run(occupy, name)
        for _ in range(20):
            assert actor.rpc_async(timeout=10).put(torch.ones(1 << 16)).cancel()
            actor.rpc_stream(timeout=10).run(torch.ones(1 << 16)).close()
    assert actor.rpc_sync().run(lambda inbox: inbox.queue.qsize()) == 0


@pytest.mark.rpc_options(max_calls_in_flight=4)
def test_an_actors_full_queue_holds_up_only_the_calls_to_that_actor(rpc):
    full, other = Actor(peer(), Inbox), Actor(peer(), Inbox)
    with held_on(peer()) as name:
        full.rpc_async().run(occupy, name)
        queued = [full.rpc_async().put(at) for at in range(4)]
        with pytest.raises(DeadlineError, match="held back"):
            full.rpc_async(timeout=0.01).put(4).wait()
        for at in range(10):
            assert other.rpc_async(timeout=10).put(at).wait() is None
            assert rpc.rpc_async(peer(), abs, (-at,), timeout=10).wait() == at
    torch.futures.wait_all(queued)


class NoProblems(Exception):
    def __len__(self):
        return 0


def raise_falsy():
    raise NoProblems


async def raise_falsy_later():
    raise NoProblems


def yield_falsy():
    yield raise_falsy()


@pytest.mark.parametrize("function", [raise_falsy, raise_falsy_later])
def test_an_exception_that_is_false_is_raised_all_the_same(rpc, function):
    async def in_asyncio(start):
        await start()

    def in_executor():
        return asyncio.get_running_loop().run_in_executor(pool, function)

    with Executor([peer()]) as pool:
        for use in (
            lambda: rpc.rpc_sync(peer(), function),
            rpc.rpc_async(peer(), function).wait,
            rpc.rpc_all_async(function).wait,
            rpc.remote(peer(), function).to_here,
            lambda: torch.futures.wait_all([rpc.rpc_async(peer(), function)]),
            lambda: ActorGroup([me(), peer()], Inbox).rpc_async().run(lambda _: function()).wait(),
            lambda: list(rpc.rpc_stream(peer(), yield_falsy)),
            pool.submit(function).result,
            lambda: list(pool.map(lambda _: function(), [0])),
            lambda: asyncio.run(in_asyncio(lambda: rpc.rpc_async(peer(), function))),
            lambda: asyncio.run(in_asyncio(in_executor)),
        ):
            with pytest.raises(NoProblems):
                use()
