import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

import mpirpc
import mpirpc.autograd as dist_autograd
from mpirpc.nn import RemoteModule
from mpirpc.optim import DistributedOptimizer, clip_grad_norm_
from tests.support.models import (
    INPUT,
    assert_same_state,
    driver,
    linear,
    loss_of,
    pair,
    rrefs,
    seeded,
    step,
)

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("rpc")]

# LBFGS needs a closure, and SparseAdam has a test of its own.
DENSE_OPTIMIZERS = sorted(
    {name for name in optim.__all__ if name[0].isupper()} - {"LBFGS", "Optimizer", "SparseAdam"}
)


def both(kind, *args, make=linear, seed=0, **kwargs):
    """A (model, optimizer) in this process, and the same spread over ranks."""
    local, spread = pair(make, seed)
    return (
        (local, kind(local.parameters(), *args, **kwargs)),
        (spread, DistributedOptimizer(kind, rrefs(*spread), *args, **kwargs)),
    )


def in_groups(seed=0):
    def groups(model, parameters):
        return [
            {"params": parameters(model[2]), "lr": 0.3 + seed},
            {"params": parameters(model[0]) + parameters(model[3]), "betas": (0.5, 0.6)},
            {"params": parameters(model[1])[0], "weight_decay": 0.5},
        ]

    local, spread = pair(seed=seed)
    return (
        (local, optim.AdamW(groups(local, lambda layer: list(layer.parameters())), lr=0.1)),
        (spread, DistributedOptimizer(optim.AdamW, groups(spread, rrefs), lr=0.1)),
    )


def assert_train_alike(local, spread, steps=3):
    for _ in range(steps):
        step(*local)
        step(*spread)
    assert_same_state(spread[0], local[0])


@pytest.mark.parametrize("name", DENSE_OPTIMIZERS)
@driver
def test_each_of_torchs_optimizers_trains_as_in_one_process(name):
    local, spread = both(getattr(optim, name), 0.05, make=lambda seed: linear(seed, bias=False))
    assert_train_alike(local, spread)
    assert not torch.equal(spread[0].state_dict()["0.weight"], linear(0).weight)


@driver
def test_sparse_gradients_are_clipped_and_applied():
    def table():
        return seeded(nn.Embedding(9, 4, sparse=True), 0)

    local, remote, rows = table(), RemoteModule("worker1/cpu", table), torch.tensor([1, 5, 5])
    local(rows).square().sum().backward()
    norm = local.weight.grad.to_dense().norm()
    local.weight.grad *= 0.5 / (norm + 1e-6)
    optim.SparseAdam(local.parameters(), eps=0.1).step()
    optimizer = DistributedOptimizer(optim.SparseAdam, remote.remote_parameters(), eps=0.1)
    with dist_autograd.context() as context:
        dist_autograd.backward(context, [remote(rows).square().sum()])
        torch.testing.assert_close(optimizer.clip_grad_norm_(context, 0.5), norm)
        optimizer.step(context)
    assert_same_state(remote, local)


@driver
def test_groups_keep_their_own_settings_which_may_change():
    local, spread = in_groups()
    assert_train_alike(local, spread)
    for _, optimizer in (local, spread):
        optimizer.param_groups[1]["lr"] = 0.7
    assert_train_alike(local, spread)


@driver
def test_groups_may_be_added_on_old_and_new_owners():
    local_model, model = pair()
    local = local_model, optim.AdamW(local_model[0].parameters(), lr=0.1)
    spread = model, DistributedOptimizer(optim.AdamW, rrefs(model[0]), lr=0.1)
    for layers, settings in [(slice(1, 2), {"lr": 0.3}), (slice(2, 4), {"betas": (0.5, 0.6)})]:
        assert_train_alike(local, spread, steps=2)
        local[1].add_param_group({"params": local_model[layers].parameters(), **settings})
        spread[1].add_param_group({"params": rrefs(*model[layers]), **settings})
    assert_train_alike(local, spread, steps=2)
    actual, expected = spread[1].state_dict(), local[1].state_dict()
    assert actual["param_groups"] == expected["param_groups"]
    torch.testing.assert_close(actual["state"], expected["state"])


@driver
def test_a_group_that_one_owner_refuses_is_added_on_none():
    local_model, model = pair()
    local = local_model, optim.Adam(local_model[:2].parameters())
    optimizer = DistributedOptimizer(optim.Adam, rrefs(*model[:2]))
    sent_earlier = mpirpc.rpc_sync(1, lambda: optimizer)
    with pytest.raises(ValueError, match="more than one parameter group"):
        optimizer.add_param_group({"params": rrefs(model[0], model[2], model[3])})
    with pytest.raises(TypeError, match="takes RRefs"):
        optimizer.add_param_group({"params": [model[1]]})
    assert_train_alike(local, (model, optimizer))
    local[1].add_param_group({"params": local_model[2:].parameters()})
    optimizer.add_param_group({"params": rrefs(*model[2:])})
    with pytest.raises(RuntimeError, match="has had a group added"):
        step(model, sent_earlier)
    assert_train_alike(local, (model, optimizer))


