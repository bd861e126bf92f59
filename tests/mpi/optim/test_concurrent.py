"""`concurrent=True`. In the one process that gives the answers, each trainer works on a copy."""

import contextlib
import copy
import itertools
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import mpirpc
import mpirpc.autograd as dist_autograd
from mpirpc.nn import RemoteModule
from mpirpc.optim import DistributedOptimizer
from tests.support import peers
from tests.support.models import INPUT, assert_same_state, driver, linear, seeded, step

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("rpc")]


class Trainer:
    """A thread with an open context, which does one thing at a time when it is told to."""

    def __init__(self):
        self._thread, self._context = ThreadPoolExecutor(1), dist_autograd.context()

    def __enter__(self):
        self.context = self(self._context.__enter__)
        return self

    def __exit__(self, *_):
        self(self._context.__exit__)
        self._thread.shutdown()

    def __call__(self, function, *args):
        return self._thread.submit(function, *args).result()

    def backward(self, loss):
        self(dist_autograd.backward, self.context, [loss])


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight.T, x.T @ gradient


class Mixed(nn.Module):
    """Uses its weights in the ways that real models do."""

    def __init__(self):
        super().__init__()
        self.first, self.tied, self.norm = nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.tied.weight = self.first.weight
        self.recurrent = nn.LSTM(4, 4)
        self.attention = nn.TransformerEncoderLayer(4, 2, 8, dropout=0)
        self.recomputed, self.reentrant = nn.Linear(4, 4), nn.Linear(4, 4)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
        self.matrix, self.custom = (nn.Parameter(torch.empty(4, 4)) for _ in range(2))
        self.norm.track_running_stats = False

    def forward(self, x):
        x = self.attention(self.recurrent(self.norm(self.first(x)))[0])
        x = checkpoint(self.recomputed, x, use_reentrant=False).tanh()
        x = checkpoint(self.reentrant, x, use_reentrant=True).tanh()
        x = Product.apply(x @ self.matrix.T + self.matrix[0], self.custom[:]).tanh()
        return self.tied(self.normed(x)) @ self.matrix.to(x.dtype)


def mixed():
    return seeded(Mixed(), 0)


def two_layers():
    return nn.Sequential(linear(0), nn.Tanh(), linear(1))


def loss_of(model, shift=0):
    return (model(INPUT + shift).tanh() - INPUT).square().mean()


def apply_gradients(worked_on, local, optimizer):
    for source, parameter in zip(worked_on.parameters(), local.parameters(), strict=True):
        parameter.grad = source.grad
    optimizer.step()


def served(make, kind=optim.SGD, **settings):
    local, module = make(), RemoteModule("worker1/cpu", make)
    optimizer = DistributedOptimizer(kind, module.remote_parameters(), concurrent=True, **settings)
    return local, kind(local.parameters(), **settings), module, optimizer


@driver
def test_each_backward_uses_the_weights_that_its_forward_saw():
    local, local_optimizer, module, optimizer = served(mixed, lr=0.1, momentum=0.5)
    under_way = {}
    with contextlib.ExitStack() as stack:
        for number in [0, 1, 0, 2, 3, 2, 1, 3]:  # each trainer's forward, and then all the rest
            if number not in under_way:
                trainer, own = stack.enter_context(Trainer()), copy.deepcopy(local)
                loss, expected = trainer(loss_of, module, number), loss_of(own, number)
                torch.testing.assert_close(loss, expected)
                expected.backward()
                under_way[number] = trainer, own, loss
            else:
                trainer, own, loss = under_way.pop(number)
                trainer.backward(loss)
                trainer(optimizer.step, trainer.context)
                apply_gradients(own, local, local_optimizer)
                assert_same_state(module, local)


@driver
def test_a_context_keeps_its_weights_until_its_own_step():
    local, local_optimizer, module, optimizer = served(two_layers, lr=0.5)
    old = copy.deepcopy(local)
    with Trainer() as slow:
        slow(module, INPUT)
        step(module, optimizer)
        step(local, local_optimizer)
        loss = slow(loss_of, module)
        torch.testing.assert_close(loss, loss_of(old))
        for model in (module, local):
            model.load_state_dict({key: -value for key, value in old.state_dict().items()})
        slow.backward(loss)
        slow(optimizer.step, slow.context)
        loss_of(old).backward()
        apply_gradients(old, local, local_optimizer)
        torch.testing.assert_close(slow(module, INPUT), local(INPUT))


@driver
def test_writes_on_the_server_reach_the_present_weights_and_no_pinned_ones():
    def change(model):
        with torch.no_grad():
            model[0].weight.mul_(0.5)
            model[2].weight[0] = 1
            nn.init.constant_(model[0].bias, 2)
            model[2].bias.data = model[2].bias * 0 + 3

    def on_server(function):
        return mpirpc.rpc_sync(1, lambda: function(rref.local_value()) and None)

    local, local_optimizer, module, optimizer = served(two_layers, lr=0.5)
    rref, old = module.get_module_rref(), copy.deepcopy(local)
    with Trainer() as stale, Trainer() as other:
        stale(module, INPUT)
        other(module, INPUT)
        on_server(nn.Module.double)  # which sets `.data` to the same memory
        step(module, optimizer)
        step(local, local_optimizer)
        stale(on_server, change)
        change(local)
        assert_same_state(module, local)
        torch.testing.assert_close(other(module, INPUT), old(INPUT))


