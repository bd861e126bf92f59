"""Gradients and steps, with the forward pass on a side stream."""

import threading
import weakref
from concurrent import futures

import pytest
import torch

import mpirpc
from mpirpc import autograd
from mpirpc._memory.gpu import streams
from mpirpc.autograd.internal import Guard
from mpirpc.nn import RemoteModule
from mpirpc.optim import DistributedOptimizer
from tests.support import gpus
from tests.support.gpus import GPU, LARGE, SIZES, SMALL, holds, late, leads, needs, on

pytestmark = [
    pytest.mark.mpi,
    pytest.mark.rpc_options(device_maps=gpus.MAPS),
    pytest.mark.usefixtures("rpc"),
    pytest.mark.filterwarnings("error:The AccumulateGrad node's stream"),
]


class Late(torch.autograd.Function):
    """The identity, whose gradient takes a while."""

    @staticmethod
    def forward(ctx, tensor):
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        gpus.delay()
        return gradient.clone()


def doubled_on_a_side_stream(tensor):
    default = torch.accelerator.current_stream(GPU)
    with on() as stream:
        stream.wait_stream(default)
        result = Late.apply(tensor) * 2
        default.wait_stream(stream)
    return result


@SIZES
@pytest.mark.parametrize("to", [0, 1])
@leads
def test_a_gradient_comes_back_to_a_side_stream(size, to):
    with on(), autograd.context() as context_id:
        leaf = torch.ones(size, device=GPU).requires_grad_()
        doubled = mpirpc.rpc_sync(to, doubled_on_a_side_stream, (Late.apply(leaf),))
        autograd.backward(context_id, [(Late.apply(doubled) * late(size)).sum()])
        assert holds(autograd.get_gradients(context_id)[leaf] / 2, size)


@needs("streams.admit:hold_stream streams.follow_default:hold_stream")
@leads
def test_a_gradient_from_this_rank_itself():
    with on(), autograd.context() as context_id:
        leaf = torch.ones(SMALL, device=GPU).requires_grad_()
        loss = mpirpc.rpc_sync(0, weighted_sum, (leaf * 1,))
        autograd.backward(context_id, [loss])
        assert holds(autograd.get_gradients(context_id)[leaf], SMALL)


def weighted_sum(tensor):
    return (Late.apply(tensor) * late(SMALL)).sum()


@pytest.mark.rpc_options()
@leads
def test_without_a_map_a_gradient_still_comes_to_the_gpu():
    with on(), autograd.context() as context_id:
        leaf = torch.ones(LARGE, device=GPU).requires_grad_()
        loss = mpirpc.rpc_sync(1, torch.dot, (leaf, gpus.numbers(LARGE)))
        autograd.backward(context_id, [loss])
        assert holds(autograd.get_gradients(context_id)[leaf], LARGE)


@needs("streams.lead_default:hold_stream", "autograd.get_gradients:follow_default")
@leads
def test_get_gradients_on_another_stream_than_the_pass():
    with autograd.context() as context_id:
        with on():
            leaf = torch.ones(SMALL, device=GPU).requires_grad_()
            autograd.backward(context_id, [weighted_sum(leaf)])
        with on():
            assert holds(autograd.get_gradients(context_id)[leaf], SMALL)


def stepped_weight():
    weight = torch.zeros(SMALL, device=GPU).requires_grad_()
    optimizer = DistributedOptimizer(torch.optim.SGD, [mpirpc.RRef(weight)], lr=1.0)
    with autograd.context() as context_id:
        autograd.backward(context_id, [weighted_sum(weight)])
        gradient = autograd.get_gradients(context_id)[weight]
        gpus.delay()
        gradient.neg_()
        optimizer.step(context_id)
    return weight


@needs("streams.lead_default:hold_stream")
@leads
def test_a_step_on_this_ranks_parameter_comes_after_a_change_to_its_gradient():
    with on():
        weight = stepped_weight()
    assert holds(weight, SMALL)


@needs("internal.call_each:follow_default")
@leads
def test_and_before_the_callers_next_work():
    with on():
        assert holds(stepped_weight(), SMALL)