@driver
def test_one_norm_covers_a_sparse_and_a_dense_optimizer():
    def table():
        return seeded(nn.Embedding(9, 4, sparse=True), 0)

    rows, (local, spread) = torch.tensor([1, 5, 5]), pair()
    local.insert(0, seeded(nn.Embedding(9, 4), 0))
    spread.insert(0, RemoteModule("worker1/cpu", table))
    local(rows).square().sum().backward()
    expected = nn.utils.clip_grad_norm_(local.parameters(), 0.5)
    optim.SGD(local.parameters(), lr=1).step()
    sparse, dense, overlapping = (
        DistributedOptimizer(optim.SGD, rrefs(*part), lr=1)
        for part in (spread[:1], spread[1:], spread[:2])
    )
    with dist_autograd.context() as context:
        dist_autograd.backward(context, [spread(rows).square().sum()])
        with pytest.raises(TypeError, match="takes DistributedOptimizers, not SGD"):
            clip_grad_norm_(context, [sparse, optim.SGD(local.parameters())], 0.5)
        actual = clip_grad_norm_(context, [sparse, dense, overlapping], 0.5)
        sparse.step(context)
        dense.step(context)
    torch.testing.assert_close(actual, expected)
    assert_same_state(spread, local)


class Counting(optim.SGD):
    """Keeps a count in its groups, as schedule-free optimizers do."""

    def __init__(self, params):
        super().__init__(params, lr=0.1)
        self.param_groups[0]["count"] = 0

    def step(self):
        group = self.param_groups[0]
        group["count"] += 1
        group["lr"] = 0.1 / group["count"]
        super().step()


@driver
def test_an_optimizer_may_change_its_own_groups():
    local, spread = both(Counting)
    assert_train_alike(local, spread)
    assert spread[1].param_groups[0]["count"] == 3


@driver
def test_the_state_dict_is_that_of_one_process():
    local, spread = in_groups()
    assert spread[1].state_dict() == local[1].state_dict()
    assert_train_alike(local, spread)
    actual, expected = spread[1].state_dict(), local[1].state_dict()
    assert actual["param_groups"] == expected["param_groups"]
    torch.testing.assert_close(actual["state"], expected["state"])


@driver
def test_training_resumes_from_the_other_kinds_state_dict():
    local, spread = in_groups()
    assert_train_alike(local, spread)
    new_local, new_spread = in_groups(seed=7)
    for new, old in [*zip(new_local, spread, strict=True), *zip(new_spread, local, strict=True)]:
        new.load_state_dict(old.state_dict())
    assert_train_alike(local, new_spread)
    assert_train_alike(new_local, spread)
    with pytest.raises(ValueError, match=r"groups of \[8\] parameters, .* of \[2, 4, 1\]"):
        spread[1].load_state_dict(optim.AdamW(local[0].parameters()).state_dict())


SCHEDULERS = {
    "step": lambda it: lr_scheduler.StepLR(it, 2, 0.5),
    "lambda": lambda it: lr_scheduler.LambdaLR(it, [lambda n, k=k: k / (n + 1) for k in (1, 2, 3)]),
    "one cycle": lambda it: lr_scheduler.OneCycleLR(it, 0.5, total_steps=10),
    "sequential": lambda it: lr_scheduler.SequentialLR(
        it, [lr_scheduler.LinearLR(it), lr_scheduler.CosineAnnealingLR(it, 5)], [2]
    ),
    "plateau": lambda it: lr_scheduler.ReduceLROnPlateau(it, patience=0),
}


@pytest.mark.filterwarnings("error:.*lr_scheduler")
@pytest.mark.parametrize("name", SCHEDULERS)
@driver
def test_torchs_schedulers_drive_it(name):
    local, spread = in_groups()
    schedulers = [SCHEDULERS[name](optimizer) for _, optimizer in (local, spread)]
    rates = set()
    for _ in range(4):
        assert_train_alike(local, spread, steps=1)
        for scheduler in schedulers:
            scheduler.step(*[1.0] * (name == "plateau"))
        rates.add(spread[1].param_groups[0]["lr"])
    assert len(rates) > 1


