"""Steps on `.grad` and on a context's gradients, and the errors for mixing the two up."""

import gc

import pytest
import torch
from torch import nn, optim

import mpirpc
import mpirpc.autograd as dist_autograd
from mpirpc.nn import RemoteModule
from mpirpc.optim import DistributedOptimizer, clip_grad_norm_
from tests.support import peers
from tests.support.models import (
    INPUT,
    assert_same_state,
    driver,
    linear,
    loss_of,
    pair,
    rrefs,
    step,
)

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("rpc")]


def both(kind=optim.SGD, **settings):
    local, spread = pair()
    distributed = DistributedOptimizer(kind, rrefs(*spread), **settings)
    return local, kind(local.parameters(), **settings), spread, distributed


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("concurrent", [False, True])
@driver
def test_the_ordinary_loop_accumulates_clips_and_steps(set_to_none, concurrent):
    local, spread = pair()
    plain = optim.AdamW(local.parameters(), lr=0.1)
    optimizer = DistributedOptimizer(optim.AdamW, rrefs(*spread), lr=0.1, concurrent=concurrent)
    for first in (0, 1, 0):  # an unused layer decays only if its gradient is zeros
        for model, each in ((local, plain), (spread, optimizer)):
            each.zero_grad(set_to_none)
            loss_of(model[first:]).backward()
            loss_of(model[2:]).backward()
        expected = nn.utils.clip_grad_norm_(local.parameters(), 0.1)
        if first:
            actual = clip_grad_norm_([optimizer], max_norm=0.1)
        else:
            actual = optimizer.clip_grad_norm_(max_norm=0.1)
        torch.testing.assert_close(actual, expected)
        plain.step()
        optimizer.step()
        assert_same_state(spread, local)
    with pytest.raises(TypeError, match="max_norm=1.0"):
        optimizer.clip_grad_norm_(0.1)


@driver
def test_a_program_may_go_back_and_forth():
    local, plain, spread, optimizer = both(lr=0.1, momentum=0.5)
    for _ in range(2):
        step(local, plain)
        step(spread, optimizer)
        loss_of(spread).backward()  # which `zero_grad` must discard
        step(local, plain)
        optimizer.zero_grad()
        loss_of(spread).backward()
        optimizer.step()
        assert_same_state(spread, local)


@driver
def test_zero_grad_makes_no_call_in_a_loop_of_contexts(monkeypatch):
    _, _, spread, optimizer = both(lr=0.1)
    step(spread, optimizer)
    calls, call_each = [], mpirpc.optim._owners.call_each

    def counting(function, arguments):
        calls.append(function.__name__)
        return call_each(function, arguments)

    monkeypatch.setattr(mpirpc.optim._owners, "call_each", counting)
    for _ in range(2):
        optimizer.zero_grad()
        with dist_autograd.context() as context:
            loss = loss_of(spread)
            optimizer.zero_grad()
            dist_autograd.backward(context, [loss])
            optimizer.step(context)
            optimizer.zero_grad()
    assert calls == ["step", "step"]


@pytest.mark.parametrize("set_to_none", [True, False])
@driver
def test_zero_grad_separates_the_steps_of_one_context(set_to_none):
    local, plain, spread, optimizer = both(lr=0.1)
    with dist_autograd.context() as context:
        for _ in range(3):
            optimizer.zero_grad(set_to_none)
            dist_autograd.backward(context, [loss_of(spread)])
            optimizer.step(context)
            step(local, plain)
    assert_same_state(spread, local)


@driver
def test_a_context_id_is_refused_if_the_gradients_are_in_grad():
    local, _, spread, optimizer = both(lr=0.1)
    loss_of(spread[2:3]).backward()
    with dist_autograd.context() as context:
        with pytest.raises(mpirpc.MpirpcError, match="no context id"):
            optimizer.clip_grad_norm_(context, 1.0)
        with pytest.raises(mpirpc.MpirpcError, match="no context id"):
            optimizer.step(context)
        optimizer.zero_grad()
        optimizer.step(context)
    assert_same_state(spread, local)


