"""One contender's turn at training a table on two servers. Rank 0 writes the samples to a file.

    mpiexec -n 3 python benchmarks/embedding_job.py {mpirpc,torch,torch-distinct} FILE

`torch` routes each id by hand on torch RPC. `torch-distinct` also sends each distinct id only once.
"""

import argparse
import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import mpirpc
from mpirpc.cli.bench import workloads
from mpirpc.cli.bench.timing import sample_for

SERVERS = ["worker1", "worker2"]
ROWS, WIDTH, IDS, BAG = 1_000_000, 64, 4096, 16
SECONDS = 1.0


class ByHand(torch.nn.Module):
    """A RemoteModule for each server's rows, called at the same time."""

    def __init__(self, api: workloads.Api, distinct: bool) -> None:
        super().__init__()
        self.rows, self.distinct = ROWS // len(SERVERS), distinct
        recipe = (torch.nn.Embedding, (self.rows, WIDTH), {"sparse": True})
        self.shards = [api.remote_module(f"{name}/cpu", *recipe) for name in SERVERS]

    def remote_parameters(self) -> list[Any]:
        return [rref for shard in self.shards for rref in shard.remote_parameters()]

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        if self.distinct:
            wanted, positions = ids.flatten().unique(return_inverse=True)
        else:
            order = (ids.flatten() // self.rows).argsort()
            wanted, positions = ids.flatten()[order], order.argsort()
        counts = (wanted // self.rows).bincount(minlength=len(SERVERS)).tolist()
        calls = [
            shard.forward_async(own % self.rows)
            for shard, own in zip(self.shards, wanted.split(counts), strict=True)
        ]
        rows = torch.cat([call.wait() for call in calls])
        return rows.index_select(0, positions).view(*ids.shape, WIDTH)


def batches(draw: Callable[[], np.ndarray]) -> "itertools.cycle[torch.Tensor]":
    return itertools.cycle([torch.from_numpy(draw()).view(-1, BAG) for _ in range(64)])


def measure(api: workloads.Api, table: Any) -> dict[str, list[float]]:
    optimizer = api.optimizer(torch.optim.SGD, table.remote_parameters(), lr=0.01)
    random = np.random.default_rng(0)
    row_of = random.permutation(ROWS)  # so that the popular ids are on both servers
    kinds = {
        "uniform": batches(lambda: random.integers(ROWS, size=IDS)),
        "skewed": batches(lambda: row_of[(random.zipf(1.2, IDS) - 1) % ROWS]),
    }

    def step(ids: torch.Tensor) -> None:
        with api.autograd.context() as context:
            api.autograd.backward(context, [table(ids).sum(1).square().mean()])
            optimizer.step(context)

    return {
        f"a step with {IDS:,} {kind} ids": sample_for(lambda ids=ids: step(next(ids)), SECONDS)
        for kind, ids in kinds.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contender", choices=("mpirpc", "torch", "torch-distinct"))
    parser.add_argument("file", type=Path)
    options = parser.parse_args()
    if options.contender == "mpirpc":
        with mpirpc.init_rpc() as me:
            if me.id == 0:
                table = mpirpc.nn.RemoteEmbedding(SERVERS, ROWS, WIDTH, sparse=True)
                options.file.write_text(json.dumps(measure(workloads.own_api(), table)))
    else:
        import torch_rpc

        with torch_rpc.init_rpc() as me:
            if me.id == 0:
                by_hand = ByHand(torch_rpc.API, options.contender == "torch-distinct")
                options.file.write_text(json.dumps(measure(torch_rpc.API, by_hand)))


if __name__ == "__main__":
    main()
