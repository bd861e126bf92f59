"""Parameter servers: a table that is cut over several, and dense weights on the first.

    mpiexec -n 4 python examples/parameter_server.py

The first half of the ranks serve, and the second half train. The table is a RemoteEmbeddingBag,
which gets sparse gradients. The dense gradients are averaged, and a trainer's call gets its answer
when the last one of the round is in: `async_execution` lets any number of them wait without a
thread each. The result is checked against one process's.
"""

import threading

import torch

import mpirpc
import mpirpc.autograd as dist_autograd
from mpirpc.nn import RemoteEmbeddingBag
from mpirpc.optim import DistributedOptimizer

ROWS, WIDTH, ROUNDS, LEARNING_RATE = 200, 8, 50, 0.3


class Server:
    def __init__(self, trainers):
        self.weights = torch.zeros(WIDTH, dtype=torch.float64)
        self.trainers = trainers
        self.gradients = []
        self.updated = torch.futures.Future()
        self.lock = threading.Lock()

    def pull(self):
        return self.weights

    @mpirpc.functions.async_execution
    def push(self, gradient):
        with self.lock:
            self.gradients.append(gradient)
            updated = self.updated
            if len(self.gradients) == self.trainers:
                # A new tensor, since an answer may still be on its way out of the old one.
                self.weights = self.weights - LEARNING_RATE * torch.stack(self.gradients).mean(0)
                self.gradients, self.updated = [], torch.futures.Future()
                updated.set_result(None)
        return updated


def loss_of(table, weights, trainer):
    ids = torch.randint(ROWS, (16, 4), generator=torch.Generator().manual_seed(trainer))
    return (table(ids) @ weights - ids.double().mean(1) / ROWS).square().mean()


def train_one_round(server, table, optimizer):
    weights = server.rpc_sync().pull().detach().requires_grad_()
    with dist_autograd.context() as context:
        loss = loss_of(table, weights, mpirpc.get_worker_info().id)
        dist_autograd.backward(context, [loss])
        server.rpc_sync().push(dist_autograd.get_gradients(context)[weights])
        optimizer.step(context)  # after the push, so every trainer has read the same rows
    return loss.item()


def train_in_one_process(table, trainers):
    weights = torch.zeros(WIDTH, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.SGD([table.weight, weights], lr=LEARNING_RATE)
    for _ in range(ROUNDS):
        optimizer.zero_grad()
        torch.stack([loss_of(table, weights, trainer.id) for trainer in trainers]).mean().backward()
        optimizer.step()
    return table.weight, weights


def main():
    with mpirpc.init_rpc() as me:
        if me.id != 0:
            return
        half = (len(mpirpc.workers()) + 1) // 2
        servers, trainers = mpirpc.workers()[:half], mpirpc.workers()[-half:]
        server = Server(len(trainers))
        table = RemoteEmbeddingBag(servers, ROWS, WIDTH, sparse=True, dtype=torch.float64)
        optimizer = DistributedOptimizer(
            torch.optim.SGD, table.remote_parameters(), lr=LEARNING_RATE / len(trainers)
        )
        local = torch.nn.EmbeddingBag.from_pretrained(table.state_dict()["weight"], freeze=False)

        arguments = (mpirpc.RRef(server), table, optimizer)
        losses = [
            sum(mpirpc.rpc_all(train_one_round, arguments, workers=trainers)) / len(trainers)
            for _ in range(ROUNDS)
        ]
        trained = table.state_dict()["weight"], server.weights

    torch.testing.assert_close(trained, train_in_one_process(local, trainers))
    print(
        f"{len(trainers)} trainer(s) match one process, with a table on {len(servers)} server(s); "
        f"the loss fell from {losses[0]:.3f} to {losses[-1]:.3f}"
    )


if __name__ == "__main__":
    main()