@driver
def test_a_step_with_no_id_is_refused_if_the_gradients_are_in_a_context():
    local, _, spread, optimizer = both(lr=0.1)
    loss_of(spread[1]).backward()
    with dist_autograd.context() as context:
        dist_autograd.backward(context, [loss_of(spread)])
        with pytest.raises(mpirpc.MpirpcError, match="with the context's id"):
            optimizer.clip_grad_norm_(max_norm=1.0)
        with pytest.raises(mpirpc.MpirpcError, match="with the context's id"):
            optimizer.step()
    with pytest.raises(mpirpc.MpirpcError, match="inside the `with` block"):
        optimizer.step()
    assert_same_state(spread, local)


@driver
def test_torchs_optimizers_and_clipping_do_not_skip_a_contexts_gradients():
    body, head = RemoteModule("worker1", linear, (0,)), linear(1)
    plain = optim.SGD(head.parameters(), lr=0.1)
    with dist_autograd.context() as context:
        dist_autograd.backward(context, [head(body(INPUT)).sum()])
        for clip in (nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_):
            with pytest.raises(mpirpc.MpirpcError, match="torch's clipping uses `.grad`"):
                clip(head.parameters(), 1.0)
        with pytest.raises(mpirpc.MpirpcError, match="SGD.step .* DistributedOptimizer"):
            plain.step()
    torch.utils.swap_tensors(head.bias, nn.Parameter(head.bias.detach()))  # no weak reference
    with pytest.raises(mpirpc.MpirpcError, match="SGD.step"):
        plain.step()

    def closure():
        with dist_autograd.context() as context:
            dist_autograd.backward(context, [head(body(INPUT)).sum()])

    with pytest.raises(mpirpc.MpirpcError, match="SGD.step"):
        plain.step(closure)


@driver
def test_a_plain_optimizer_may_be_given_a_contexts_gradients_or_have_its_own():
    body, head, expected = RemoteModule("worker1", linear, (0,)), linear(1), linear(1)
    plain, reference = (optim.SGD(each.parameters(), lr=0.1) for each in (head, expected))

    def by_hand():
        plain.zero_grad()
        with dist_autograd.context() as context:
            dist_autograd.backward(context, [head(body(INPUT)).sum()])
            for parameter, gradient in dist_autograd.get_gradients(context).items():
                parameter.grad = gradient

    for _ in range(2):
        plain.step(by_hand)
        reference.zero_grad()
        expected(linear(0)(INPUT)).sum().backward()
        reference.step()
    with dist_autograd.context() as context:  # as a generator is trained through a critic
        dist_autograd.backward(context, [head(body(INPUT)).sum()])
    for model, optimizer in ((head, plain), (expected, reference)):
        optimizer.zero_grad()
        model.weight.square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        optimizer.step()
    assert_same_state(head, expected)


def stand_ins(*layers):
    return [parameter for layer in layers for parameter in layer.parameters()]


def to_stand_ins(*layers):
    return [mpirpc.RRef(each) for each in stand_ins(*layers)]


WAYS = {
    "as they are": lambda model: stand_ins(*model),
    "twice": lambda model: stand_ins(*model) + rrefs(*model),
    "by RRefs": lambda model: to_stand_ins(*model),
    "by RRefs, and named": lambda model: to_stand_ins(model[2], model[0]) + rrefs(*model),
    "by RRefs on another worker": lambda model: (
        mpirpc.rpc_sync(1, to_stand_ins, (model[0],))
        + rrefs(model[1])
        + mpirpc.rpc_sync(1, to_stand_ins, (model[2], model[3], model[0]))
    ),
}


@pytest.mark.parametrize("way", WAYS)
@driver
def test_a_parameter_counts_once_however_it_is_given(way):
    local, spread = pair()
    plain = optim.Adam(local.parameters(), lr=0.1)
    optimizer = DistributedOptimizer(optim.Adam, WAYS[way](spread), lr=0.1)
    for _ in range(2):
        step(local, plain)
        step(spread, optimizer)
    assert_same_state(spread, local)
    torch.testing.assert_close(optimizer.state_dict()["state"], plain.state_dict()["state"])


