"""Actors in child processes, their restarts, and `kill` for every kind of actor."""

import asyncio
import ctypes
import os
import signal
import threading
import time
from concurrent.futures import CancelledError

import numpy as np
import pytest
import torch

import mpirpc
from mpirpc import Actor, ActorGroup, MpirpcError, WorkerLostError
from mpirpc._process.processes import Process
from mpirpc.functions import async_execution
from tests.support import peers
from tests.support.peers import eventually, me, peer, stat, token

pytestmark = [pytest.mark.mpi, pytest.mark.any_mpi, pytest.mark.usefixtures("rpc")]

BOTH = pytest.mark.parametrize("isolate", [False, True], ids=["thread", "child"])


class Log:
    def __init__(self, entries=(), file=None):
        self.entries, self.file, self.later = entries or [], file, torch.futures.Future()
        if file is not None and file.exists():
            eval(file.read_text())

    def __del__(self):
        if self.file is not None:
            self.file.with_suffix(".dropped").touch()

    def add(self, entry):
        self.entries.append(entry)
        return self.entries

    def run(self, function, *args):
        return function(*args)

    def count(self):
        try:
            with torch.no_grad():
                while True:
                    yield len(self.add(torch.is_grad_enabled()))
        finally:
            self.add("closed")

    @async_execution
    def promise(self):
        return self.later

    def keep(self, value):
        self.later.set_result(value)


class Inbox(Log):
    def __init__(self):
        super().__init__()
        self.queue, self.ticks = asyncio.Queue(), 0
        self.ticker = asyncio.create_task(self.tick())

    async def tick(self):
        while True:
            await asyncio.sleep(0.001)
            self.ticks += 1

    def get_ticks(self):
        return self.ticks

    def put(self, letter):
        self.queue.put_nowait(letter)

    async def get(self):
        return await self.queue.get()

    async def letters(self):
        try:
            with torch.no_grad():
                while True:
                    yield await self.queue.get(), torch.is_grad_enabled()
        finally:
            await asyncio.sleep(0)
            self.add("closed")


def crash():
    ctypes.string_at(0)


def is_gone(pid):
    return Process.current()._replace(pid=pid).state() == "gone"


def is_main_thread():
    return threading.current_thread() is threading.main_thread()


def test_the_object_lives_on_the_main_thread_of_a_child_until_it_is_closed(tmp_path):
    actor = Actor(peer(), Log, ([0], tmp_path / "log"), isolate=True)
    futures = [actor.rpc_async().add(number) for number in (1, 2)]
    kept, pid = actor.remote().add(3), actor.rpc_sync().run(os.getpid)
    assert [it.wait() for it in futures] == [[0, 1], [0, 1, 2]] and kept.to_here() == [0, 1, 2, 3]
    assert pid not in mpirpc.rpc_all(os.getpid) and actor.rpc_sync().run(is_main_thread)
    assert torch.equal(actor.rpc_sync().run(torch.neg, torch.ones(1 << 20)), -torch.ones(1 << 20))
    with pytest.raises(ZeroDivisionError):
        actor.rpc_sync().run(divmod, 1, 0)
    with pytest.raises(AttributeError, match="missing"):
        actor.rpc_sync().missing()
    with pytest.raises(MpirpcError, match="child of rank"):
        actor.rpc_sync().run(mpirpc.rpc_sync, 0, int)
    with pytest.raises(MpirpcError, match="has outlived the call that brought it"):
        actor.rpc_sync().run(torch.neg, torch.ones((), requires_grad=True)).backward()
    actor.close()
    assert is_gone(pid) and (tmp_path / "log.dropped").exists()


def read_and_spoil(rref):
    inner, array = rref.to_here()
    total, array[:] = int(array.sum()), 0
    with open("/proc/self/maps") as maps:
        return inner.to_here(), total, "memfd:mpirpc" in maps.read()


@pytest.mark.parametrize("size", [3, 50_000, 1 << 20])
def test_a_child_reads_values_of_put_and_no_other_rref(size):
    rref = mpirpc.put((mpirpc.put("inner"), np.ones(size)))
    actor = Actor(peer(), Log, isolate=True)
    expected = ("inner", size, size == 1 << 20)
    assert [actor.rpc_sync().run(read_and_spoil, rref) for _ in range(2)] == [expected] * 2
    with mpirpc.Executor([peer()], isolate=True) as pool:
        assert [*pool.map(read_and_spoil, [rref] * 2)] == [expected] * 2
    with pytest.raises(MpirpcError, match=r"cannot fetch.*mpirpc\.put"):
        actor.rpc_sync().run(read_and_spoil, mpirpc.RRef(1))


def test_a_crash_fails_its_call_and_the_queued_ones_run_on_a_new_object():
    name = token()
    actor = Actor(peer(), Log, ([0],), name=name, isolate=True, max_restarts=2)
    for _ in range(2):
        assert actor.rpc_sync().add(1)[-1] == 1
        stream = actor.rpc_stream(ahead=1).count()
        next(stream)
        crashing, queued = actor.rpc_async().run(crash), actor.rpc_async().add(2)
        with pytest.raises(WorkerLostError, match="SIGSEGV"):
            crashing.wait()
        assert queued.wait() == [0, 2] and mpirpc.get_actor(name) == actor
        with pytest.raises(WorkerLostError, match="SIGSEGV"):
            list(stream)
    for call in (actor.rpc_async().run(crash), actor.rpc_async().add(2)):
        with pytest.raises(WorkerLostError, match=r"no restart left.*SIGSEGV"):
            call.wait()
    with pytest.raises(WorkerLostError, match="no restart left"):
        actor.rpc_sync().add(3)
    Actor(me(), list, name=name)


