"""Values made on one stream and read on another, with RPC between them."""

import asyncio
import concurrent.futures
import contextlib
import threading
import weakref

import pytest
import torch

import mpirpc
from mpirpc.functions import async_execution
from mpirpc.rpc._agent.agent import Agent
from tests.support import gpus
from tests.support.gpus import GPU, LARGE, SIZES, SMALL, holds, late, leads, needs, numbers, on
from tests.support.peers import echo, eventually, held_on, hold

pytestmark = [
    pytest.mark.mpi,
    pytest.mark.rpc_options(device_maps=gpus.MAPS),
    pytest.mark.usefixtures("rpc"),
]
ROUTES = pytest.mark.parametrize("route", ["host", "ipc"], indirect=True)
BOTH_WAITS = "gpu_payload.is_ready:has_passed staged.is_ready:has_passed"  # either one is enough


@needs("gpu_payload.is_ready:has_passed", "gpu_payload.unpack:hold_host")
@leads
def test_a_small_argument_from_a_side_stream():
    with on():
        assert mpirpc.rpc_sync(1, holds, (late(SMALL), SMALL))


@ROUTES
@needs(BOTH_WAITS, "staged._copy_out:has_passed", "staged._copy_in:has_passed")
@leads
def test_a_large_argument_from_a_side_stream(route):
    with on():
        assert mpirpc.rpc_sync(1, holds, (late(LARGE, 3), LARGE, 3))


@pytest.mark.parametrize("route", ["mpi"], indirect=True)
@needs(BOTH_WAITS)
@leads
def test_a_large_argument_that_mpi_reads_where_it_lies(route):
    with on():
        assert mpirpc.rpc_sync(1, holds, (late(LARGE), LARGE))


def all_hold(tensors, size):
    return all(holds(tensor, size, first) for first, tensor in enumerate(tensors))


@needs("gpu_payload.unpack:hold_host")
@leads
def test_many_small_arguments_that_are_too_much_for_the_message():
    with on():
        assert mpirpc.rpc_sync(1, all_hold, ([late(9000, first) for first in range(4)], 9000))


@SIZES
@leads
def test_an_argument_may_be_overwritten_and_freed_at_once(size):
    with on() as stream, gpus.steered(is_frozen=True):
        tensor = late(size)
        future = mpirpc.rpc_async(1, holds, (tensor, size))
        tensor.fill_(-1)
        del tensor
        torch.full((size,), -2.0, device=GPU)
        stream.synchronize()
    assert future.wait()


@SIZES
@leads
def test_rpc_async_does_not_wait_for_the_gpu_and_nor_do_calls_to_others(size):
    assert holds(mpirpc.rpc_sync(0, echo, (late(size),)), size)  # CUDA's first allocations wait
    with gpus.stalled() as stream:
        with on(stream):
            future = mpirpc.rpc_async(1, holds, (late(size), size))
        with on():
            assert holds(mpirpc.rpc_sync(0, echo, (late(size),)), size)
        assert not future.done()
    assert future.wait()


@SIZES
@leads
def test_a_transfer_does_not_wait_for_other_streams(size):
    assert holds(mpirpc.rpc_sync(1, echo, (late(size),)), size)
    with gpus.stalled(), on():
        assert holds(mpirpc.rpc_sync(1, echo, (late(size),)), size)


seen = []


def note(number, _tensor=None):
    seen.append(number)


def noted():
    found, seen[:] = seen[:], []
    return found


@pytest.mark.rpc_options(device_maps=gpus.MAPS, num_worker_threads=1)
@leads
def test_calls_that_wait_for_the_gpu_are_not_overtaken():
    with on():
        tensors = [late(SMALL), None, late(LARGE), numbers(LARGE), None, late(SMALL)] * 4
        futures = [mpirpc.rpc_async(1, note, each) for each in enumerate(tensors)]
    torch.futures.wait_all(futures)
    assert mpirpc.rpc_sync(1, noted) == list(range(len(tensors)))


def leave_a_side_stream(size):
    torch.accelerator.set_stream(torch.Stream(GPU))
    return late(size)


def stream_and_device():
    return torch.accelerator.current_stream(GPU).stream_id, torch.accelerator.current_device_index()


@SIZES
@leads
def test_a_result_is_read_on_the_handlers_stream_which_the_next_does_not_inherit(size):
    with on():
        assert holds(mpirpc.rpc_sync(1, leave_a_side_stream, (size,)), size)
    assert {mpirpc.rpc_sync(1, stream_and_device) for _ in range(5)} == {(0, GPU.index)}


