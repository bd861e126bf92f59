import asyncio
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import mpirpc
from mpirpc.functions import async_execution
from tests.support.peers import (
    barrier,
    echo,
    event,
    eventually,
    held_on,
    hold,
    me,
    peer,
    signal,
    size,
    token,
    world,
)

pytestmark = [pytest.mark.mpi, pytest.mark.near_mpi]


def test_arguments_reach_the_function_in_all_three_forms(rpc):
    call = (peer(), torch.add, (torch.ones(2), torch.ones(2)), {"alpha": 3})
    assert rpc.rpc_sync(*call).tolist() == [4, 4]
    assert rpc.rpc_async(*call).wait().tolist() == [4, 4]
    assert rpc.remote(*call).to_here().tolist() == [4, 4]
    assert rpc.rpc_sync(to=peer(), func=dict, args=None, kwargs={"a": 1}, timeout=0) == {"a": 1}
    assert rpc.rpc_sync(peer(), max, [1, 2]) == 2


def test_every_worker_is_addressed_by_name_rank_or_info(rpc):
    assert rpc.workers() == [rpc.WorkerInfo(f"worker{at}", at) for at in range(world().size)]
    assert rpc.get_worker_info() == rpc.workers()[world().rank]
    for info in rpc.workers():
        for to in (info, info.name, info.id, np.int64(info.id)):
            assert rpc.get_worker_info(to) == info
            assert rpc.rpc_sync(to, rpc.get_worker_info) == info


def test_bad_calls_are_refused_with_the_cause(rpc):
    for to in ("trainer3", size(), -1, rpc.WorkerInfo("stranger", 0)):
        with pytest.raises(RuntimeError, match="could not find destination.*worker0, worker1"):
            rpc.rpc_sync(to, echo, (1,))
    with pytest.raises(ValueError, match="a name, a rank or a WorkerInfo"):
        rpc.rpc_async(1.0, echo, (1,))
    with pytest.raises(TypeError, match="callable"):
        rpc.remote(peer(), "echo")
    with pytest.raises(TypeError, match=r"args=\(value,\)"):
        rpc.rpc_sync(peer(), echo, torch.ones(1))
    for timeout in (-2, float("nan")):
        with pytest.raises(ValueError, match="seconds"):
            rpc.rpc_async(peer(), echo, (1,), timeout=timeout)


def test_lambdas_closures_and_local_classes_are_targets(rpc):
    offset = torch.tensor([10.0])

    def closure(x):
        return x + offset

    class Scale:
        def __init__(self, by):
            self.by = by

        def __call__(self, x):
            return self.by * x

    assert rpc.rpc_sync(peer(), lambda x: (x, me()), (1,)) == (1, peer())
    assert rpc.rpc_sync(peer(), closure, (1,)).item() == 11
    assert rpc.rpc_sync(peer(), functools.partial(closure, 2)).item() == 12
    assert rpc.rpc_sync(peer(), Scale(3), (2,)) == 6
    assert isinstance(rpc.rpc_sync(peer(), Scale, (3,)), Scale)
    assert rpc.rpc_sync(peer(), lambda: lambda: 5)() == 5


def test_a_named_function_beside_a_lambda_sees_the_callees_globals(rpc):
    name = token()
    rpc.rpc_sync(peer(), lambda function: function(name), (signal,))
    assert rpc.rpc_sync(peer(), lambda: event(name).is_set())
    assert not event(name).is_set()


def test_futures_are_torchs(rpc):
    futures = [rpc.rpc_async(peer(), echo, (at,)) for at in range(5)]
    assert isinstance(futures[0], torch.futures.Future)
    assert futures[4].then(lambda f: f.wait() + 1).then(lambda f: f.value() * 2).wait() == 10
    assert torch.futures.wait_all(futures) == list(range(5))
    assert [f.value() for f in torch.futures.collect_all(futures).wait()] == list(range(5))
    name = token()
    rpc.rpc_async(peer(), echo, (1,)).add_done_callback(lambda _: signal(name))
    hold(name)
    eventually(rpc.rpc_async(peer(), echo, (1,)).done)


