"""`loss.backward()` and `torch.autograd.grad` through calls, against the same in one process."""

import gc
import random
import types
import weakref

import pytest
import torch
from torch import nn

import mpirpc
from mpirpc import autograd
from tests.mpi.autograd import test_graphs as graphs
from tests.support import peers
from tests.support.peers import me, peer, size, token

pytestmark = [
    pytest.mark.mpi,
    pytest.mark.usefixtures("rpc"),
    pytest.mark.filterwarnings("ignore:None of the inputs"),
]


def leaf():
    return torch.tensor([1.0, -2.0], requires_grad=True)


def call(function, *args):
    return mpirpc.rpc_sync(peer(), function, args)


def kinds_in(program):
    inner = (kinds_in(step[4]) for step in program[0] if step[4])
    return {step[0] for step in program[0]}.union(*inner)


def gradients_here(model):
    mine = ((key, it) for key, it in graphs._weights.copy().items() if key[0] == model)
    return {key[1:]: it.grad for key, it in mine if it.grad is not None and it.grad.any()}


def check(seed, is_partial):
    """Return False if the graph was refused, which only one with an RRef in it may be."""
    rng, local, spread = random.Random(seed), token(), token()
    programs = [graphs.make_program(rng, 2, 3) for _ in range(rng.choice([1, 1, 2]))]
    kinds, repeats = set().union(*map(kinds_in, programs)), rng.choice([1, 1, 2])
    if is_partial and "reentrant" in kinds:
        return False

    def train(model, is_remote):
        losses = [graphs.loss_of(program, model, is_remote) for program in programs]
        if is_partial:
            own = graphs.weight(model, me(), 0)
            return torch.autograd.grad(losses, own, materialize_grads=True)
        for loss in losses:
            for repeat in range(repeats):
                loss.backward(retain_graph=repeat < repeats - 1)
        return None

    expected = train(local, False)
    try:
        got = train(spread, True)
    except mpirpc.MpirpcError as error:
        assert "remote" in kinds and "context()" in str(error), seed
        return False
    parts = mpirpc.rpc_all(gradients_here, (spread,))
    if not is_partial:
        got, expected = {k: v for part in parts for k, v in part.items()}, gradients_here(local)
        torch.testing.assert_close(got, expected, msg=f"seed {seed}")
    else:
        assert not any(parts), seed
        torch.testing.assert_close(got, expected, msg=f"seed {seed}")
    return True


@pytest.mark.rpc_options(num_worker_threads=2)
@pytest.mark.parametrize("is_partial", [False, True])
def test_random_graphs_give_one_processs_gradients_or_name_the_context(is_partial):
    seeds = range(me(), 160, size())
    assert sum(check(seed, is_partial) for seed in seeds) > len(seeds) / 3
    gc.collect()


def project(x, layer, scale):
    return types.SimpleNamespace(y=layer(x.relu_()) * scale, constant=x.detach())


def test_parameters_modules_and_computed_arguments_get_their_gradients():
    def gradients(run):
        torch.manual_seed(0)
        x, layer, scale = leaf(), nn.Linear(2, 2), nn.Parameter(torch.tensor(3.0))
        result = run(project, x * 2, layer, scale)
        assert not result.constant.requires_grad
        (result.y.square().sum() + scale).backward()
        return [each.grad for each in (x, *layer.parameters(), scale)]

    torch.testing.assert_close(gradients(call), gradients(lambda f, *args: f(*args)))


def test_an_argument_may_change_in_place_before_the_answer_is_read():
    x = leaf()
    hidden = x * 1
    future = mpirpc.rpc_async(peer(), torch.mul, (hidden, 2))
    hidden *= 10
    future.wait().sum().backward()
    assert x.grad.tolist() == [2, 2]


def own_gradient(x, is_detached):
    x = x.detach().requires_grad_() if is_detached else x
    x.square().sum().backward()
    return x.grad


def test_a_handlers_own_backward_works_on_a_leaf_and_raises_on_a_computed_argument():
    x = leaf()
    assert call(own_gradient, x, False).tolist() == [2, -4] and x.grad is None
    assert call(own_gradient, x * 1, True).tolist() == [2, -4]
    with pytest.raises(mpirpc.MpirpcError, match="computed on the caller"):
        call(own_gradient, x * 1, False)


def parameter():
    return nn.Parameter(leaf())


def gradient_of(rref):
    return rref.local_value().grad


def test_a_fetched_parameter_passes_its_gradient_on_until_it_is_written():
    rref = mpirpc.remote(peer(), parameter)
    copy = rref.to_here()
    (3 * copy).sum().backward()
    assert copy.grad.tolist() == call(gradient_of, rref).tolist() == [3, 3]
    torch.autograd.grad(copy.sum(), copy)
    torch.optim.SGD([copy], lr=1).step()
    copy.sum().backward()
    assert call(gradient_of, rref).tolist() == [3, 3]


