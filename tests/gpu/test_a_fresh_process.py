"""What a rank starts and opens. It needs a process that has not used the GPU, so it sorts first."""

import pytest
import torch

import mpirpc
from mpirpc._memory.gpu import streams
from mpirpc.nn import RemoteModule
from tests.support import gpus
from tests.support.peers import echo

pytestmark = pytest.mark.mpi


@pytest.fixture
def device():
    """In place of the one that chooses the GPU."""
    if streams.is_started():
        pytest.skip("another test has used the GPU")


def use_the_cpu():
    other = 1 - mpirpc.get_worker_info().id
    rref = mpirpc.remote(other, torch.ones, (gpus.LARGE,))
    future = mpirpc.rpc_async(other, echo, (mpirpc.RRef(1),)).then(lambda it: it.wait().to_here())
    assert rref.to_here().sum() == gpus.LARGE and future.wait() == 1


def contexts():
    ask = getattr(torch._C, f"_{gpus.GPU.type}_hasPrimaryContext")
    return [index for index in range(torch.accelerator.device_count()) if ask(index)]


def test_nothing_starts_the_gpu_but_a_map_and_a_map_opens_no_context():
    with mpirpc.init_rpc():
        use_the_cpu()
    assert not torch.get_device_module(gpus.GPU).is_initialized()
    with mpirpc.init_rpc(rpc_backend_options=mpirpc.Options(device_maps=gpus.MAPS)):
        use_the_cpu()
    assert contexts() == []
    check_that_a_driver_needs_no_gpu()


def check_that_a_driver_needs_no_gpu():
    with mpirpc.init_rpc() as me:
        if me.id == 0:
            layer = RemoteModule(f"worker1/{gpus.GPU}", torch.nn.Linear, (1, 1, False))
            optimizer = torch.optim.SGD(layer.parameters(), lr=0.5)
            (layer(torch.ones(1)) - 3).square().sum().backward()
            optimizer.step()
            assert layer(torch.ones(1)).item() == pytest.approx(3)
    assert contexts() == ([gpus.GPU.index] if me.id else [])
