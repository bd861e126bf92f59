"""A driver saves and loads modules that others are using."""

import errno

import pytest
import torch
from torch import optim

import mpirpc
import mpirpc.autograd as dist_autograd
from mpirpc import checkpoint
from mpirpc.checkpoint._format import safetensors
from mpirpc.nn import RemoteModule
from mpirpc.optim import DistributedOptimizer
from tests.support import peers
from tests.support.levels import Levels, filled, in_background, in_threads, is_level
from tests.support.models import driver
from tests.support.ranks import async_save, load, save

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("rpc")]


def climbing():
    """Each step adds one to every weight and to its state."""
    module = RemoteModule("worker1/cpu", Levels)
    optimizer = DistributedOptimizer(Climb, module.remote_parameters(), concurrent=True)

    def train():
        with dist_autograd.context() as context:
            dist_autograd.backward(context, [sum(part.sum() for part in module())])
            optimizer.step(context)

    return {"model": module, "optim": optimizer}, train


class Climb(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter += parameter.grad
            self.state[parameter].setdefault("total", torch.zeros_like(parameter)).add_(1)


@driver
def test_a_save_holds_one_step_of_the_model_and_its_optimizer(path):
    (state, train), seen = climbing(), set()
    train()
    with in_threads(train, train):
        while len(seen) < 6:
            async_save(state, path).result() if len(seen) % 2 else save(state, path)
            saved = checkpoint.read(path)
            totals = [entry["total"] for entry in saved["optim"]["state"].values()]
            assert len(totals) == 4 and is_level([*saved["model"].values(), *totals])
            seen.add(totals[0][0].item())


@driver
def test_no_forward_sees_half_of_a_load(path):
    module = RemoteModule("worker1/cpu", Levels)
    for value in range(2):
        save(filled(value), path / str(value))

    def serve():
        assert is_level(module())

    with in_threads(serve, serve):
        for turn in range(1, 9):
            load(module, path / str(turn % 2))
            assert is_level(module(), turn % 2)


def fail_to_write_once(pause):
    write_at = safetensors.write_at

    def fail(*_):
        safetensors.write_at = write_at
        peers.signal(f"{pause} reached")
        peers.hold(pause)
        raise OSError(errno.ENOSPC, "No space")

    safetensors.write_at = fail


@driver
def test_steps_go_on_during_a_background_write_and_after_a_failed_save(path):
    state, train = climbing()
    with peers.held_on(1) as pause:
        mpirpc.rpc_sync(1, fail_to_write_once, (pause,))
        saving = async_save(state, path)
        mpirpc.rpc_sync(1, peers.hold, (f"{pause} reached",))
        train()
    assert "No space" in str(saving.exception())
    with peers.held_on(1) as pause:
        mpirpc.rpc_sync(1, fail_to_write_once, (pause,))
        saving = in_background(save, state, path)
        mpirpc.rpc_sync(1, peers.hold, (f"{pause} reached",))
        training = in_background(train)
        climbing()[1]()  # other parameters are not held
        assert is_level(state["model"](), 1) and not training.done()
    assert "No space" in str(saving.exception())
    training.result()
    assert is_level(state["model"](), 2)