def test_a_death_between_calls_fails_no_call():
    actor = Actor(peer(), Log, isolate=True, max_restarts=-1)
    for _ in range(3):
        os.kill(pid := actor.rpc_sync().run(os.getpid), signal.SIGKILL)
        eventually(lambda pid=pid: is_gone(pid))
        assert actor.rpc_sync().add(1) == [1]


@pytest.mark.parametrize(
    ("fault", "error"), [("crash()", WorkerLostError), ("1/0", ZeroDivisionError)]
)
def test_a_constructor_that_fails_at_first_or_in_a_restart(fault, error, tmp_path):
    file = tmp_path / "fault"
    actor = Actor(peer(), Log, ([0], file), isolate=True, max_restarts=2)
    file.write_text(fault)
    with pytest.raises(error):
        Actor(peer(), Log, ([], file), isolate=True, max_restarts=-1)
    with pytest.raises(WorkerLostError):
        actor.rpc_sync().run(crash)
    with pytest.raises(error):
        actor.rpc_sync().add(1)
    file.unlink()
    assert actor.rpc_sync().add(2) == [0, 2]


def test_a_member_of_a_group_restarts_alone():
    group = ActorGroup([peer(), me()], Log, isolate=True, max_restarts=1)
    assert group.rpc_sync().add(1) == [[1], [1]]
    with pytest.raises(WorkerLostError):
        group[0].rpc_sync().run(crash)
    assert group.rpc_sync().add(2) == [[2], [1, 2]]
    assert [*group.map("run", [abs] * 9, range(-9, 0))] == [*range(9, 0, -1)]


@BOTH
def test_streams_and_promises_work_alike(isolate):
    actor = Actor(peer(), Log, isolate=isolate)
    stream, promised = actor.rpc_stream(ahead=1).count(), actor.rpc_async().promise()
    assert [next(stream), next(stream)] == [1, 2] and actor.rpc_sync().run(torch.is_grad_enabled)
    stream.close()
    eventually(lambda: "closed" in actor.rpc_sync().add(None))
    assert True not in actor.rpc_sync().add(None)
    actor.rpc_sync().keep(5)
    assert promised.wait() == 5
    with pytest.raises(mpirpc.SerializationError, match="generator"):
        actor.rpc_sync().count()


@BOTH
def test_coroutines_wait_for_later_calls_and_lose_no_letter(isolate):
    inbox = Actor(peer(), Inbox, isolate=isolate)
    first, cancelled = inbox.rpc_async().get(), inbox.rpc_async().get()
    with pytest.raises(mpirpc.DeadlineError):
        inbox.rpc_sync(timeout=0.05).get()
    assert cancelled.cancel()
    with pytest.raises(CancelledError):
        cancelled.wait()
    for letter in "abcd":
        inbox.rpc_sync().put(letter)
    sleeping = inbox.rpc_async().run(time.sleep, 0.3)
    with pytest.raises(mpirpc.DeadlineError):
        inbox.rpc_sync(timeout=0.01).get()
    sleeping.wait()
    assert first.wait() == "a" and inbox.rpc_sync().get() == "b"
    stream = inbox.rpc_stream().letters()
    assert [next(stream), next(stream)] == [("c", False), ("d", False)]
    stream.close()
    eventually(lambda: "closed" in inbox.rpc_sync().add(None))
    ticks = inbox.rpc_sync().get_ticks()
    eventually(lambda: inbox.rpc_sync().get_ticks() > ticks + 3)


def test_a_crash_fails_the_coroutines_that_wait():
    inbox = Actor(peer(), Inbox, isolate=True, max_restarts=1)
    waiting, stream = inbox.rpc_async().get(), inbox.rpc_stream().letters()
    for outcome in (inbox.rpc_async().run(crash).wait, waiting.wait, stream.__next__):
        with pytest.raises(WorkerLostError, match="SIGSEGV"):
            outcome()
    letter = inbox.rpc_async().get()
    inbox.rpc_sync().put("new")
    assert letter.wait() == "new"


def hang(started, isolate):
    started.touch()
    while isolate or not mpirpc.cancelled():
        time.sleep(0.001)
    peers.signal(str(started))
    return "too late"


@BOTH
@pytest.mark.parametrize("cls", [Log, Inbox])
def test_kill_fails_every_call_at_once_and_for_good(cls, isolate, tmp_path):
    actor = Actor(peer(), cls, isolate=isolate, max_restarts=5 * isolate)
    pid, started = actor.rpc_sync().run(os.getpid), tmp_path / "started"
    stream, promised = actor.rpc_stream(ahead=1).count(), actor.rpc_async().promise()
    running = actor.remote().run(hang, started, isolate)
    queued, kept = actor.rpc_async().add(1), actor.remote().add(2)
    eventually(started.exists)
    actor.kill()
    assert is_gone(pid) == isolate
    if not isolate:
        mpirpc.rpc_sync(peer(), peers.hold, (str(started),))
    later = actor.rpc_async().add(3)
    for outcome in (running.to_here, queued.wait, kept.to_here, promised.wait, later.wait):
        with pytest.raises(MpirpcError, match=f"{cls.__name__} on worker.* has been killed"):
            outcome()
    with pytest.raises(MpirpcError, match="has been killed"):
        list(stream)
    actor.kill()
    actor.close()
    peers.barrier()
    assert stat(me(), "actors") == 0


def test_an_actor_can_kill_itself():
    actor = Actor(peer(), Log)
    with pytest.raises(MpirpcError, match="has been killed"):
        actor.rpc_sync().run(Actor.kill, actor)


def test_bad_arguments():
    with pytest.raises(ValueError, match="needs isolate=True"):
        Actor(0, Log, max_restarts=1)
    with pytest.raises(ValueError, match="-1 for no limit"):
        ActorGroup([0], Log, isolate=True, max_restarts=-2)
