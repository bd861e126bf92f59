"""A parameter server that averages its trainers' gradients, and answers them all at once.

    mpiexec -n 4 python examples/parameter_server.py

A trainer's call gets its answer when the last gradient of the round is in. `async_execution` lets
any number of them wait without a thread each. The result is checked against one process's.
"""

import threading

import torch

import mpirpc

FEATURES, ROUNDS, LEARNING_RATE = 8, 50, 0.1
TRUTH = torch.arange(FEATURES, dtype=torch.float64)


class Server:
    def __init__(self, trainers):
        self.weights = torch.zeros_like(TRUTH)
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
                updated.set_result(self.weights)
        return updated


def inputs_of(trainer):
    random = torch.Generator().manual_seed(trainer)
    return torch.randn(64, FEATURES, dtype=torch.float64, generator=random)


def gradient_of(weights, inputs):
    weights = weights.detach().requires_grad_()
    return torch.autograd.grad((inputs @ (weights - TRUTH)).square().mean(), weights)[0]


def train(server):
    inputs = inputs_of(mpirpc.get_worker_info().id)
    weights = server.rpc_sync().pull()
    for _ in range(ROUNDS):
        weights = server.rpc_sync().push(gradient_of(weights, inputs))


def main():
    with mpirpc.init_rpc() as me:
        if me.id != 0:
            return
        trainers = mpirpc.workers()[1:] or [me]
        server = Server(len(trainers))
        mpirpc.rpc_all(train, args=(mpirpc.RRef(server),), workers=trainers)

    inputs = torch.cat([inputs_of(trainer.id) for trainer in trainers])
    expected = torch.zeros_like(TRUTH)
    for _ in range(ROUNDS):
        expected -= LEARNING_RATE * gradient_of(expected, inputs)
    torch.testing.assert_close(server.weights, expected)
    error = (server.weights - TRUTH).abs().max()
    print(f"{len(trainers)} trainer(s) match one process, within {error:.3f} of the truth")


if __name__ == "__main__":
    main()