def test_futures_can_be_awaited(rpc):
    async def main():
        values = await asyncio.gather(*(rpc.rpc_async(peer(), echo, (at,)) for at in range(3)))
        with pytest.raises(ZeroDivisionError):
            await rpc.rpc_async(peer(), divmod, (1, 0))
        return values

    assert asyncio.run(main()) == [0, 1, 2]


def test_many_threads_can_wait_for_one_future(rpc):
    with ThreadPoolExecutor(4) as pool:
        with held_on(peer()) as name:
            future = rpc.rpc_async(peer(), hold, (name, 7))
            waits = [pool.submit(future.wait) for _ in range(4)]
        assert [wait.result() for wait in waits] == [7] * 4


@pytest.mark.rpc_options(inline_bytes=64, piece_bytes=1000)
def test_threads_sending_equal_sizes_each_get_their_own(rpc):
    to = peer()

    def run(number):
        for at in range(15):
            sent = torch.full((1000,), 100 * number + at)
            assert torch.equal(rpc.rpc_sync(to, echo, (sent,)), sent)
            assert torch.equal(rpc.rpc_async(to, echo, (sent,)).wait(), sent)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(run, range(6)))


_seen = []


def note(value):
    _seen.append(int(value[0]))


@pytest.mark.rpc_options(num_worker_threads=1)
def test_one_callers_calls_start_in_order_whatever_their_size(rpc):
    tensors = [torch.full((200_000 if at % 5 == 0 else 1,), at) for at in range(20)]
    torch.futures.wait_all([rpc.rpc_async(peer(), note, (tensor,)) for tensor in tensors])
    barrier()
    seen, _seen[:] = list(_seen), []
    assert seen == list(range(20))


@async_execution
def add_on(to, x):
    return mpirpc.rpc_async(to, echo, (x,)).then(lambda future: future.wait() + 1)


class Adder:
    @async_execution
    def bound(self, to, x):
        return add_on(to, x)

    @staticmethod
    @async_execution
    def static(to, x):
        return add_on(to, x)

    @classmethod
    @async_execution
    def of_class(cls, to, x):
        return add_on(to, x)


def test_an_async_functions_caller_gets_the_futures_value(rpc):
    for function in (add_on, Adder().bound, Adder.static, Adder.of_class):
        call = (peer(), function, (peer(2), 1))
        assert rpc.rpc_sync(*call) == rpc.rpc_async(*call).wait() == 2
        assert rpc.remote(*call).to_here() == 2
    adder = rpc.remote(peer(), Adder)
    assert adder.rpc_sync().bound(me(), 2) == adder.remote().static(me(), 2).to_here() == 3
    with pytest.raises(RuntimeError, match="must return a torch.futures.Future.*returned int"):
        rpc.rpc_sync(peer(), async_execution(lambda: 1))


class Batcher:
    def __init__(self, batch):
        self.batch, self.values, self.total = batch, [], torch.futures.Future()

    @async_execution
    def add(self, value):
        self.values.append(value)
        if len(self.values) == self.batch:
            self.total.set_result(sum(self.values))
        return self.total


@pytest.mark.rpc_options(num_worker_threads=1, max_calls_in_flight=4)
def test_a_batching_server_needs_no_thread_or_credit_for_waiting_calls(rpc):
    batcher = rpc.remote(peer(), Batcher, (40,))
    futures = [batcher.rpc_async().add(at) for at in range(40)]
    assert torch.futures.wait_all(futures) == [780] * 40


def test_a_rank_serves_while_its_main_thread_computes(rpc):
    if me() == 0:
        assert [rpc.rpc_sync(1, echo, (at,)) for at in range(3)] == [0, 1, 2]
        rpc.rpc_sync(1, signal, ("computed enough",))
    elif me() == 1:
        while not event("computed enough").is_set():
            sum(range(1000))