@driver
def test_one_trainer_trains_as_without_the_option_and_copies_nothing():
    def addresses():
        return [p.data_ptr() for p in rref.local_value().parameters()]

    local, local_optimizer, module, optimizer = served(mixed, optim.AdamW, lr=0.01, eps=1e-3)
    rref = module.get_module_rref()
    before = mpirpc.rpc_sync(1, addresses)
    for _ in range(3):
        step(module, optimizer)
        step(local, local_optimizer)
        assert mpirpc.rpc_sync(1, addresses) == before
    assert_same_state(module, local)
    fetched = module.remote_parameters()[0].to_here()
    assert type(fetched) is nn.Parameter and torch.allclose(fetched, next(local.parameters()))
    twin = RemoteModule("worker1/cpu", lambda: copy.deepcopy(rref.local_value()))
    torch.testing.assert_close(twin(INPUT), local(INPUT))


_watched = []


@driver
def test_old_weights_are_freed_when_their_context_ends():
    _, _, module, optimizer = served(two_layers, lr=0.5)
    rref = module.get_module_rref()
    mpirpc.rpc_sync(1, watch, (rref,))
    with Trainer() as slow:
        slow(module, INPUT)
        step(module, optimizer)
        assert not mpirpc.rpc_sync(1, is_freed)
    peers.eventually(lambda: mpirpc.rpc_sync(1, is_freed))


def watch(rref):
    _watched[:] = [weakref.ref(rref.local_value()[0].weight.untyped_storage())]


def is_freed():
    return _watched[0]() is None


class Counter(nn.Module):
    """While its weights are all equal, the gradient of each is -1, and otherwise it is not."""

    def __init__(self):
        super().__init__()
        self.a, self.b = (nn.Parameter(torch.ones(64, dtype=torch.float64)) for _ in range(2))

    def forward(self):
        return -(self.a * self.b / self.a.detach()).sum()


def count(module, steps):
    optimizer = DistributedOptimizer(optim.SGD, module.remote_parameters(), lr=1, concurrent=True)
    for _ in range(steps):
        with dist_autograd.context() as context:
            dist_autograd.backward(context, [module()])
            optimizer.step(context)


@driver
def test_trainers_on_every_rank_lose_no_step():
    module, workers = RemoteModule("worker1/cpu", Counter), mpirpc.workers() * 2
    count(module, 0)
    mpirpc.rpc_all(count, (module, 20), workers=workers)
    for weight in module.state_dict().values():
        torch.testing.assert_close(weight, torch.full_like(weight, 1 + 20 * len(workers)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@driver
def test_what_cannot_keep_its_weights_raises():
    def scripted():
        return torch.jit.script(two_layers())

    class Marked(nn.Parameter):
        pass

    class Custom(nn.Linear):
        def forward(self, x):
            return Product.apply(x, self.weight)

    for make in (scripted, lambda: Custom(4, 4).double()):
        module = RemoteModule("worker1/cpu", make)
        optimizer = DistributedOptimizer(optim.SGD, module.remote_parameters(), concurrent=True)
        with Trainer() as slow:
            loss = slow(loss_of, module)
            step(module, optimizer)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                slow.backward(loss)
    with pytest.raises(TypeError, match="concurrent=True needs .*Marked"):
        DistributedOptimizer(optim.SGD, [mpirpc.RRef(Marked(INPUT))], concurrent=True)


@pytest.mark.parametrize("concurrent", [False, True])
def test_a_local_backward_pass_never_leaks_into_a_step(rpc, concurrent):
    weight, stop = torch.nn.Parameter(torch.zeros(1)), threading.Event()
    optimizer = DistributedOptimizer(
        torch.optim.SGD, [rpc.RRef(weight)], lr=1.0, concurrent=concurrent
    )

    def train_locally():
        for count in itertools.count(1):
            (100 * weight.sum()).backward()
            if stop.is_set():
                return count

    with ThreadPoolExecutor(1) as pool:
        local = pool.submit(train_locally)
        try:
            for _ in range(60):
                with dist_autograd.context() as context:
                    dist_autograd.backward(context, [-weight.sum()])
                    optimizer.step(context)
        finally:
            stop.set()
    assert (weight.item(), weight.grad.item()) == (60, 100 * local.result())


def tied_table(kind):
    model = seeded(nn.Sequential(kind(5, 4, max_norm=0.5), nn.Linear(4, 5)), 0)
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
@driver
def test_a_lookup_with_max_norm_writes_no_other_contexts_weights(kind):
    local, local_optimizer, module, optimizer = served(lambda: tied_table(kind), lr=0.1)
    ids = [torch.tensor([rows]) for rows in ([0, 1], [1, 2], [3, 4])]
    with Trainer() as slow, Trainer() as quick:
        losses, copies = [], []
        for trainer, rows in zip((slow, quick), ids, strict=False):
            losses.append(trainer(lambda rows: module(rows).square().sum(), rows))
            copies.append(copy.deepcopy(local))
            copies[-1](rows).square().sum().backward()
            local(rows)
        for trainer, loss, own in zip((quick, slow), losses[::-1], copies[::-1], strict=True):
            trainer.backward(loss)
            if trainer is slow:  # its own version is an old one by now
                torch.testing.assert_close(slow(module, ids[2]), own(ids[2]))
                local(ids[2])
            trainer(optimizer.step, trainer.context)
            apply_gradients(own, local, local_optimizer)
            assert_same_state(module, local)


class ThroughData(optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= parameter.grad


@pytest.mark.parametrize(("kind", "settings"), [(optim.Adam, {"fused": True}), (ThroughData, {})])
@driver
def test_without_the_option_any_optimizers_step_spoils_anothers_graph_loudly(kind, settings):
    module = RemoteModule("worker1/cpu", two_layers)
    optimizer = DistributedOptimizer(kind, module.remote_parameters(), **settings)
    with Trainer() as slow:
        loss = slow(loss_of, module)
        step(module, optimizer)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            slow.backward(loss)
