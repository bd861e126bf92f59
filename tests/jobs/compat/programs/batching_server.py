"""A parameter server that answers its trainers once all of their gradients are in."""

import threading

import torch
import torch.distributed.rpc as rpc
import torch.multiprocessing as mp
from torch import nn

TRAINERS = 3


class Server:
    def __init__(self):
        self.model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)
        self.lock = threading.Lock()
        self.gradients = {}
        self.updated = torch.futures.Future()

    def get_model(self):
        return self.model

    @staticmethod
    @rpc.functions.async_execution
    def update_and_fetch(server_rref, trainer, gradients):
        self = server_rref.local_value()
        with self.lock:
            self.gradients[trainer] = gradients
            updated = self.updated
            if len(self.gradients) == TRAINERS:
                by_trainer = [self.gradients.pop(at) for at in range(TRAINERS)]
                for parameter, *parts in zip(self.model.parameters(), *by_trainer, strict=True):
                    parameter.grad = sum(parts) / TRAINERS
                self.optimizer.step()
                self.updated = torch.futures.Future()
                updated.set_result(self.model)
        return updated


def train(server, trainer):
    data = torch.Generator().manual_seed(trainer)
    model, losses = server.rpc_sync().get_model(), []
    for _ in range(6):
        inputs = torch.randn(16, 6, generator=data)
        model.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), inputs[:, :2] - inputs[:, 2:4])
        loss.backward()
        losses.append(loss.item())
        gradients = [parameter.grad for parameter in model.parameters()]
        model = rpc.rpc_sync(server.owner(), Server.update_and_fetch, (server, trainer, gradients))
    return losses


def run(rank, output):
    options = rpc.TensorPipeRpcBackendOptions(num_worker_threads=4, rpc_timeout=120)
    name = f"trainer{rank - 1}" if rank else "server"
    rpc.init_rpc(name, rank=rank, world_size=TRAINERS + 1, rpc_backend_options=options)
    if rank == 0:
        torch.manual_seed(0)
        server = rpc.RRef(Server())
        calls = [rpc.rpc_async(f"trainer{at}", train, (server, at)) for at in range(TRAINERS)]
        losses = torch.futures.wait_all(calls)
        torch.save([losses, server.local_value().model.state_dict()], output)
    rpc.shutdown()


def main(output):
    mp.spawn(run, args=(output,), nprocs=TRAINERS + 1)