async def awaited(future):
    return await future


def completed_elsewhere(*call):
    """A future with a callback is completed by a thread of the pool, on the default stream."""
    future = mpirpc.rpc_async(*call)
    future.add_done_callback(id)
    return future


def from_an_executor(to, function, args):
    with mpirpc.Executor([to]) as executor:
        task = executor.submit(function, *args)
        concurrent.futures.wait([task])
        return task.result()


WAYS_TO_A_RESULT = {
    "wait": lambda *call: completed_elsewhere(*call).wait(),
    "wait_all": lambda *call: torch.futures.wait_all([completed_elsewhere(*call)])[0],
    "await": lambda *call: asyncio.run(awaited(completed_elsewhere(*call))),
    "rpc_all_async": lambda to, *call: mpirpc.rpc_all_async(*call, workers=[to]).wait()[0],
}


def is_safe_from_the_next_result(result_of, size):
    default = torch.accelerator.current_stream(GPU)
    with on():
        result = result_of(1, late, (size,))
        gpus.delay()
        copy = result.clone()
        memory = weakref.ref(result.untyped_storage())
        del result
        eventually(lambda: memory() is None)
        default.synchronize()
        mpirpc.rpc_sync(1, late, (size, 7))
        return holds(copy, size)


@SIZES
@needs("gpu_payload.unpack:claim")
@leads
def test_a_result_is_not_reused_while_the_callers_stream_reads_it(size):
    assert is_safe_from_the_next_result(mpirpc.rpc_sync, size)


@pytest.mark.parametrize("way", WAYS_TO_A_RESULT)
@needs("pending.<lambda>:claim")
@leads
def test_nor_while_that_of_a_futures_waiter_does(way):
    assert is_safe_from_the_next_result(WAYS_TO_A_RESULT[way], SMALL)


@needs("task.value:claim")
@leads
def test_nor_while_that_of_an_executors_waiter_does():
    assert is_safe_from_the_next_result(from_an_executor, SMALL)


def add_one_late(future):
    gpus.delay()
    return future.wait() + 1


@needs("streams.follow_default:hold_stream")
@leads
def test_a_waiter_comes_after_the_callbacks():
    with held_on(1) as name:
        future = mpirpc.rpc_async(1, hold, (name, late(SMALL)))
        chain = future.then(add_one_late).then(add_one_late)
    with on():
        assert holds(chain.wait(), SMALL, 2)


@needs("streams.admit:hold_stream")
@leads
def test_and_after_one_that_ran_on_a_side_stream():
    future = mpirpc.rpc_async(1, late, (SMALL,))
    future.wait()
    with on():
        child = future.then(add_one_late)
    assert holds(child.wait(), SMALL, 1)


@leads
def test_a_callbacks_error_reaches_the_waiter():
    chain = mpirpc.rpc_async(1, late, (SMALL,)).then(lambda _: 1 / 0).then(add_one_late)
    with pytest.raises(RuntimeError, match="division by zero"):
        chain.wait()


@async_execution
def answered_from_a_side_stream(size, has_devices):
    future = torch.futures.Future(devices=[GPU] if has_devices else None)

    def finish():
        with on():
            future.set_result(late(size))

    if has_devices:
        finish()
    else:
        threading.Timer(0.05, finish).start()
    return future


@pytest.mark.parametrize("has_devices", [False, True])
@needs("gpu_payload.is_ready:has_passed")
@leads
def test_async_execution(has_devices):
    assert holds(mpirpc.rpc_sync(1, answered_from_a_side_stream, (SMALL, has_devices)), SMALL)


def fetched_holds(rref, size):
    return holds(rref.to_here(), size)


@SIZES
@needs("streams.admit:hold_stream")
@leads
def test_a_fetch_of_a_value_from_a_side_stream(size):
    with on():
        rref = mpirpc.RRef(late(size))
    assert mpirpc.rpc_sync(1, fetched_holds, (rref, size))


@needs("streams.admit:hold_stream")
@leads
def test_a_value_that_remote_left_on_a_side_stream():
    rref = mpirpc.remote(1, leave_a_side_stream, (SMALL,))
    assert holds(rref.rpc_sync().add(1), SMALL, 1)


@needs("streams.follow_default:hold_stream")
@leads
def test_local_value_comes_after_a_handlers_write():
    rref = mpirpc.remote(0, late, (SMALL,))
    rref.remote().add_(1).to_here()
    with on():
        assert holds(rref.local_value(), SMALL, 1)


