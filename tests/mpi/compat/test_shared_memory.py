"""mpirpc.SharedMemoryPickler. It needs no `install`."""

import os
import socket

import pytest
import torch

import mpirpc

pytestmark = pytest.mark.mpi


@pytest.fixture
def peer():
    strategy = torch.multiprocessing.get_sharing_strategy()
    options = mpirpc.Options(pickler=mpirpc.SharedMemoryPickler())
    with mpirpc.init_rpc(rpc_backend_options=options) as me:
        yield (me.id + 1) % len(mpirpc.workers())
    torch.multiprocessing.set_sharing_strategy(strategy)


def fill(module, value):
    with torch.no_grad():
        for tensor in module.state_dict(keep_vars=True).values():
            tensor.fill_(value)
    return type(module.weight), module.weight.requires_grad


def test_the_callees_writes_to_a_shared_module_show_in_the_caller(peer):
    module = torch.nn.BatchNorm1d(3).share_memory()
    assert mpirpc.rpc_sync(peer, fill, (module, 7)) == (torch.nn.Parameter, True)
    assert all(tensor.eq(7).all() for tensor in module.state_dict().values())


def test_a_view_stays_a_view_and_other_tensors_are_copied(peer):
    shared, private = torch.zeros(3, 4).share_memory_(), torch.zeros(3)
    mpirpc.rpc_sync(peer, torch.Tensor.add_, (shared[1:, 2], 1))
    mpirpc.rpc_sync(peer, torch.Tensor.add_, (private, 1))
    assert shared.nonzero().tolist() == [[1, 2], [2, 2]] and not private.any()


def make_shared():
    return torch.arange(4).share_memory_()


def test_a_result_outlives_the_rank_that_let_go_of_it(peer):
    result = mpirpc.rpc_sync(peer, make_shared)
    assert result.is_shared() and result.tolist() == [0, 1, 2, 3]


def mark(tensor):
    tensor[mpirpc.get_worker_info().id] += 1


def test_memory_sent_to_many_workers_lasts_as_long_as_its_tensor(peer):
    marks = torch.zeros(len(mpirpc.workers())).share_memory_()
    for _ in range(3):
        mpirpc.rpc_all(mark, (marks,))
    assert marks.eq(3).all()


def test_gradients_come_back_to_a_shared_tensor(peer):
    x = torch.ones(2).share_memory_().requires_grad_()
    with mpirpc.autograd.context() as context_id:
        mpirpc.autograd.backward(context_id, [mpirpc.rpc_sync(peer, torch.mul, (x, 3)).sum()])
        assert mpirpc.autograd.get_gradients(context_id)[x].tolist() == [3, 3]


def test_another_host_is_refused_by_name(peer, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: f"host{os.getpid()}")
    with pytest.raises(mpirpc.SerializationError, match=f"shared memory of host host{os.getpid()}"):
        mpirpc.rpc_sync(peer, torch.sum, (torch.ones(2).share_memory_(),))
