"""One embedding table, in this process and spread over ranks."""

import torch
from torch import nn

import mpirpc.autograd as dist_autograd
from mpirpc.nn import RemoteEmbedding, RemoteEmbeddingBag
from mpirpc.optim import DistributedOptimizer
from tests.support import peers

ROWS, WIDTH = 11, 4
# Repeats and both ends; rows of the first owner alone; no row at all; and rows of the last alone.
BATCHES = [
    torch.tensor([[10, 0, 5], [5, 5, 3], [4, 8, 10]]),
    torch.tensor([[1, 2], [2, 0]]),
    torch.zeros(0, 2, dtype=torch.int64),
    torch.tensor([[10, 9, 9]]),
]


def servers():
    return [1, 0, peers.size() - 1]


def tables(kind, workers=None, seed=0, **settings):
    random = torch.Generator().manual_seed(seed)
    weight = torch.randn(ROWS, WIDTH, dtype=torch.float64, generator=random)
    remote = RemoteEmbedding if kind is nn.Embedding else RemoteEmbeddingBag
    return (
        kind.from_pretrained(weight.clone(), freeze=False, **settings),
        remote.from_pretrained(workers or servers(), weight, freeze=False, **settings),
    )


def train(model, optimizer, call):
    """One step on a loss of `call(model)`, which is returned."""
    if isinstance(optimizer, DistributedOptimizer):
        with dist_autograd.context() as context:
            output = call(model)
            dist_autograd.backward(context, [output.sin().sum()])
            optimizer.step(context)
    else:
        optimizer.zero_grad()
        output = call(model)
        output.sin().sum().backward()
        optimizer.step()
    return output.detach()