def test_a_fetched_module_is_a_copy():
    rref = mpirpc.remote(peer(), nn.Linear, (2, 1))
    rref.to_here()(leaf()).backward()
    assert call(lambda: rref.local_value().weight.grad) is None


def squared(rref):
    return rref.local_value().square()


def test_two_fetches_of_one_activation_share_its_graph():
    weight = mpirpc.remote(peer(), parameter)
    activation = mpirpc.remote(peer(), squared, (weight,))
    (activation.to_here() + 2 * activation.to_here()).sum().backward()
    assert call(gradient_of, weight).tolist() == [6, -12]


class Recurrent:
    def __init__(self):
        self.weight, self.state = parameter(), 0

    def forward(self, x):
        self.state = self.state + x * self.weight
        return self.state

    def gradient(self):
        return self.weight.grad

    def items(self):
        yield self.weight * 2


def test_an_actors_method_has_a_backward_in_its_own_turn():
    actor, x = mpirpc.Actor(peer(), Recurrent), leaf()
    actor.rpc_sync().forward(3 * x).sum().backward()
    assert (x.grad.tolist(), actor.rpc_sync().gradient().tolist()) == ([3, -6], [3, -6])


def by_state(x):
    actor = mpirpc.Actor(peer(), Recurrent)
    actor.rpc_sync().forward(x)
    return actor.rpc_sync().forward(torch.ones(2))


def by_task(x):
    with mpirpc.Executor([peer()]) as executor:
        return executor.submit(torch.neg, x).result()


STRANDED = {
    "an RRef": lambda x: mpirpc.remote(peer(), torch.neg, (x,)).to_here(),
    "an RRef of its own": lambda x: mpirpc.remote(me(), torch.neg, (x,)).to_here(),
    "an actor's state": by_state,
    "a stream": lambda x: next(iter(mpirpc.rpc_stream(peer(), lambda it: (yield -it), (x,)))),
    "a task": by_task,
}


@pytest.mark.parametrize(
    "make", [leaf, lambda: leaf() * 1, parameter], ids=["leaf", "computed", "P"]
)
@pytest.mark.parametrize("way", STRANDED)
def test_a_graph_that_leaves_its_calls_names_the_context(way, make):
    if make is parameter and way == "an actor's state":
        make = leaf  # a Parameter that an actor keeps is the actor's own
    for run in (lambda loss, _: loss.backward(), torch.autograd.grad):
        x = make()
        with pytest.raises(mpirpc.MpirpcError, match=r"autograd\.context\(\)"):
            run((x + STRANDED[way](x)).sum(), x)
    gc.collect()


def test_what_cannot_follow_a_call_says_so():
    x = leaf()
    with pytest.raises(mpirpc.MpirpcError, match="higher-order"):
        torch.autograd.grad(call(torch.square, x).sum(), x, create_graph=True)
    loss = call(torch.square, x).sum()
    with autograd.context() as context, pytest.raises(RuntimeError, match="outside the autograd"):
        autograd.backward(context, [loss])
    loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def pool(hidden, first, changes):
    if changes:
        hidden.relu_()
    return first.sum() + hidden.sum()


@pytest.mark.parametrize("has_context", [False, True])
def test_views_in_one_message_are_right_unless_one_is_changed_and_then_raise(has_context):
    def gradient(changes):
        x = leaf()
        if not has_context:
            call(pool, hidden := x * 1, hidden[1:], changes).backward()
            return x.grad
        with autograd.context() as context:
            autograd.backward(context, [call(pool, hidden := x * 1, hidden[1:], changes)])
            return autograd.get_gradients(context)[x]

    assert gradient(False).tolist() == [1, 2]
    with pytest.raises(mpirpc.MpirpcError, match="share memory"):
        gradient(True)


_saved = weakref.WeakSet()


class Saving(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, fails):
        ctx.fails, ctx.kept = fails, nn.Identity()
        _saved.add(ctx.kept)
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        if ctx.fails:
            raise ZeroDivisionError("in backward")
        return gradient * 2, None


def saving(x, fails=False):
    return Saving.apply(x, fails)


def count_saved():
    return len(_saved)


def test_the_callees_graph_lives_as_long_as_the_node_even_after_an_error():
    outputs = [call(saving, leaf() * 1), call(saving, leaf(), True)]
    mpirpc.rpc_async(peer(), saving, (leaf(),)).wait()
    with pytest.raises(ZeroDivisionError, match="in backward"):
        outputs.pop().sum().backward()
    peers.eventually(lambda: call(gc.collect) >= 0 <= gc.collect() and call(count_saved) == 1)
    outputs.clear()
    peers.eventually(lambda: call(count_saved) == 0)
