"""Steps on a module that serves forwards meanwhile."""

import pytest
import torch
from torch import nn, optim

import mpirpc
import mpirpc.autograd as dist_autograd
from mpirpc._parameters import updates
from mpirpc.nn import RemoteModule
from mpirpc.optim import DistributedOptimizer
from tests.support import peers
from tests.support.levels import Levels, in_background, in_threads, is_level
from tests.support.models import driver

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("rpc")]


def add_one(module, optimizer, has_context=True):
    if has_context:
        with dist_autograd.context() as context:
            dist_autograd.backward(context, [-sum(part.sum() for part in module())])
            optimizer.step(context)
    else:
        optimizer.zero_grad()
        (-sum(part.sum() for part in module())).backward()
        optimizer.step()


def is_step_waiting():
    return bool(updates._waiting)


def served(**options):
    module = RemoteModule("worker1/cpu", Levels)
    return module, DistributedOptimizer(optim.SGD, module.remote_parameters(), lr=1, **options)


@pytest.mark.parametrize("has_context", [True, False])
@pytest.mark.parametrize("concurrent", [False, True])
@driver
def test_a_step_waits_for_the_forwards_of_its_own_parameters(has_context, concurrent):
    module, optimizer = served(concurrent=concurrent)
    with peers.held_on(1) as pause:
        with torch.no_grad():
            forward = module.forward_async(pause)
        mpirpc.rpc_sync(1, peers.hold, (f"{pause} reached",))
        add_one(*served())
        step = in_background(add_one, module, optimizer, has_context)
        peers.eventually(lambda: mpirpc.rpc_sync(1, is_step_waiting))
    step.result()
    assert is_level(forward.wait(), 0) and is_level(module(), 1)


@driver
def test_a_concurrent_step_does_not_wait_for_a_forward_in_a_context():
    module, optimizer = served(concurrent=True)
    with dist_autograd.context():
        with peers.held_on(1) as pause:
            forward = module.forward_async(pause)
            mpirpc.rpc_sync(1, peers.hold, (f"{pause} reached",))
            in_background(add_one, module, optimizer).result()
        assert is_level(forward.wait(), 0)


class Failing(optim.SGD):
    def step(self):
        raise ArithmeticError


@driver
def test_forwards_steps_failures_and_copies_go_on_side_by_side():
    module, optimizer = served()
    parent = nn.Sequential(module, RemoteModule("worker0", Levels))  # its copy pauses the steps

    def serve():
        with torch.no_grad():
            assert is_level(module())

    with in_threads(serve, serve, parent.state_dict):
        for _ in range(10):
            add_one(module, optimizer)
    with pytest.raises(ArithmeticError):
        add_one(module, DistributedOptimizer(Failing, module.remote_parameters()))
    assert is_level(module(), 10)


class Learning(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))

    def forward(self):
        (-self.weight).backward()
        DistributedOptimizer(optim.SGD, self.parameters(), lr=1).step()
        return self.weight.item()


@driver
def test_a_forward_may_step_its_own_module():
    assert RemoteModule("worker1", Learning)() == 1
