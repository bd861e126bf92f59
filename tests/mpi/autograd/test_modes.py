"""Calls made with gradients off, and calls that a backward pass makes again."""

import asyncio
import collections
import contextlib
import dataclasses
import functools
import operator
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import mpirpc
from mpirpc import autograd
from mpirpc.functions import async_execution
from tests.support.peers import eventually, me, peer, stat

pytestmark = pytest.mark.mpi

WEIGHT = torch.tensor([2.0, 3.0], requires_grad=True)


def weigh(x):
    assert torch.is_grad_enabled(), "a handler keeps its own mode"
    return x * WEIGHT


@async_execution
def weigh_later(x):
    return mpirpc.rpc_async(me(), weigh, (x,))


def fetched(rref):
    return rref.to_here()


async def awaited(future):
    return await future


def own_rref(x):
    return mpirpc.RRef(weigh(x))


def relayed_rref(x):
    return [mpirpc.remote(peer(), weigh, (x,))]


def with_gradients(function, *args):
    with torch.inference_mode(False), torch.enable_grad():
        return function(*args)


def ready(value):
    return lambda: value


# Each asks at once, and returns what waits for the value.
WAYS = {
    "rpc_sync": lambda to, x: ready(mpirpc.rpc_sync(to, weigh, (x,))),
    "rpc_async": lambda to, x: mpirpc.rpc_async(to, weigh, (x,)).wait,
    "await": lambda to, x: (lambda it: lambda: asyncio.run(awaited(it)))(
        mpirpc.rpc_async(to, weigh, (x,))
    ),
    "then": lambda to, x: (
        mpirpc.rpc_async(to, int).then(lambda _: mpirpc.rpc_sync(to, weigh, (x,))).wait
    ),
    "second then": lambda to, x: (
        with_gradients(mpirpc.rpc_async(to, int).then, id)
        .then(id)
        .then(lambda _: Opaque(x * WEIGHT))
        .then(lambda done: done.wait().value)
        .wait
    ),
    "the handler's RRef": lambda to, x: mpirpc.rpc_sync(to, own_rref, (x,)).to_here,
    "its method": lambda to, x: mpirpc.rpc_sync(to, own_rref, (x,)).rpc_sync().clone,
    "a third rank's RRef, passed on": lambda to, x: functools.partial(
        mpirpc.rpc_sync, peer(2), fetched, mpirpc.rpc_sync(to, relayed_rref, (x,))
    ),
    "an RRef in an RRef": lambda to, x: (lambda it: lambda: it.to_here()[0].to_here())(
        mpirpc.remote(to, relayed_rref, (x,))
    ),
    "async_execution": lambda to, x: mpirpc.rpc_async(to, weigh_later, (x,)).wait,
    "rpc_all": lambda to, x: ready(mpirpc.rpc_all(weigh, (x,), workers=[to])[0]),
    "rpc_all_async": lambda to, x: (lambda it: lambda: it.wait()[0])(
        mpirpc.rpc_all_async(weigh, (x,), workers=[to])
    ),
    "remote": lambda to, x: mpirpc.remote(to, weigh, (x,)).to_here,
    "passed on": lambda to, x: (lambda it: lambda: mpirpc.rpc_sync(peer(2), fetched, (it,)))(
        mpirpc.remote(to, weigh, (x,))
    ),
    "proxy": lambda to, x: (
        mpirpc.remote(to, operator.pos, (x,)).remote().mul(torch.tensor([2.0, 3.0])).to_here
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_what_is_asked_for_with_gradients_off_is_a_constant_wherever_it_is_awaited(rpc, way):
    x = torch.ones(2, requires_grad=True)
    for to in (peer(), me()):
        for mode in (torch.no_grad, torch.inference_mode):
            with autograd.context():
                with mode():
                    wait = WAYS[way](to, x)
                value = wait()
            assert value.tolist() == [2, 3] and not value.requires_grad, (to, mode)
        with torch.no_grad():
            wait = WAYS[way](to, x)
        assert not wait().requires_grad


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_mode_of_the_asking_counts_and_not_that_of_the_waiting(rpc, mode):
    x = torch.ones(2, requires_grad=True)
    for to in (peer(), me()):
        with autograd.context() as context:
            future, rref = rpc.rpc_async(to, weigh, (x,)), rpc.remote(to, weigh, (x,))
            with mode():
                linked, target = future.wait(), rref.to_here()
            autograd.backward(context, [(linked + rref.to_here() + target).sum()])
            assert autograd.get_gradients(context)[x].tolist() == [4, 6]


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Record:
    value: torch.Tensor


class Opaque:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


def wrapped(kind):
    value = weigh(torch.ones(2))
    if kind is collections.deque:
        return kind([value])
    return Opaque(value) if kind is Opaque else {"a": [Pair(1, Record(value))]}


def unwrapped(it):
    if isinstance(it, collections.deque):
        return it[0]
    return it.value if isinstance(it, Opaque) else it["a"][0].second.value


@pytest.mark.parametrize("kind", [dict, Opaque, collections.deque])
def test_a_constant_may_lie_deep_in_a_value_that_stays_on_its_owner(rpc, kind):
    for to in (peer(), me()):
        older = rpc.remote(to, wrapped, (kind,))
        with torch.no_grad():
            rref, values = rpc.remote(to, wrapped, (kind,)), [unwrapped(older.to_here())]
        with autograd.context():
            values.append(unwrapped(rref.to_here()))
            assert unwrapped(older.to_here()).requires_grad
        assert all(it.tolist() == [2, 3] and not it.requires_grad for it in values)


class Uncopyable(Opaque):
    def __reduce__(self):
        raise TypeError("there is only one")


def test_the_owner_gets_a_copy_of_only_what_holds_a_graph(rpc):
    plain, module, ring = [WEIGHT, threading.Lock()], torch.nn.Identity(), [weigh(torch.ones(2))]
    module.last = ring[0]
    ring += [Opaque(ring), plain, module]
    with torch.no_grad():
        assert rpc.RRef(plain).to_here() is plain and rpc.RRef(module).to_here() is module
        copy = rpc.RRef(ring).to_here()
        with pytest.raises(rpc.MpirpcError, match="Uncopyable.*only one.*local_value"):
            rpc.RRef(Uncopyable(ring[0])).to_here()
    assert ring[0].requires_grad and not copy[0].requires_grad
    assert copy[1].value is copy and copy[2] is plain and copy[3] is module


KEPT = {}


def kept_rrefs(asker):
    KEPT[asker] = mpirpc.RRef(weigh(torch.ones(2)))
    return KEPT[asker], mpirpc.remote(peer(), lambda: torch.ones(1, requires_grad=True))


def test_a_constant_handle_changes_nothing_for_other_handles_or_for_leaves(rpc):
    with torch.no_grad():
        constant, leaf = rpc.rpc_sync(peer(), kept_rrefs, (me(),))
    other = rpc.rpc_sync(peer(), take_kept, (me(),))
    with autograd.context():
        assert other == constant and not constant.to_here().requires_grad
        assert other.to_here().requires_grad and leaf.to_here().requires_grad


def take_kept(asker):
    return KEPT.pop(asker)


def test_a_module_made_with_gradients_off_still_trains(rpc):
    x = torch.ones(2, requires_grad=True)
    with torch.no_grad():
        module = rpc.remote(peer(), torch.nn.PReLU)
        assert module.to_here().weight.requires_grad
    with autograd.context() as context:
        autograd.backward(context, [module.rpc_sync().forward(-x).sum()])
        assert autograd.get_gradients(context)[x].tolist() == [-0.25] * 2


def dropout(x, is_training):
    return torch.nn.functional.dropout(x, 0.5, is_training)


def attend(x, is_training):
    x = x.expand(1, 1, 3, 2)
    chance = 0.5 * is_training
    return torch.nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=chance)[0, 0, 0]


def relayed(x, is_training):
    return mpirpc.rpc_sync(peer(), dropout, (x, is_training))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("function", [dropout, attend, relayed])
def test_a_checkpoint_refuses_to_draw_other_random_numbers_on_another_rank(
    rpc, function, reentrant
):
    def gradient(is_training):
        def block(x):
            return mpirpc.rpc_sync(peer(), function, (x, is_training)).square()

        x = torch.tensor([1.0, 2.0], requires_grad=True)
        with autograd.context() as context:
            autograd.backward(context, [checkpoint(block, x, use_reentrant=reentrant).sum()])
            return autograd.get_gradients(context)[x]

    with pytest.raises(rpc.MpirpcError, match="other random numbers.*checkpoint inside"):
        gradient(True)
    torch.testing.assert_close(gradient(False), torch.tensor([2.0, 4.0]))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("is_distributed", [False, True])
def test_a_random_constant_in_a_checkpoint_is_refused_too(rpc, reentrant, is_distributed):
    def block(x):
        with torch.no_grad():
            mask = mpirpc.rpc_sync(peer(), torch.rand, (2,))
        return x * mask

    with autograd.context() as context, pytest.raises(rpc.MpirpcError, match="other random"):
        loss = checkpoint(block, torch.ones(2, requires_grad=True), use_reentrant=reentrant).sum()
        autograd.backward(context, [loss]) if is_distributed else loss.backward()


class Homemade(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return mpirpc.rpc_sync(peer(), weigh, (x,))

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            (x + mpirpc.rpc_sync(peer(), weigh, (x,))).backward(gradient)
        return x.grad


def test_a_function_that_reruns_a_call_in_a_backward_pass_of_its_own_is_refused(rpc):
    with autograd.context() as context, pytest.raises(rpc.MpirpcError, match="utils.checkpoint"):
        autograd.backward(context, [Homemade.apply(torch.ones(2, requires_grad=True)).sum()])


def fail_going_back(x):
    result = x * 1
    result.register_hook(lambda _: 1 / 0)
    return result


def test_an_error_in_a_checkpoints_inner_pass_reaches_the_caller_and_leaves_nothing(rpc):
    if me() == 0:
        x = torch.ones(2, requires_grad=True)
        with autograd.context() as context, pytest.raises(ZeroDivisionError):
            call = lambda y: rpc.rpc_sync(1, fail_going_back, (y,))  # noqa: E731
            inner = checkpoint(call, rpc.rpc_sync(1, weigh, (x,)), use_reentrant=True)
            autograd.backward(context, [inner.sum()])
        eventually(lambda: stat(1, "autograd_contexts") == 0)
        x.sum().backward()
        assert x.grad.tolist() == [1, 1]


@pytest.mark.parametrize("has_hook", [False, True])
def test_a_local_pass_in_the_middle_of_a_distributed_one(rpc, has_hook):
    weight = torch.ones(2, requires_grad=True)
    weight.grad = torch.ones(2)
    if has_hook:
        weight.register_post_accumulate_grad_hook(lambda _: None)

    def meanwhile():
        with pytest.raises(rpc.MpirpcError) if has_hook else contextlib.nullcontext():
            (100 * weight).sum().backward()

    with autograd.context() as context, ThreadPoolExecutor(1) as pool:
        loss = rpc.rpc_sync(peer(), weigh, (weight,)).sum()
        loss.register_hook(lambda _: pool.submit(meanwhile).result())
        autograd.backward(context, [loss])
        assert autograd.get_gradients(context)[weight].tolist() == [2, 3]
    assert weight.grad.tolist() == [1 if has_hook else 101] * 2


def test_each_gradient_has_memory_of_its_own_laid_out_as_its_leaf(rpc):
    def leaves():
        return [
            torch.ones(3, 2).t().requires_grad_(),
            *(torch.ones(2, 3, requires_grad=True) for _ in range(3)),
        ]

    def loss(a, b, c, d):
        return (a + b + c).square().sum() + d.sum()

    local, shared = leaves(), leaves()
    loss(*local).backward()
    with autograd.context() as context:
        autograd.backward(context, [loss(*shared)])
        got = [autograd.get_gradients(context)[each] for each in shared]
    torch.testing.assert_close(got, [each.grad for each in local], check_stride=True)
    assert len({each.data_ptr() for each in got}) == 4
