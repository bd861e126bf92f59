"""Loads and copies of a module's state, while it serves and trains."""

import threading

import pytest
import torch
from torch import nn, optim

import mpirpc
import mpirpc.autograd as dist_autograd
from mpirpc.nn import RemoteModule
from mpirpc.optim import DistributedOptimizer
from tests.support import peers
from tests.support.levels import Levels, filled, in_background, in_threads, is_level
from tests.support.models import driver

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("rpc")]


def loads_waiting(rank):
    from mpirpc._parameters import updates

    return mpirpc.rpc_sync(rank, lambda: len(updates._loads))


@driver
def test_no_forward_sees_a_mix_and_no_stream_of_forwards_holds_a_load_off():
    module = RemoteModule("worker1/cpu", Levels)

    def serve():
        with torch.no_grad():
            assert is_level(module())

    with in_threads(serve, serve, serve):
        for value in range(1, 20):
            module.load_state_dict(filled(value))
            assert is_level(module(), value)


@driver
def test_no_state_dict_is_a_mix_while_an_optimizer_steps():
    module = RemoteModule("worker1/cpu", Levels)
    optimizer = DistributedOptimizer(optim.SGD, module.remote_parameters(), lr=1)

    def train():
        with dist_autograd.context() as context:
            dist_autograd.backward(context, [-sum(part.sum() for part in module())])
            optimizer.step(context)

    seen = set()
    with in_threads(train):
        while len(seen) < 15:
            state = list(module.state_dict().values())
            assert is_level(state)
            seen.add(state[0][0].item())


@driver
def test_a_load_waits_for_forwards_of_its_own_weights_only():
    module, unrelated = (RemoteModule("worker1/cpu", Levels) for _ in range(2))
    rref = module.get_module_rref()
    parent = RemoteModule("worker1/cpu", lambda: nn.Sequential(rref.local_value()))
    with peers.held_on(1) as pause:
        forward = module.forward_async(pause)
        mpirpc.rpc_sync(1, peers.hold, (f"{pause} reached",))
        unrelated.load_state_dict(filled(3))
        load = in_background(parent.load_state_dict, filled(5, "0."))
        peers.eventually(lambda: loads_waiting(1))
        assert is_level(unrelated(), 3) and not load.done()
    load.result()
    assert is_level(forward.wait(), 0) and is_level(module(), 5)


class Batching(Levels):
    """Each forward waits for another."""

    def __init__(self):
        super().__init__()
        self.barrier = threading.Barrier(2)

    def forward(self):
        self.barrier.wait(peers.PATIENCE)
        return super().forward()


class Recursive(Levels):
    def forward(self, itself=None, pause=None):
        own = super().forward(pause)
        return own if itself is None else own + itself()


@driver
def test_a_forward_that_needs_a_later_one_is_not_stuck_behind_a_load():
    module = RemoteModule("worker1/cpu", Batching)
    rref, first = module.get_module_rref(), module.forward_async()
    peers.eventually(lambda: mpirpc.rpc_sync(1, lambda: rref.local_value().barrier.n_waiting))
    load = in_background(module.load_state_dict, filled(1))
    peers.eventually(lambda: loads_waiting(1))
    assert is_level(module() + first.wait(), 0)
    load.result()

    module = RemoteModule("worker1/cpu", Recursive)
    with peers.held_on(1) as pause:
        forward = module.forward_async(module, pause)
        mpirpc.rpc_sync(1, peers.hold, (f"{pause} reached",))
        load = in_background(module.load_state_dict, filled(1))
        peers.eventually(lambda: loads_waiting(1))
    load.result()
    assert is_level(forward.wait(), 0) and is_level(module(), 1)


class Stages(nn.Module):
    def __init__(self):
        super().__init__()
        self.here, self.there = Levels(), RemoteModule("worker0/cpu", Levels)

    def forward(self):
        return self.here() + self.there()


@driver
def test_a_load_covers_the_remote_modules_inside_a_remote_module():
    module = RemoteModule("worker1/cpu", Stages)

    def serve():
        assert is_level(module()) and is_level(list(module.state_dict().values()))

    with in_threads(serve, serve):
        for value in range(1, 6):
            module.load_state_dict(filled(value, "here.") | filled(value, "there."))
    result = module.load_state_dict(filled(7, "here.") | {"there.x": 1}, strict=False)
    assert result == (list(filled(0, "there.")), ["there.x"])


class Reloading(Levels):
    def forward(self, itself=None):
        return super().forward() if itself is None else itself.load_state_dict(filled(1))


@pytest.mark.rpc_options(rpc_timeout=1)
@driver
def test_a_load_that_fails_or_cannot_start_leaves_the_module_serving():
    rref = mpirpc.remote(1, Reloading, timeout=peers.PATIENCE)
    rref.rpc_sync(peers.PATIENCE).forward()
    module = RemoteModule.init_from_module_rref("worker1", rref)
    with pytest.raises(RuntimeError, match="size mismatch"):
        module.load_state_dict({key: torch.ones(1) for key in filled(0)})
    with pytest.raises(mpirpc.DeadlineError):
        module(module)
    peers.eventually(lambda: not loads_waiting(1))
    assert is_level(module())


@driver
def test_any_callable_can_be_served():
    module = RemoteModule.init_from_module_rref("worker1", mpirpc.remote(1, lambda: torch.neg))
    assert module(torch.ones(1)) == -1
