"""In a context: Parameters in messages, and torch's own backward passes on the context's graph."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import mpirpc
from mpirpc import autograd
from mpirpc.optim import DistributedOptimizer
from tests.support.gradients import remote_gradients
from tests.support.models import INPUT, linear
from tests.support.peers import echo, me, peer

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("rpc")]


def tied():
    model = nn.Sequential(linear(0), nn.Tanh(), linear(1), linear(2).requires_grad_(False))
    model[2].weight = model[0].weight
    model.unused = nn.Parameter(torch.ones(1))
    return model


def assert_gradients(actual, model):
    expected = {name: each.grad for name, each in model.named_parameters()}
    torch.testing.assert_close(actual, expected)


def own_gradients(context, model):
    held = autograd.get_gradients(context)
    return {name: held.get(each) for name, each in model.named_parameters()}


def apply(model, x):
    assert all(type(each) is nn.Parameter and each.is_leaf for each in model.parameters())
    return model(x)


def relay(model, x):
    return mpirpc.rpc_sync(peer(), apply, (model, x)) + model(x)


def recomputed(model, x):
    return checkpoint(model, x.requires_grad_(), use_reentrant=True) + model(x)


class Recompute(torch.autograd.Function):
    """An activation checkpoint of the kind in Megatron and DeepSpeed."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function = function
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            torch.autograd.backward(ctx.function(x), gradient)
        return None, x.grad


def by_hand(model, x):
    return Recompute.apply(model, x.requires_grad_())


@pytest.mark.parametrize("function", [apply, relay, recomputed, by_hand])
def test_a_module_that_is_an_argument_gets_its_gradients_back(function):
    for to in (peer(), me()):
        model, expected = tied(), tied()
        factor = 2 if function in (relay, recomputed) else 1
        with autograd.context() as context:
            for _ in range(2):
                output = mpirpc.rpc_sync(to, function, (model, INPUT.clone()))
                autograd.backward(context, [output.sum() + model[0].weight.square().sum()])
                (factor * expected(INPUT).sum() + expected[0].weight.square().sum()).backward()
            assert_gradients(own_gradients(context, model), expected)
        assert all(each.grad is None for each in model.parameters())


@pytest.mark.parametrize("way", ["to_here", "result"])
def test_a_module_that_is_a_result_sends_its_gradients_back(way):
    rref, expected = mpirpc.remote(peer(), tied), tied()
    expected(INPUT).sum().backward()
    with autograd.context() as context:
        with torch.no_grad():
            target = rref.to_here()
        model = rref.to_here() if way == "to_here" else rref.rpc_sync().train()
        autograd.backward(context, [(apply(model, INPUT) + target(INPUT)).sum()])
        assert_gradients(own_gradients(context, model), expected)
        for gradient in autograd.get_gradients(context).values():
            gradient.zero_()
        assert_gradients(remote_gradients(context, rref), expected)


def keep_and_train(model):
    return mpirpc.RRef(model), DistributedOptimizer(torch.optim.SGD, model.parameters(), lr=1)


def test_a_module_that_is_sent_to_stay_is_trained_there_alone():
    model, expected = linear(0), linear(0)
    with autograd.context() as context:
        rref, optimizer = mpirpc.rpc_sync(peer(), keep_and_train, (model,))
        other = mpirpc.remote(peer(), echo, (model,))
        autograd.backward(context, [rref.rpc_sync().forward(INPUT).sum()])
        optimizer.step(context)
        assert not autograd.get_gradients(context)
    with autograd.context() as context:
        autograd.backward(context, [other.rpc_sync().forward(INPUT).sum()])
        assert not autograd.get_gradients(context)
    expected(INPUT).sum().backward()
    torch.testing.assert_close(rref.to_here().bias, expected.bias - expected.bias.grad)


def failing(weight):
    weight.register_hook(lambda _: 1 / 0)
    return 2 * weight


def test_an_error_at_a_parameters_copy_ends_the_pass():
    weight = nn.Parameter(torch.ones(()))
    with autograd.context() as context:
        with pytest.raises(ZeroDivisionError):
            autograd.backward(context, [mpirpc.rpc_sync(peer(), failing, (weight,))])
        mpirpc.rpc_sync(peer(), echo, (nn.LazyLinear(2),))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = linear(0), linear(1)

    def forward(self, x):
        return Recompute.apply(self.inner, self.first(x))

    def inner(self, x):
        return Recompute.apply(self.second, self.first(x).tanh())


def test_a_functions_own_backward_pass_fills_the_context():
    rref, expected = mpirpc.remote(peer(), Block), Block()
    x, expected_x = (INPUT.clone().requires_grad_() for _ in range(2))
    expected(expected_x).sum().backward()
    with autograd.context() as context:
        autograd.backward(context, [rref.rpc_sync().forward(x).sum()])
        assert_gradients(remote_gradients(context, rref), expected)
        torch.testing.assert_close(autograd.get_gradients(context)[x], expected_x.grad)
    assert mpirpc.rpc_sync(peer(), has_no_grad, (rref,))


def has_no_grad(rref):
    return all(each.grad is None for each in rref.local_value().parameters())


def tenfold(x):
    return 10 * x


def through(x):
    return mpirpc.rpc_sync(peer(), tenfold, (x,))


def by_backward(output, wanted):
    output.backward(inputs=[wanted], retain_graph=True)
    gradient, wanted.grad = wanted.grad, None
    return gradient


def by_grad(output, wanted):
    return torch.autograd.grad(output, wanted, retain_graph=True)[0]


@pytest.mark.parametrize("gradient", [by_grad, by_backward])
def test_a_partial_pass_is_right_or_raises(gradient):
    x, head, weight = (torch.tensor(it, requires_grad=True) for it in (1.0, 2.0, 3.0))
    parameter = nn.Parameter(torch.tensor(4.0))
    with autograd.context():
        hidden, beside = (x * torch.ones(2)).unbind()
        received = mpirpc.rpc_sync(peer(), through, (hidden,))
        through(weight)  # which the output does not depend on
        echoed = mpirpc.rpc_sync(peer(), echo, (parameter,))
        output = head * received + hidden + 5 * beside + weight.square() + echoed * parameter
        for wanted, expected in [(head, 10), (received, 2), (weight, 6), (beside, 5), (echoed, 4)]:
            assert gradient(output, wanted) == expected
        for wanted in (x, hidden, parameter):
            with pytest.raises(mpirpc.MpirpcError, match="another rank.*no context"):
                gradient(output, wanted)
    assert gradient(output, head) == 10
    for wanted in (x, hidden):
        with pytest.raises(mpirpc.MpirpcError, match="another rank"):
            gradient(output, wanted)


def test_a_partial_pass_raises_after_the_distributed_one():
    x = torch.ones((), requires_grad=True)
    with autograd.context() as context:
        output = x + through(x)
        autograd.backward(context, [output])
    with pytest.raises(mpirpc.MpirpcError, match="another rank"):
        torch.autograd.grad(output, x)


def force(x):
    return torch.autograd.grad(x.pow(3).sum(), x, create_graph=True)[0]


def test_a_handler_may_differentiate_by_its_argument():
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    with autograd.context() as context:
        outputs = [mpirpc.rpc_sync(peer(), force, (x,)) for _ in range(2)]
        autograd.backward(context, [sum(outputs).sum()])
        assert autograd.get_gradients(context)[x].tolist() == [12, 24]