@driver
def test_clipping_uses_the_norm_over_all_owners():
    (local, local_optimizer), (spread, optimizer) = both(optim.SGD, lr=0.5)
    for max_norm, norm_type in [(0.01, 2), (0.01, 1), (0.01, "inf"), (1e6, 2)]:
        local_optimizer.zero_grad()
        loss_of(local).backward()
        expected = nn.utils.clip_grad_norm_(local.parameters(), max_norm, norm_type)
        local_optimizer.step()
        with dist_autograd.context() as context:
            assert optimizer.clip_grad_norm_(context, max_norm) == 0
            dist_autograd.backward(context, [loss_of(spread)])
            actual = optimizer.clip_grad_norm_(context, max_norm, norm_type)
            optimizer.step(context)
        torch.testing.assert_close(actual, expected)
        assert_same_state(spread, local)


@driver
def test_a_step_touches_neither_unused_parameters_nor_grad():
    local, spread = both(optim.AdamW, weight_decay=0.5)
    own = spread[0][1].weight.grad = torch.ones(4, 4, dtype=torch.float64)
    for model, optimizer in (local, spread):
        step(model[1:], optimizer)
    assert_same_state(spread[0], local[0])
    assert_same_state(spread[0][0], linear(0))
    assert spread[0][1].weight.grad is own and own.eq(1).all() and spread[0][1].bias.grad is None


class Interruptible(optim.Optimizer):
    """Loses an update if two steps overlap, and waits a moment for that to happen."""

    inside = threading.Barrier(2)

    def __init__(self, params):
        super().__init__(params, {})

    def step(self):
        (parameter,) = self.param_groups[0]["params"]
        before = parameter.detach().clone()
        try:
            self.inside.wait(0.2)
        except threading.BrokenBarrierError:
            pass
        parameter.detach().copy_(before - parameter.grad)


@driver
def test_two_trainers_steps_on_one_parameter_do_not_interleave():
    module = RemoteModule("worker1/cpu", linear, (0, False))
    ready = threading.Barrier(2)

    def train(scale):
        optimizer = DistributedOptimizer(Interruptible, module.remote_parameters())
        with dist_autograd.context() as context:
            dist_autograd.backward(context, [module(INPUT).sum() * scale])
            ready.wait(30)
            optimizer.step(context)

    with ThreadPoolExecutor(2) as trainers:
        list(trainers.map(train, (1, 10)))
    expected = linear(0, False).weight - 11 * INPUT.sum(0)
    torch.testing.assert_close(module.state_dict()["weight"], expected)


@driver
def test_it_can_be_sent_to_a_trainer():
    local, spread = (linear(0), RemoteModule("worker0/cpu", linear, (0,)))
    local_optimizer = optim.Adam(local.parameters())
    optimizer = DistributedOptimizer(optim.Adam, spread.remote_parameters())
    lr_scheduler.StepLR(optimizer, 1)  # which wraps `step` in a closure
    for worker in mpirpc.workers():
        mpirpc.rpc_sync(worker, step, (spread, optimizer))
        step(local, local_optimizer)
    assert_same_state(spread, local)


class Failing(optim.SGD):
    def step(self):
        raise ArithmeticError("no step today")


@driver
def test_errors_name_the_cause():
    _, spread = pair()
    with pytest.raises(TypeError, match="takes RRefs to parameters, or parameters, not list"):
        DistributedOptimizer(optim.SGD, [rrefs(layer) for layer in spread])
    with pytest.raises(TypeError, match="an RRef is to Linear"):
        DistributedOptimizer(optim.SGD, [spread[0].get_module_rref()])
    with pytest.raises(TypeError, match="For a closure"):
        DistributedOptimizer(optim.SGD, rrefs(*spread)).step(lambda: 0)
    with pytest.raises(ValueError, match="empty parameter list"):
        DistributedOptimizer(optim.SGD, [])
    with pytest.raises(TypeError, match="takes a class"):
        DistributedOptimizer(optim.SGD([torch.ones(1)]), rrefs(*spread))
    with pytest.raises(ValueError, match="Invalid learning rate"):
        DistributedOptimizer(optim.SGD, rrefs(*spread), lr=-1)
    with pytest.raises(RuntimeError, match=str(sys.maxsize)):
        DistributedOptimizer(optim.SGD, rrefs(*spread)).step(sys.maxsize)
    with pytest.raises(ArithmeticError, match="no step today"):
        step(spread, DistributedOptimizer(Failing, rrefs(*spread)))
    assert spread[1].weight.grad is None
    step(spread, DistributedOptimizer(optim.SGD, rrefs(*spread)))
    assert not torch.equal(spread[1].weight, linear(1).weight)
