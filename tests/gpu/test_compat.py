"""torch's rules for devices, which hold for programs written for torch RPC."""

import pytest
import torch
from torch.distributed import rpc as torch_rpc

import mpirpc
from mpirpc.compat import _rpc
from mpirpc.compat._remote_module import RemoteModule
from tests.support.gpus import GPU, SMALL, late, numbers
from tests.support.peers import barrier, echo, world

pytestmark = pytest.mark.mpi


def start(options=None):
    _rpc.init_rpc(f"worker{world().rank}", rank=world().rank, rpc_backend_options=options)


def test_a_tensor_without_a_map_is_refused_but_for_a_modules_result():
    start()
    barrier()
    other = 1 - world().rank
    phrase = "only supports CPU tensors by default.*`set_device_map` on `TensorPipeRpcBackendOp"
    with pytest.raises(RuntimeError, match=phrase):
        _rpc.rpc_sync(other, echo, (late(SMALL),))
    with pytest.raises(RuntimeError, match="Response device mapping is not available"):
        _rpc.rpc_sync(other, late, (SMALL,))
    with pytest.raises(RuntimeError, match="Response device mapping is not available"):
        _rpc.remote(other, late, (SMALL,)).to_here()
    module = RemoteModule(f"worker{other}/{GPU}", torch.nn.ReLU)
    assert torch.equal(module.forward(numbers(SMALL)), numbers(SMALL))
    del module
    mpirpc.shutdown()


@pytest.mark.parametrize(
    ("device_map", "devices", "problem"),
    [
        (
            {"cuda:99": "cpu"},
            None,
            "source devices with invalid indices in its device map for worker1",
        ),
        (
            {"cpu": "cuda:99"},
            None,
            "target devices with invalid indices in its device map for worker1",
        ),
        ({}, ["cuda:99"], "devices with invalid indices"),
    ],
)
def test_a_bad_map_gives_torchs_error_on_every_rank(device_map, devices, problem):
    options = torch_rpc.TensorPipeRpcBackendOptions()
    if world().rank == 0:
        options = torch_rpc.TensorPipeRpcBackendOptions(devices=devices)
        options.set_device_map("worker1", device_map)
    with pytest.raises(ValueError, match=f"Node worker0 has {problem}"):
        start(options)
