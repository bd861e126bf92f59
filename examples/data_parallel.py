"""Train one model with DDP and with FSDP2 over MPI, and compare both with a single process.

mpiexec -n 2 python examples/data_parallel.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import mpirpc.distributed  # noqa: F401  (adds the "mpi" backend)

STEPS = 20


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1))


def train(model, inputs, targets):
    """Returns the loss of each step."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = (model(inputs) - targets).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def main():
    dist.init_process_group("mpi")  # no address, port or rank
    rank, size = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(1)
    inputs = torch.randn(32 * size, 16)
    targets = inputs[:, :4].sum(dim=1, keepdim=True)
    expected = train(make_model(), inputs, targets)

    sharded, mesh = make_model(), init_device_mesh("cpu", (size,))
    for module in (sharded[0], sharded[2], sharded):
        fully_shard(module, mesh=mesh)

    for name, model in [("DDP", DistributedDataParallel(make_model())), ("FSDP2", sharded)]:
        losses = train(model, inputs.chunk(size)[rank], targets.chunk(size)[rank])
        dist.all_reduce(losses, dist.ReduceOp.AVG)
        torch.testing.assert_close(losses, expected)
        if rank == 0:
            print(f"{name}: loss {losses[0]:.3f} to {losses[-1]:.3f}, as in one process")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
