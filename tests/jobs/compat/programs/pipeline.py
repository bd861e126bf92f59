"""Two stages on two workers. Micro-batches go from one to the next as RRefs."""

import torch
import torch.distributed.autograd as dist_autograd
import torch.multiprocessing as mp
from torch import nn
from torch.distributed import rpc
from torch.distributed.optim import DistributedOptimizer


class Stage(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        torch.manual_seed(inputs)
        self.layers = nn.Sequential(nn.Linear(inputs, 16), nn.ReLU(), nn.Linear(16, outputs))
        self.double()

    def forward(self, batch_rref):
        return self.layers(batch_rref.to_here())

    def parameter_rrefs(self):
        return [rpc.RRef(parameter) for parameter in self.parameters()]


def drive(output):
    first = rpc.remote("worker1", Stage, args=(10, 8))
    second = rpc.remote("worker2", Stage, kwargs={"inputs": 8, "outputs": 1})
    parameters = [
        p for stage in (first, second) for p in stage.remote().parameter_rrefs().to_here()
    ]
    optimizer = DistributedOptimizer(torch.optim.Adam, parameters, lr=0.01)
    torch.manual_seed(0)
    losses = []
    for _ in range(5):
        batch = torch.randn(24, 10, dtype=torch.float64)
        with dist_autograd.context() as context_id:
            halfway = [first.remote().forward(rpc.RRef(part)) for part in batch.split(6)]
            ends = [second.rpc_async().forward(part) for part in halfway]
            predicted = torch.cat(torch.futures.wait_all(ends))
            loss = nn.functional.mse_loss(predicted, batch.sum(1, keepdim=True))
            dist_autograd.backward(context_id, [loss])
            optimizer.step(context_id)
        losses.append(loss.item())
    torch.save([losses, [parameter.to_here().detach() for parameter in parameters]], output)


def run(rank, world_size, output):
    rpc.init_rpc(f"worker{rank}" if rank else "master", rank=rank, world_size=world_size)
    if rank == 0:
        drive(output)
    rpc.shutdown()


def main(output):
    mp.spawn(run, args=(3, output), nprocs=3)
