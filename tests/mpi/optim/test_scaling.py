"""Loss scaling. torch's GradScaler on the same model in one process gives the answers."""

import contextlib

import pytest
import torch
from torch import nn, optim

import mpirpc.autograd as dist_autograd
from mpirpc.nn import RemoteModule
from mpirpc.optim import DistributedOptimizer, GradScaler
from tests.support.models import INPUT, assert_same_state, driver, linear, pair, rrefs, seeded

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("rpc")]

SETTINGS = {"init_scale": 256.0, "growth_interval": 2}
# The second step overflows in the first layer alone, and the fifth in the third.
OVERFLOWS = {1: (0, torch.inf), 4: (2, torch.nan)}


class Overflowing(nn.Module):
    """Its own gradient is multiplied by `factor`, but not what it passes back."""

    def __init__(self, seed):
        super().__init__()
        self.layer = linear(seed).float()

    def forward(self, x, factor):
        weight = self.layer.weight.clone()
        weight.register_hook(lambda gradient: gradient * factor)
        return nn.functional.linear(x, weight, self.layer.bias).tanh()


def loss_of(model, step):
    x, (where, factor) = INPUT.float(), OVERFLOWS.get(step, (None, 1.0))
    with torch.autocast("cpu", torch.float16):
        for at, layer in enumerate(model):
            x = layer(x, factor if at == where else 1.0)
    return (x - INPUT.float()).square().mean()


@pytest.mark.filterwarnings("ignore:GradScaler is going to stop passing itself")
@pytest.mark.parametrize("kind", [GradScaler, torch.amp.GradScaler])
@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize("has_context", [False, True])
@driver
def test_an_overflow_on_one_owner_skips_the_step_on_all(kind, clips, has_context):
    local, spread = pair(Overflowing)
    local_optimizer = optim.SGD(local.parameters(), lr=0.1, momentum=0.9)
    optimizer = DistributedOptimizer(optim.SGD, rrefs(*spread), lr=0.1, momentum=0.9)
    local_scaler, scaler = torch.amp.GradScaler("cpu", **SETTINGS), kind("cpu", **SETTINGS)
    scales = []
    for step in range(6):
        local_optimizer.zero_grad()
        local_scaler.scale(loss_of(local, step)).backward()
        if clips:
            local_scaler.unscale_(local_optimizer)
            nn.utils.clip_grad_norm_(local.parameters(), 0.1)
        local_scaler.step(local_optimizer)
        local_scaler.update()
        optimizer.zero_grad()
        with dist_autograd.context() if has_context else contextlib.nullcontext() as context:
            loss = scaler.scale(loss_of(spread, step))
            if has_context:
                dist_autograd.backward(context, [loss])
            else:
                loss.backward()
            if clips:
                scaler.unscale_(optimizer)
                optimizer.clip_grad_norm_(context, 0.1)
            scaler.step(optimizer, context)
        scaler.update()
        scales.append(scaler.get_scale())
        assert scaler.state_dict() == local_scaler.state_dict()
        assert_same_state(spread, local)
    assert scales == [256, 128, 128, 256, 128, 128]


@pytest.mark.parametrize("enabled", [True, False])
@driver
def test_sparse_gradients_are_unscaled_and_checked(enabled):
    def table():
        return seeded(nn.Embedding(9, 4, sparse=True), 0).float()

    local, remote, rows = table(), RemoteModule("worker1/cpu", table), torch.tensor([1, 5, 5])
    optimizer = DistributedOptimizer(optim.SGD, remote.remote_parameters(), lr=0.1)
    scaler = GradScaler(enabled=enabled)
    for factor in [torch.inf, 1][not enabled :]:
        with dist_autograd.context() as context:
            dist_autograd.backward(context, [scaler.scale(remote(rows).square().sum() * factor)])
            scaler.step(optimizer, context)
        scaler.update()
    local(rows).square().sum().backward()
    optim.SGD(local.parameters(), lr=0.1).step()
    assert_same_state(remote, local)


@driver
def test_misuse_names_the_cause():
    module, scaler = RemoteModule("worker1/cpu", lambda: linear(0).half()), GradScaler()
    optimizer = DistributedOptimizer(optim.SGD, module.remote_parameters())
    with dist_autograd.context() as context:
        dist_autograd.backward(context, [scaler.scale(module(INPUT.half()).float().mean())])
        with pytest.raises(ValueError, match="unscale FP16 gradients"):
            scaler.step(optimizer, context)
    with dist_autograd.context() as context:
        dist_autograd.backward(context, [scaler.scale(module(INPUT.half()).float().mean())])
    with pytest.raises(RuntimeError, match="went to an autograd context"):
        scaler.unscale_(optimizer)
    other = GradScaler()
    other.scale(torch.ones(()))
    other.unscale_(optimizer)
    with dist_autograd.context() as context:
        with pytest.raises(RuntimeError, match="same context id"):
            other.step(optimizer, context)
        scaler.unscale_(optimizer, context)
        with pytest.raises(RuntimeError, match="already been called"):
            scaler.unscale_(optimizer)
        scaler.step(optimizer, context)
        with pytest.raises(RuntimeError, match="no update"):
            scaler.step(optimizer, context)
