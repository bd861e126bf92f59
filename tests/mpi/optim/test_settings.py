"""`param_groups` of an optimizer that has been sent, and of one that changes them itself."""

import copy

import pytest
import torch
from torch import optim
from torch.optim.lr_scheduler import OneCycleLR, StepLR

import mpirpc
import mpirpc.autograd as dist_autograd
from mpirpc import checkpoint
from mpirpc.nn import RemoteModule
from mpirpc.optim import DistributedOptimizer
from tests.support import peers
from tests.support.models import assert_same_state, driver, linear, loss_of, pair, rrefs, step

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("rpc")]


def all_remote():
    local, spread = pair()
    spread[1] = RemoteModule("worker0", linear, (1,))
    return local, spread


class Trainer:
    def __init__(self, model, optimizer):
        self.model, self.optimizer = model, optimizer

    def step(self):
        step(self.model, self.optimizer)

    def halve(self):
        self.optimizer.param_groups[0]["lr"] /= 2


SCHEDULERS = {
    "step": lambda it: StepLR(it, 1, 0.5),
    "one cycle": lambda it: OneCycleLR(it, 0.5, total_steps=10),
}


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
@pytest.mark.parametrize("kind", [float, torch.tensor])
@pytest.mark.parametrize("name", SCHEDULERS)
@driver
def test_every_copy_steps_with_the_drivers_schedule(name, kind):
    local, spread = all_remote()
    plain = optim.Adam(local.parameters(), lr=kind(0.1))
    optimizer = DistributedOptimizer(optim.Adam, rrefs(*spread), lr=kind(0.1))
    schedulers = [SCHEDULERS[name](each) for each in (plain, optimizer)]
    trainers = [mpirpc.Actor(rank, Trainer, (spread, optimizer)) for rank in (1, 0)]
    for trainer in trainers * 2:
        step(local, plain)
        trainer.rpc_sync().step()
        for scheduler in schedulers:
            scheduler.step()
    assert_same_state(spread, local)


@driver
def test_a_trainers_change_reaches_the_other_copies_and_their_checkpoints(tmp_path):
    local, spread = all_remote()
    plain = optim.SGD(local.parameters(), lr=0.2, momentum=0.5)
    optimizer = DistributedOptimizer(optim.SGD, rrefs(*spread), lr=0.1)
    optimizer.param_groups[0]["lr"] = 0.8  # the copies leave before the owners have this
    first, second = (mpirpc.Actor(1, Trainer, (spread, optimizer)).rpc_sync() for _ in range(2))
    group = optimizer.param_groups[0]
    first.halve()
    second.halve()
    group.update(momentum=0.5)
    checkpoint.save({"optimizer": optimizer}, tmp_path, collective=False)
    assert optimizer.state_dict()["param_groups"] == plain.state_dict()["param_groups"]
    for restore in (
        lambda: checkpoint.load({"optimizer": optimizer}, tmp_path, collective=False),
        lambda: optimizer.load_state_dict(optim.SGD(local.parameters(), 0.2, 0.5).state_dict()),
    ):
        first.halve()
        restore()
        plain.state.clear()
        for _ in range(2):
            second.step()
            step(local, plain)
        assert_same_state(spread, local)
    assert type(copy.copy(group)) is dict


@driver
def test_a_tensor_that_is_filled_in_place_reaches_the_next_step():
    local, spread = pair()
    plain = optim.SGD(local.parameters(), lr=torch.tensor(0.1))
    optimizer = DistributedOptimizer(optim.SGD, rrefs(*spread), lr=torch.tensor(0.1))
    for model, each in ((local, plain), (spread, optimizer)):
        rate = each.param_groups[0]["lr"]
        for value in (0.3, 0.5):
            rate.fill_(value)
            step(model, each)
    assert_same_state(spread, local)


class NormOfGroup(optim.Optimizer):
    """AdaGrad-Norm, with one sum for each group."""

    def __init__(self, params, start):
        super().__init__(params, {"squares": start})
        for group in self.param_groups:
            group["squares"] = copy.deepcopy(start)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            used = [p for p in group["params"] if p.grad is not None]
            group["squares"] += sum(p.grad.square().sum().item() for p in used)
            for parameter in used:
                parameter -= parameter.grad / group["squares"] ** 0.5


@pytest.mark.parametrize("start", [0.0, torch.zeros((), dtype=torch.float64)])
@pytest.mark.parametrize("is_sent", [False, True])
@driver
def test_an_estimate_is_that_of_one_process_or_the_step_raises(start, is_sent):
    local, spread = pair()
    plain = NormOfGroup([{"params": layer.parameters()} for layer in local], start)
    groups = [{"params": rrefs(layer)} for layer in spread]
    optimizer = DistributedOptimizer(NormOfGroup, groups, start)
    stepped = mpirpc.rpc_sync(1, peers.echo, (optimizer,)) if is_sent else optimizer
    for _ in range(3):
        step(local, plain)
        step(spread, stepped)
    assert_same_state(spread, local)
    for group, expected in zip(optimizer.param_groups, plain.param_groups, strict=True):
        torch.testing.assert_close(group["squares"], expected["squares"])
    with pytest.raises(mpirpc.MpirpcError, match="NormOfGroup has different values of 'squares'"):
        step(spread, DistributedOptimizer(NormOfGroup, rrefs(*spread), start))


class Counting(optim.SGD):
    def step(self):
        self.param_groups[0]["count"] = self.param_groups[0].get("count", 0) + 1
        super().step()


def train(model, optimizer):
    for _ in range(15):
        with dist_autograd.context() as context:
            dist_autograd.backward(context, [loss_of(model)])
            optimizer.step(context)


@driver
def test_trainers_whose_steps_cross_keep_one_count():
    _, spread = all_remote()
    optimizer = DistributedOptimizer(Counting, rrefs(*spread), concurrent=True)
    mpirpc.rpc_all(train, (spread, optimizer), workers=[0, 1, 1])
    assert optimizer.param_groups[0]["count"] == 45


class FailingOnce(Counting):
    has_failed = False

    def step(self):
        if peers.me() == 0 and not self.has_failed:
            self.has_failed = True
            raise ArithmeticError
        super().step()


@pytest.mark.parametrize("is_sent", [False, True])
@driver
def test_the_owners_count_alike_again_after_a_step_that_failed_on_one(is_sent):
    _, spread = pair()
    optimizer = DistributedOptimizer(FailingOnce, rrefs(*spread))
    optimizer.param_groups[0]["count"] = 0
    if is_sent:
        optimizer = mpirpc.rpc_sync(1, peers.echo, (optimizer,))
    with pytest.raises(ArithmeticError):
        step(spread, optimizer)
    step(spread, optimizer)
    count = optimizer.param_groups[0]["count"]
    step(spread, optimizer)
    assert optimizer.param_groups[0]["count"] == count + 1
