import asyncio
import gc
import pickle
import threading

import pytest
import torch

import mpirpc
from mpirpc import Actor, autograd
from mpirpc.functions import async_execution
from tests.support.modes import MODES, probe
from tests.support.peers import barrier, event, eventually, held_on, hold, me, peer, signal, token

pytestmark = pytest.mark.mpi

LARGE = 1 << 20


class Unreadable:
    def __reduce__(self):
        return int, ("no number",)


class Log:
    gone = None

    def __init__(self, gone=None):
        self.entries, self.threads, self.gone = [], {threading.get_ident()}, gone
        self.weights = torch.zeros(LARGE)
        self.scale = torch.tensor(3.0, requires_grad=True)
        self.later = torch.futures.Future()

    def __del__(self):
        signal(self.gone)

    def add(self, entry):
        self.threads.add(threading.get_ident())
        self.entries.append(entry)
        return len(self.entries)

    def get(self, name):
        return getattr(self, name)

    def run(self, function, *args):
        return function(*args)

    def step(self):
        self.weights += 1

    def times(self, x):
        return x * self.scale

    def gradient(self, context):
        return autograd.get_gradients(context)[self.scale]

    @async_execution
    def promise(self):
        return self.later

    def keep(self, value):
        self.later.set_result(value)


class Mixed(Log):
    def __init__(self, gone=None):
        super().__init__(gone)
        self.gate = asyncio.Event()
        self.task = asyncio.create_task(self.tick())

    async def tick(self):
        try:
            await asyncio.Event().wait()
        finally:
            signal(("cancelled", self.gone))

    async def add_and_wait(self, entry):
        self.add(entry)
        await self.gate.wait()
        return entry

    def open(self):
        self.gate.set()

    async def wait_in(self, mode):
        with mode():
            await self.gate.wait()
            return probe()

    async def ask(self, actor):
        return await actor.rpc_async().add("own")


def test_calls_of_every_kind_run_in_order_on_one_thread(rpc):
    actor = Actor(peer(), Log)
    sent = [torch.full((LARGE if at % 50 == 0 else 1,), float(at)) for at in range(300)]
    proxies = [actor.rpc_async(), actor.remote()]
    results = [proxies[at % 2].add(tensor) for at, tensor in enumerate(sent)]
    assert actor.rpc_sync().add(torch.tensor([300.0])) == 301
    assert [it.wait() for it in results[::2]] == list(range(1, 301, 2))
    assert [it.to_here() for it in results[1::2]] == list(range(2, 301, 2))
    assert [it[0].item() for it in actor.rpc_sync().get("entries")] == list(range(301))
    assert len(actor.rpc_sync().get("threads")) == 1
    assert actor.owner() == rpc.get_worker_info(peer())


def test_a_coroutine_runs_to_its_first_wait_before_the_next_call(rpc):
    actor = Actor(peer(), Mixed)
    calls = actor.rpc_async()
    futures = [(calls.add if at % 3 else calls.add_and_wait)(at) for at in range(60)]
    assert actor.rpc_sync().get("entries") == list(range(60))
    assert not futures[0].done()
    actor.rpc_sync().open()
    assert [future.wait() for future in futures[::3]] == list(range(0, 60, 3))
    assert len(actor.rpc_sync().get("threads")) == 1


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_a_waiting_coroutine_keeps_its_modes_to_itself(rpc, mode):
    with mode():
        inside = probe()
    actor = Actor(peer(), Mixed)
    waiting = actor.rpc_async().wait_in(mode)
    assert actor.rpc_sync().run(probe) == probe() != inside
    actor.rpc_sync().open()
    assert waiting.wait() == inside
    assert actor.rpc_sync().run(probe) == probe()


def test_an_actor_keeps_its_threads_settings_and_may_run_a_loop_of_its_own(rpc):
    actor = Actor(peer(), Log).rpc_sync()
    actor.run(lambda: torch.set_grad_enabled(False) and None)
    assert actor.run(torch.is_grad_enabled) is False
    assert actor.run(lambda: asyncio.run(asyncio.sleep(0, "inner"))) == "inner"
    assert actor.run(asyncio.sleep, 0, "returned") == "returned"
    assert actor.add(0) == 1


def test_a_failed_call_fails_alone(rpc):
    actor = Actor(peer(), Log)
    calls = actor.rpc_async()
    failures = {
        ZeroDivisionError: calls.run(divmod, 1, 0),
        rpc.SerializationError: calls.add(Unreadable()),
        AttributeError: calls.absent(),
        rpc.RemoteError: calls.run(exit),
    }
    assert actor.rpc_sync().add(0) == 1
    for kind, future in failures.items():
        with pytest.raises(kind):
            future.wait()
    with pytest.raises(TypeError, match="positional"):
        Actor(peer(), Log, (1, 2, 3))
    with pytest.raises(rpc.MpirpcError, match="only as part of a call"):
        pickle.dumps(actor)