@needs("streams.admit:claim")
@leads
def test_an_owned_value_is_not_reused_while_another_stream_reads_it():
    with on() as maker:
        rref = mpirpc.RRef({"weights": [late(SMALL)]})
    with on() as reader:
        weights = rref.local_value()["weights"]
        gpus.delay()
        copy = weights.pop().clone()
    with on(maker):
        torch.full((SMALL,), -1.0, device=GPU)
        maker.synchronize()
    with on(reader):
        assert holds(copy, SMALL)


@leads
def test_calls_on_one_rref_stay_in_order_though_they_return_no_tensor():
    rref = mpirpc.remote(1, late, (LARGE,))
    for _ in range(3):
        mpirpc.rpc_sync(1, increment, (rref,))
    assert holds(rref.to_here(), LARGE, 3)


def increment(rref):
    gpus.delay()
    rref.local_value().add_(1)


class Counter:
    def __init__(self, size):
        torch.accelerator.set_stream(torch.Stream(GPU))
        self.tensor = late(size)

    def add(self, other):
        gpus.delay()
        return self.tensor.add_(other)

    def count(self, times):
        for _ in range(times):
            yield self.add(1)


@SIZES
@leads
def test_an_actor_on_a_stream_of_its_own_gives_each_state_as_it_was(size):
    actor = mpirpc.Actor(1, Counter, (size,))
    with on():
        futures = [actor.rpc_async().add(torch.ones(size, device=GPU)) for _ in range(3)]
        states = [*torch.futures.wait_all(futures), *actor.rpc_stream().count(3)]
        states.append(actor.remote().add(1).to_here())
        assert len(states) == 7 and all(holds(it, size, n) for n, it in enumerate(states, 1))
    actor.close()


@SIZES
@leads
def test_rpc_all_copies_once_for_all_workers(size):
    with on():
        assert all(holds(each, size) for each in mpirpc.rpc_all(echo, (late(size),)))


@SIZES
@leads
def test_a_call_with_no_gpu_tensor_passes_one_that_waits_for_its_stream(size):
    assert holds(mpirpc.rpc_sync(1, echo, (late(size),)), size)
    with gpus.stalled() as stream:
        with on(stream):
            future = mpirpc.rpc_async(1, holds, (late(size), size))
        assert mpirpc.rpc_sync(1, echo, (numbers(size),)).equal(numbers(size))
        assert not future.done()
    assert future.wait()


@SIZES
@leads
def test_but_not_if_both_are_for_one_rref_or_actor(size):
    assert holds(mpirpc.rpc_sync(1, echo, (late(size),)), size)
    actor, made = mpirpc.Actor(1, list), mpirpc.remote(1, list)
    made.to_here()
    with gpus.stalled() as stream:
        with on(stream):
            futures = [each.rpc_async().append(late(size)) for each in (actor, made)]
            rref = mpirpc.remote(1, echo, (late(size),))
        futures += [each.rpc_async().append(7) for each in (actor, made)]
        futures.append(rref.rpc_async().add(1))
        mpirpc.rpc_sync(1, int)
        assert not any(future.done() for future in futures)
    assert holds(torch.futures.wait_all(futures)[-1], size, 1)
    first, second = actor.rpc_sync().copy()
    assert holds(first, size) and second == 7


stalls = contextlib.ExitStack()


def stalled_result(size):
    torch.accelerator.set_stream(stalls.enter_context(gpus.stalled()))
    return late(size)


def end_stalls():
    stalls.close()


@pytest.mark.skipif(not gpus.CAN_STALL, reason="a real GPU's stall may end before the report")
@SIZES
@leads
def test_so_does_an_answer_and_the_report_of_a_timeout_names_the_wait(size, caplog, monkeypatch):
    monkeypatch.setattr("mpirpc.rpc._agent.status._ROLL_CALL_SECONDS", 10)
    assert holds(mpirpc.rpc_sync(1, echo, (late(size),)), size)
    future = mpirpc.rpc_async(1, stalled_result, (size,))
    try:
        eventually(lambda: "has held a message to worker0" in mpirpc.rpc_sync(1, own_records))
        with pytest.raises(mpirpc.DeadlineError), held_on(1) as name:
            mpirpc.rpc_sync(1, hold, (name,), timeout=0.01)
        eventually(lambda: "waiting for its GPU" in caplog.text)
        assert not future.done()
    finally:
        mpirpc.rpc_sync(1, end_stalls)
    assert holds(future.wait(), size)


def own_records():
    return " ".join(map(str, Agent.current().status.records()))
