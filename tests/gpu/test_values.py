"""What arrives, where, and by which route."""

import pytest
import torch

import mpirpc
from mpirpc._memory.gpu import buffers
from mpirpc.rpc._agent.agent import Agent
from tests.support import gpus
from tests.support.gpus import GPU, LARGE, SIZES, SMALL, holds, late, leads, numbers, on
from tests.support.peers import echo

pytestmark = [
    pytest.mark.mpi,
    pytest.mark.rpc_options(device_maps=gpus.MAPS),
    pytest.mark.usefixtures("rpc"),
]
ROUTES = pytest.mark.parametrize("route", ["host", "ipc", "mpi"], indirect=True)


def assorted(device, rows):
    def make(*shape, dtype=torch.float32):
        generator = torch.Generator().manual_seed(len(shape))
        return (9 * torch.rand(shape, generator=generator)).to(dtype).to(device)

    matrix = make(rows, 6)
    return {
        "odd bytes": make(3, dtype=torch.uint8),
        "doubles": make(rows, dtype=torch.float64),
        "bfloat16": make(rows, 3, dtype=torch.bfloat16),
        "scalar": make(),
        "empty": make(0, 4),
        "matrix": matrix,
        "transposed": matrix.T,
        "rows": matrix[2:5],
        "column": make(rows, 200, 1)[:, 3],
        "expanded": make(1, 4).expand(rows, 4),
        "channels last": make(2, 3, rows, 2).contiguous(memory_format=torch.channels_last),
        "conjugate": torch.view_as_complex(make(rows, 2)).conj(),
        "parameter": torch.nn.Parameter(make(rows, 1)),
        "on the host": numbers(rows * 4),
    }


@ROUTES
@pytest.mark.parametrize("rows", [7, 30_000])
@leads
def test_tensors_keep_their_values_strides_and_ties(rows, route):
    with on():
        sent = assorted(GPU, rows)
        back = mpirpc.rpc_sync(1, echo, (sent,))
        for name, expected in assorted("cpu", rows).items():
            found = back[name]
            assert (type(found), found.device) == (type(expected), sent[name].device), name
            assert torch.equal(found.detach().cpu(), expected.detach()), name
            assert name == "column" or found.stride() == expected.stride(), name
    storages = {name: tensor.untyped_storage() for name, tensor in back.items()}
    assert storages["matrix"] is storages["transposed"] is storages["rows"]
    assert storages["odd bytes"].nbytes() == 3
    assert storages["column"].nbytes() == rows * 4


@leads
def test_tensors_that_are_all_empty():
    sent = [torch.empty(0, 2, device=GPU), torch.empty(0, device=GPU, dtype=torch.int64)]
    for beside in (None, numbers(LARGE)):
        *back, _ = mpirpc.rpc_sync(1, echo, ([*sent, beside],))
        assert [(t.shape, t.dtype, t.device) for t in back] == [
            (t.shape, t.dtype, GPU) for t in sent
        ]


@pytest.mark.skipif(gpus.IS_SIMULATED or gpus.IS_STAND_IN, reason="sparse tensors need a real GPU")
@leads
def test_a_sparse_tensor():
    dense = torch.eye(5)
    with on():
        back = mpirpc.rpc_sync(1, echo, (dense.to(GPU).to_sparse(),))
        assert back.device == GPU and torch.equal(back.to_dense().cpu(), dense)


@gpus.simulated_only
@pytest.mark.parametrize("size", [10, 1000])
@leads
def test_many_small_tensors_go_as_one_copy(size):
    tensors = [late(size, first) for first in range(200)]
    before = gpus.controls.copies_to_host, gpus.controls.copies_to_device
    back = mpirpc.rpc_sync(1, echo, (tensors,))
    after = gpus.controls.copies_to_host, gpus.controls.copies_to_device
    assert after == (before[0] + 1, before[1] + 1)
    assert all(holds(tensor, size, first) for first, tensor in enumerate(back))


@gpus.simulated_only
@ROUTES
@leads
def test_only_the_host_route_copies_through_the_host(route):
    before = gpus.controls.copies_to_host
    back = mpirpc.rpc_sync(1, echo, (late(LARGE),))
    assert (gpus.controls.copies_to_host > before) == (route == "host")
    assert holds(back, LARGE)


@pytest.mark.parametrize("route", ["ipc"], indirect=True)
def test_the_trial_makes_a_link_each_way(route):
    routes = Agent.current().endpoint.channel.routes
    assert not routes.refusals
    assert {(pair.sender, pair.receiver) for pair in routes.links} == {(0, 1), (1, 0)}


@ROUTES
def test_both_ranks_send_more_than_the_ring_holds_at_once(route, monkeypatch):
    monkeypatch.setattr(buffers.ring, "_free", buffers.ring._free[:3])
    other = 1 - mpirpc.get_worker_info().id
    with on():
        calls = [(to, first) for first in range(4) for to in (other, 1 - other)]
        futures = [mpirpc.rpc_async(to, echo, (late(LARGE, first),)) for to, first in calls]
        for (_, first), future in zip(calls, futures, strict=True):
            assert holds(future.wait(), LARGE, first)


@leads
def test_with_no_slot_left_a_transfer_goes_on_without(monkeypatch):
    buffers.ring.fill(GPU)
    monkeypatch.setattr(buffers.ring, "_free", [])
    assert holds(mpirpc.rpc_sync(1, echo, (late(LARGE),)), LARGE)


def device_and_copy(tensor):
    return tensor.device, tensor + 0


@SIZES
@pytest.mark.rpc_options()
@leads
def test_without_a_map_a_tensor_arrives_on_the_cpu(size):
    with on():
        device, back = mpirpc.rpc_sync(1, device_and_copy, (late(size),))
    assert device.type == "cpu" and torch.equal(back, numbers(size))
    assert torch.equal(mpirpc.rpc_sync(1, late, (size,)), numbers(size))


@SIZES
@pytest.mark.rpc_options(device_maps={"worker1": {"cpu": GPU}})
@leads
def test_a_map_from_the_cpu(size):
    tensor = numbers(size)
    future = mpirpc.rpc_async(1, device_and_copy, (tensor,))
    tensor.zero_()
    device, back = future.wait()
    assert device == GPU and torch.equal(back, numbers(size))


@SIZES
@leads
def test_inference_mode_leaves_nothing_that_later_calls_trip_on(size):
    with torch.inference_mode():
        assert holds(mpirpc.rpc_sync(1, echo, (late(size),)), size)
    assert holds(mpirpc.rpc_sync(1, echo, (late(size),)).add_(1), size, 1)


@leads
def test_beside_an_rref_and_a_long_pickle():
    rref, text = mpirpc.RRef(late(SMALL)), "x" * 200_000
    back = mpirpc.rpc_sync(1, echo, ((rref, text, late(SMALL, 1), numbers(LARGE).numpy()),))
    assert back[:2] == (rref, text) and holds(back[2], SMALL, 1)
    assert (back[3] == numbers(LARGE).numpy()).all()


weights = {}


def shared_weights(size):
    weights["w"] = late(size)
    return weights["w"]


def step():
    weights.pop("w").add_(1)


@gpus.SIZES
@pytest.mark.rpc_options(device_maps=gpus.MAPS, num_worker_threads=1)
@leads
def test_a_result_is_copied_at_its_return(size):
    result = mpirpc.rpc_async(1, shared_weights, (size,))
    mpirpc.rpc_sync(1, step)
    assert holds(result.wait(), size)
