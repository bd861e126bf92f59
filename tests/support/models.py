"""One model, built in this process or spread over ranks. The local one gives the answers."""

import functools

import torch
from torch import nn

import mpirpc
import mpirpc.autograd as dist_autograd
from mpirpc.nn import RemoteModule
from mpirpc.optim import DistributedOptimizer

INPUT = torch.arange(20, dtype=torch.float64).reshape(5, 4).cos()


def driver(test):
    """Run a test on rank 0 alone. The others serve."""

    @functools.wraps(test)
    def on_rank_0(*args, **kwargs):
        if mpirpc.get_worker_info().id == 0:
            test(*args, **kwargs)

    return on_rank_0


def seeded(module, seed):
    random = torch.Generator().manual_seed(seed)
    for parameter in module.double().parameters():
        nn.init.normal_(parameter, generator=random)
    return module


def linear(seed, bias=True):
    return seeded(nn.Linear(4, 4, bias=bias), seed)


def normed(seed):
    return seeded(nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4)), seed)


def pair(make=linear, seed=0):
    """Four local layers, and the same on rank 1, here, on the last rank, and on this one by RPC."""
    ranks = [1, None, len(mpirpc.workers()) - 1, 0]
    spread = [
        make(seed + n) if rank is None else RemoteModule(f"rank:{rank}/cpu", make, (seed + n,))
        for n, rank in enumerate(ranks)
    ]
    return nn.Sequential(*(make(seed + n) for n in range(len(ranks)))), nn.Sequential(*spread)


def rrefs(*layers):
    found = []
    for layer in layers:
        is_remote = isinstance(layer, RemoteModule)
        found += layer.remote_parameters() if is_remote else map(mpirpc.RRef, layer.parameters())
    return found


def loss_of(model):
    return (model(INPUT).tanh() - INPUT).square().mean()


def step(model, optimizer):
    if isinstance(optimizer, DistributedOptimizer):
        with dist_autograd.context() as context:
            dist_autograd.backward(context, [loss_of(model)])
            optimizer.step(context)
    else:
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()


def assert_same_state(actual, expected):
    assert list(actual.state_dict()) == list(expected.state_dict())
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())