def test_a_rank_serves_while_its_main_thread_is_in_mpi(rpc):
    if me() == 0:
        assert rpc.rpc_sync(1, me) == 1
        world().send("go", 1)
        assert [rpc.rpc_sync(rank, me) for rank in range(size())] == list(range(size()))
    elif me() == 1:
        assert world().recv(source=0) == "go"
    world().Barrier()


def test_the_users_messages_are_left_alone(rpc):
    comm = world()
    sends = [comm.isend(("mine", tag), peer(), tag) for tag in range(8)]
    rpc.rpc_sync(peer(), echo, (torch.ones(100_000),))
    barrier()
    assert [comm.recv() for _ in range(8)] == [("mine", tag) for tag in range(8)]
    for send in sends:
        send.wait()
    anything = comm.irecv()
    rpc.rpc_sync(peer(), echo, (torch.ones(100_000),))
    barrier()
    assert not anything.Test()
    anything.Cancel()
    anything.Wait()


def test_a_waiting_thread_runs_nobody_elses_handler(rpc):
    def call_back(to):
        return mpirpc.rpc_sync(to, threading.get_ident)

    for _ in range(30):
        assert rpc.rpc_sync(peer(), call_back, (me(),)) != threading.get_ident()
        assert rpc.rpc_sync(me(), threading.get_ident) != threading.get_ident()


def test_a_handlers_grad_mode_does_not_reach_the_next(rpc):
    for _ in range(5):
        rpc.rpc_sync(peer(), lambda: bool(torch.set_grad_enabled(False)))
        with torch.no_grad():
            assert rpc.rpc_sync(peer(), torch.is_grad_enabled)


def test_calls_show_in_the_profiler(rpc):
    if me() == 0:
        with torch.autograd.profiler.profile() as profile:
            rpc.rpc_sync(1, echo, (1,))
        assert "rpc_sync#echo(worker0 -> worker1)" in [e.name for e in profile.function_events]


def test_rpc_all_returns_results_in_the_workers_order(rpc):
    assert rpc.rpc_all(me) == rpc.rpc_all_async(me).wait() == list(range(size()))
    chosen = ["worker1", 0, rpc.get_worker_info(1)]
    results = rpc.rpc_all(lambda a, b: (me(), a, b), (1,), {"b": 2}, workers=chosen)
    assert results == [(1, 1, 2), (0, 1, 2), (1, 1, 2)]
    assert rpc.rpc_all(me, workers=[]) == rpc.rpc_all_async(me, workers=[]).wait() == []
    with pytest.raises(TypeError, match="list of workers"):
        rpc.rpc_all(me, workers="worker0")


class Counted:
    pickled = 0

    def __reduce__(self):
        self.pickled += 1
        return Counted, ()


def total(_, tensor, rref):
    return tensor.sum().item() + rref.to_here()


def test_rpc_all_pickles_once(rpc):
    counted, tensor, rref = Counted(), torch.ones(300_000), rpc.RRef(5)
    assert rpc.rpc_all(total, (counted, tensor, rref)) == [300_005] * size()
    future = rpc.rpc_all_async(total, (counted, tensor, rref))
    tensor.zero_()
    assert future.wait() == [300_005] * size()
    assert counted.pickled == 2


def fail_unless_first():
    if me():
        raise KeyError(me())


def test_rpc_all_raises_the_first_workers_error(rpc):
    for run in (rpc.rpc_all, lambda function: rpc.rpc_all_async(function).wait()):
        with pytest.raises(KeyError, match="1"):
            run(fail_unless_first)
    with held_on(peer()) as name, pytest.raises(TimeoutError):
        rpc.rpc_all(hold, (name,), workers=[peer()], timeout=0.02)