@pytest.mark.parametrize("place", ["group", "later group", "optimizer"])
@driver
def test_rrefs_to_stand_ins_give_way_to_remote_parameters(place):
    local, spread = pair()
    slow = [each for layer in local[1:] for each in layer.parameters()]
    plain = optim.SGD([{"params": slow}, {"params": local[0].parameters(), "lr": 0.5}], lr=0.1)
    groups = [{"params": to_stand_ins(*spread)}, {"params": rrefs(spread[0]), "lr": 0.5}]
    optimizers = [DistributedOptimizer(optim.SGD, groups[: 1 + (place == "group")], lr=0.1)]
    if place == "later group":
        optimizers[0].add_param_group(groups[1])
    elif place == "optimizer":
        optimizers.append(DistributedOptimizer(optim.SGD, groups[1:]))
    for _ in range(3):
        step(local, plain)
        with dist_autograd.context() as context:
            dist_autograd.backward(context, [loss_of(spread)])
            for optimizer in optimizers:
                optimizer.step(context)
    assert_same_state(spread, local)
    if place != "optimizer":
        assert optimizer.state_dict()["param_groups"] == plain.state_dict()["param_groups"]


@driver
def test_parameters_are_not_left_to_an_optimizer_that_never_steps():
    module = RemoteModule("worker1", linear, (0,))
    idle = DistributedOptimizer(optim.SGD, rrefs(module))
    optimizer = DistributedOptimizer(optim.SGD, to_stand_ins(module))
    step(module, optimizer)
    with pytest.raises(mpirpc.MpirpcError, match="that one is not stepping"):
        step(module, optimizer)
    name = idle._owners.name
    del idle
    gc.collect()
    peers.eventually(lambda: mpirpc.rpc_sync(1, is_forgotten, (name,)))


def is_forgotten(name):
    gc.collect()
    return name not in mpirpc.optim._owner._parts


@driver
def test_a_stand_in_in_the_loss_adds_to_its_parameters_gradient():
    local, spread = pair()
    plain, own = optim.SGD(local.parameters(), lr=0.1), stand_ins(*spread)
    optimizer = DistributedOptimizer(optim.SGD, own, lr=0.1)
    with dist_autograd.context() as context:
        for _ in range(2):
            (loss_of(local[1:]) + sum(p.square().sum() for p in local.parameters())).backward()
            loss = loss_of(spread[1:]) + sum(p.square().sum() for p in own)
            dist_autograd.backward(context, [loss])
        expected = nn.utils.clip_grad_norm_(local.parameters(), 1.0)
        torch.testing.assert_close(optimizer.clip_grad_norm_(context, 1.0), expected)
        optimizer.step(context)
    plain.step()
    assert_same_state(spread, local)


@driver
def test_a_plain_optimizer_on_stand_ins_does_not_skip_their_owners_gradients():
    module = RemoteModule("worker1", linear, (0,))
    plain = optim.SGD(stand_ins(module))
    with dist_autograd.context() as context:
        dist_autograd.backward(context, [loss_of(module)])
        with pytest.raises(mpirpc.MpirpcError, match="SGD.step"):
            plain.step()
    with pytest.raises(mpirpc.MpirpcError, match="SGD.step"):
        plain.step()


@driver
def test_autograd_grad_raises_only_for_stand_ins_behind_the_call():
    used, unused = (RemoteModule("worker1", linear, (seed,)) for seed in range(2))
    behind, beside = stand_ins(used)[0], stand_ins(unused)[0]
    with dist_autograd.context():
        loss = loss_of(used) + behind.sum() + beside.sum()
        assert torch.autograd.grad(loss, beside, retain_graph=True)[0].eq(1).all()
        with pytest.raises(mpirpc.MpirpcError, match="lies behind one"):
            torch.autograd.grad(loss, behind)