def test_a_timeout_counts_the_queue_and_the_call_runs_once(rpc):
    actor = Actor(peer(), Log)
    with held_on(peer()) as name:
        actor.rpc_async().run(hold, name)
        with pytest.raises(rpc.DeadlineError, match="Log.add. The (call had not|worker did not)"):
            actor.rpc_sync(timeout=0.02).add("late")
        dropped = actor.rpc_async().add("never")
        assert dropped.cancel()
        assert "actor Log that has been running Log.run for" in rpc.diagnose()
        assert "with 2 calls queued" in rpc.diagnose()
    assert actor.rpc_sync().get("entries") == ["late"]


def test_async_execution_frees_the_actor(rpc):
    actor = Actor(peer(), Log)
    promised = actor.rpc_async().promise()
    actor.rpc_sync().keep(7)
    assert promised.wait() == 7


@pytest.mark.parametrize(
    "wait",
    [
        lambda actor: actor.rpc_sync().get("entries"),
        lambda actor: actor.rpc_async().get("entries").wait(),
        lambda actor: actor.remote().get("entries").to_here(),
        lambda actor: next(actor.rpc_stream().get("entries")),
    ],
)
def test_waiting_for_oneself_is_refused(rpc, wait):
    actor = Actor(peer(), Mixed)
    with pytest.raises(rpc.MpirpcError, match="waits for its own Mixed.get"):
        actor.rpc_sync().run(wait, actor)
    assert actor.rpc_sync().ask(actor) == 1


def test_a_result_is_copied_before_the_next_method(rpc):
    calls = Actor(peer(), Log).rpc_async()
    futures = [(calls.get("weights"), calls.step())[0] for _ in range(10)]
    assert [future.wait().aminmax() for future in futures] == [(at, at) for at in range(10)]


def test_gradients_pass_through_plain_methods_only(rpc):
    actor, x = Actor(peer(), Mixed), torch.tensor(2.0, requires_grad=True)
    with autograd.context() as context:
        autograd.backward(context, [actor.rpc_sync().times(x)])
        assert autograd.get_gradients(context)[x] == 3
        assert actor.rpc_sync().gradient(context) == 2
        with pytest.raises(rpc.MpirpcError, match="cannot follow a coroutine"):
            actor.rpc_sync().add_and_wait(0)
        with pytest.raises(rpc.MpirpcError, match="cannot follow a stream"):
            actor.rpc_stream().get("entries")


def test_a_handle_travels_and_a_queued_call_keeps_the_actor(rpc):
    gone = token()
    actor = Actor(peer(), Log, (gone,))
    assert rpc.rpc_sync(peer(2), lambda it: it.rpc_sync().add(0) and it, (actor,)) == actor
    with held_on(peer()) as name:
        actor.rpc_async().run(hold, name)
        last = actor.rpc_async().add(1)
        del actor
        gc.collect()
        assert not rpc.rpc_sync(peer(), lambda: event(gone).wait(0.03))
    assert last.wait() == 2
    rpc.rpc_sync(peer(), hold, (gone,))
    barrier()
    eventually(lambda: rpc.stats()["actors"] == 0)


def test_close_waits_for_earlier_calls_and_then_cancels_tasks(rpc):
    gone = token()
    actor = Actor(peer(), Mixed, (gone,))
    with held_on(peer()) as name:
        earlier = actor.rpc_async().run(asyncio.to_thread, hold, name, "finished")
        closing = rpc.rpc_async(me(), Actor.close, (actor,))
        with pytest.raises(rpc.MpirpcError, match="Mixed on worker.* has been closed"):
            eventually(lambda: not actor.rpc_sync().add(0))
        assert not closing.done()
        assert not rpc.rpc_sync(peer(), lambda: event(("cancelled", gone)).is_set())
    closing.wait()
    assert earlier.wait() == "finished"
    assert rpc.rpc_sync(peer(), lambda: event(("cancelled", gone)).is_set())
    with pytest.raises(rpc.MpirpcError, match="has been closed"):
        actor.rpc_sync().add(0)
    actor.close()


def test_an_actor_can_close_itself(rpc):
    actor = Actor(me(), Log)
    actor.rpc_sync().run(Actor.close, actor)
    with pytest.raises(rpc.MpirpcError, match="has been closed"):
        actor.rpc_sync().add(0)


def test_shutdown_waits_for_calls_and_not_for_other_tasks():
    with mpirpc.init_rpc():
        actor = Actor(peer(), Mixed, ("at shutdown",))
        for at in range(50):
            actor.rpc_async().run(lambda at: signal(("ran", at)), at)
        with pytest.raises(mpirpc.DeadlineError):
            actor.rpc_sync(0.001).run(finish_slowly)
    assert all(event(("ran", at)).is_set() for at in [*range(50), "slow"])
    assert event(("cancelled", "at shutdown")).is_set()
    assert not [it for it in threading.enumerate() if it.name.startswith("mpirpc-actor")]
    with pytest.raises(mpirpc.MpirpcError, match="shutdown"):
        actor.rpc_sync().add(0)
    actor.close()


async def finish_slowly():
    await asyncio.sleep(0.3)
    signal(("ran", "slow"))
