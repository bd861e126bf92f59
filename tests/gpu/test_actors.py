"""GPU tensors, devices and streams in actors, remote generators and an executor's tasks."""

import asyncio

import pytest
import torch

import mpirpc
from tests.support import gpus
from tests.support.gpus import GPU, SIZES, holds, late, leads, on

pytestmark = [
    pytest.mark.mpi,
    pytest.mark.rpc_options(device_maps=gpus.MAPS),
    pytest.mark.usefixtures("rpc"),
]


class Model:
    def __init__(self, size):
        torch.accelerator.set_device_index(GPU.index)
        torch.accelerator.set_stream(stream := torch.Stream(GPU))
        self.stream, self.weights = stream, late(size)

    def add(self, step):
        assert torch.accelerator.current_stream() == self.stream
        gpus.delay()
        self.weights += step

    def get(self):
        return self.weights

    async def get_later(self):
        await asyncio.sleep(0)
        assert torch.accelerator.current_stream() == self.stream
        return self.weights


@SIZES
@leads
def test_an_actor_keeps_its_device_and_stream_and_its_results_never_tear(size):
    calls = mpirpc.Actor(1, Model, (size,)).rpc_async()
    with on():
        futures = [(calls.get(), calls.add(late(1, 1)))[0] for _ in range(3)]
        assert all(holds(future.wait(), size, at) for at, future in enumerate(futures))
        assert holds(calls.get_later().wait(), size, 3)


@SIZES
@leads
def test_a_groups_argument_reaches_every_member(size):
    group = mpirpc.ActorGroup([0, 1], Model, (size,))
    with on():
        group.rpc_async().add(late(size, 2) - late(size))
        assert all(holds(weights, size, 2) for weights in group.rpc_sync().get())


def steps(size):
    with on() as stream:
        tensor = late(size)
        for _ in range(4):
            yield tensor
            assert torch.accelerator.current_stream(GPU) == stream
            tensor += 1


async def async_steps(size):
    for tensor in steps(size):
        yield tensor


@SIZES
@pytest.mark.parametrize("function", [steps, async_steps])
@leads
def test_a_generator_keeps_its_stream_while_it_is_paused(size, function):
    with on():
        stream = mpirpc.rpc_stream(1, function, (size,), ahead=1)
        assert [holds(item, size, at) for at, item in enumerate(stream)] == [True] * 4


@SIZES
@leads
def test_a_queued_task_keeps_its_argument(size):
    with on(), mpirpc.Executor() as pool:
        tensor, futures = late(size), []
        for _ in range(3):
            futures.append(pool.submit(torch.add, tensor, 10))
            tensor += 1
        assert all(holds(future.result(), size, 10 + at) for at, future in enumerate(futures))


def current_device():
    return torch.accelerator.current_device_index()


async def current_device_later():
    return current_device()


def current_devices():
    yield current_device()


class Asker:
    def ask(self):
        return current_device()


@leads
def test_every_kind_of_handler_begins_on_the_device_that_was_current_at_init_rpc():
    found = [mpirpc.rpc_sync(1, each) for each in (current_device, current_device_later)]
    found += [*mpirpc.rpc_stream(1, current_devices), mpirpc.Actor(1, Asker).rpc_sync().ask()]
    with mpirpc.Executor([1]) as pool:
        found.append(pool.submit(current_device).result())
    assert found == [GPU.index] * 5


def doubled_in_a_child(tensor):
    contexts = filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count()))
    return tensor * 2, torch.ones(1, device="cuda"), [*contexts]


@pytest.mark.skipif(gpus.IS_SIMULATED, reason="a child process has no simulated GPU")
@leads
def test_an_isolated_child_uses_its_ranks_gpu_and_no_other():
    with mpirpc.Executor([1], isolate=True) as pool:
        for size in (gpus.SMALL, gpus.LARGE):
            doubled, made, contexts = pool.submit(doubled_in_a_child, late(size)).result()
            assert holds(doubled / 2, size) and made.device == GPU and contexts == [GPU.index]
