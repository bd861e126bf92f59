"""A sparse embedding table on a server, under dense layers that two trainers share by DDP."""

import torch
import torch.distributed as dist
import torch.distributed.autograd as dist_autograd
import torch.distributed.rpc as rpc
import torch.multiprocessing as mp
from torch import nn
from torch.distributed.nn import RemoteModule
from torch.distributed.optim import DistributedOptimizer
from torch.distributed.rpc import RRef

ROWS, WIDTH = 40, 4


def make_table():
    torch.manual_seed(0)
    return nn.EmbeddingBag(ROWS, WIDTH, mode="sum", sparse=True)


class Hybrid(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.table = table
        self.dense = nn.parallel.DistributedDataParallel(nn.Linear(WIDTH, 3))

    def forward(self, indices, offsets):
        return self.dense(self.table.forward(indices, offsets))


def train(table, rank):
    torch.manual_seed(rank + 1)
    model = Hybrid(table)
    parameters = model.table.remote_parameters() + [RRef(p) for p in model.dense.parameters()]
    optimizer = DistributedOptimizer(torch.optim.SGD, parameters, lr=0.1)
    losses = []
    for _ in range(5):
        indices, labels = torch.randint(ROWS, (12,)), torch.randint(3, (4,))
        with dist_autograd.context() as context_id:
            loss = nn.functional.cross_entropy(model(indices, torch.arange(0, 12, 3)), labels)
            dist_autograd.backward(context_id, [loss])
            for turn in range(2):  # in a fixed order, so that the numbers can be compared
                dist.barrier()
                if turn == rank:
                    optimizer.step(context_id)
            dist.barrier()
        losses.append(loss.item())
    return losses, dict(model.dense.state_dict())


def run(rank, output):
    if rank < 2:
        dist.init_process_group(
            "gloo", init_method=f"file://{output}.store", rank=rank, world_size=2
        )
    rpc.init_rpc(["trainer0", "trainer1", "master", "server"][rank], rank=rank, world_size=4)
    if rank == 2:
        table = RemoteModule("server", make_table)
        calls = [rpc.rpc_async(f"trainer{at}", train, args=(table, at)) for at in range(2)]
        trained = [call.wait() for call in calls]
        torch.save([trained, table.remote_parameters()[0].to_here().detach()], output)
    rpc.shutdown()


def main(output):
    mp.spawn(run, args=(output,), nprocs=4, join=True)