@leads
def test_a_local_pass_on_a_side_stream_stays_out_of_a_step():
    weight = torch.zeros(SMALL, device=GPU).requires_grad_()
    optimizer = DistributedOptimizer(Watched, [mpirpc.RRef(weight)], lr=1.0)
    Watched.has_begun = threading.Event()

    def local_pass():
        with on() as stream:
            stream.wait_stream(default)
            loss = (weight * 7).sum()
            has_loss.set()
            assert Watched.has_begun.wait(30)
            loss.backward()
            stream.synchronize()

    default, has_loss = torch.accelerator.current_stream(GPU), threading.Event()
    with autograd.context() as context_id, futures.ThreadPoolExecutor(1) as pool:
        autograd.backward(context_id, [weighted_sum(weight)])
        Watched.local_pass = pool.submit(local_pass)
        assert has_loss.wait(30)
        optimizer.step(context_id)
    Watched.local_pass.result()
    assert holds(-weight, SMALL) and weight.grad.tolist() == [7] * SMALL


@leads
def test_a_weight_of_an_optimizer_can_be_swapped_and_is_freed_with_it():
    weight = torch.zeros(SMALL, device=GPU).requires_grad_()
    guard = Guard([weight])
    torch.utils.swap_tensors(weight, torch.ones(SMALL, device=GPU).requires_grad_())
    (weight * 7).sum().backward()
    assert weight.grad.tolist() == [7] * SMALL

    other = torch.zeros(SMALL, device=GPU).requires_grad_()
    guard, held = Guard([other]), weakref.ref(other)
    del guard, other
    assert held() is None


class Watched(torch.optim.SGD):
    """Its step gives a local pass the time to reach `.grad`."""

    def step(self):
        self.has_begun.set()
        futures.wait([self.local_pass], 0.2)
        super().step()


def layer(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh())


@leads
def test_training_across_two_ranks_matches_the_cpu():
    batches = torch.randn(3, 5, 8, generator=torch.Generator().manual_seed(0))
    reference = torch.nn.Sequential(layer(1), layer(2))
    plain = torch.optim.SGD(reference.parameters(), lr=0.1, momentum=0.9)
    with on():
        near, far = layer(1).to(GPU), RemoteModule(f"worker1/{GPU}", layer, (2,))
        rrefs = [*map(mpirpc.RRef, near.parameters()), *far.remote_parameters()]
        optimizer = DistributedOptimizer(torch.optim.SGD, rrefs, lr=0.1, momentum=0.9)
        for batch in batches:
            with autograd.context() as context_id:
                loss = far(Late.apply(near(batch.to(GPU)))).square().sum()
                autograd.backward(context_id, [loss])
                optimizer.clip_grad_norm_(context_id, 0.5)
                optimizer.step(context_id)
            plain.zero_grad()
            reference(batch).square().sum().backward()
            torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
            plain.step()
        for rref, expected in zip(rrefs, reference.parameters(), strict=True):
            torch.testing.assert_close(rref.to_here().detach().cpu(), expected.detach())


@pytest.mark.rpc_options()
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
@leads
def test_the_ordinary_loop_with_the_model_on_a_gpu_and_its_data_on_the_cpu(kind):
    batches = torch.randn(3, 5, 8, generator=torch.Generator().manual_seed(0))
    models = [
        torch.nn.Sequential(layer(1), layer(2)),
        torch.nn.Sequential(*(RemoteModule(f"worker1/{GPU}", layer, (seed,)) for seed in (1, 2))),
    ]
    for model in models:
        optimizer = kind(model.parameters(), lr=0.1)
        for batch in batches:
            optimizer.zero_grad()
            model(batch).square().sum().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
    with torch.no_grad():
        torch.testing.assert_close(*(model(batches[0]) for model in models))


def leave_the_handlers_device():
    streams.handler_device = 0


def ones():
    return torch.ones(4, device=GPU, requires_grad=True)


def total(rref):
    return rref.local_value().sum()


@pytest.mark.skipif(GPU.index == 0, reason="it needs two GPUs")
@leads
def test_adam_steps_on_its_parameters_gpu_whichever_device_is_current():
    mpirpc.rpc_sync(1, leave_the_handlers_device)
    rref = mpirpc.remote(1, ones)
    optimizer = DistributedOptimizer(torch.optim.Adam, [rref], lr=0.5)
    with autograd.context() as context_id:
        autograd.backward(context_id, [mpirpc.rpc_sync(1, total, (rref,))])
        optimizer.step(context_id)
    assert rref.to_here().tolist() == pytest.approx([0.5] * 4)
