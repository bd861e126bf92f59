"""Ranks that mark as they start: the messages that it saves, and what may then come too early."""

import contextlib

import pytest
import torch

import mpirpc
from mpirpc import autograd
from mpirpc._protocol import wire
from mpirpc.autograd import _driver
from mpirpc.nn import RemoteModule
from mpirpc.optim import DistributedOptimizer
from mpirpc.rpc._calls.endpoint import Endpoint
from mpirpc.rpc.internal import Runtime, recording
from tests.support.peers import barrier, echo, eventually, me, peer, size

pytestmark = pytest.mark.mpi

KINDS = {wire.CALL: "call", wire.SERVICE: "service", wire.DELIVERY: "gradient"}


def leaf():
    return torch.tensor([1.0, 2.0], requires_grad=True)


@contextlib.contextmanager
def sent():
    """The calls and gradients that leave this rank in the block."""
    kinds, send = [], Endpoint.send

    def note(self, to, kind, *args, **kwargs):
        if kind in KINDS:
            kinds.append(KINDS[kind])
        send(self, to, kind, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Endpoint, "send", note)
        yield kinds


def sent_by_backward(x, loss, expected):
    """`loss(x)` makes the calls."""
    with autograd.context() as context:
        root = loss(x).sum()
        with sent() as kinds:
            autograd.backward(context, [root])
        assert autograd.get_gradients(context)[x].tolist() == expected
        assert not (recording.context.deliveries or recording.context.passes)
    return kinds


def test_a_training_step_takes_three_round_trips(rpc):
    if me() == 0:
        layer = RemoteModule("worker1/cpu", torch.nn.Linear, (2, 1))
        optimizer = DistributedOptimizer(torch.optim.SGD, layer.remote_parameters(), lr=1)
        before = layer.state_dict()["weight"]
        with sent() as kinds, autograd.context() as context:
            autograd.backward(context, [layer(torch.tensor([1.0, 2.0])).sum()])
            optimizer.step(context)
        assert kinds == ["call", "service", "call"]
        torch.testing.assert_close(layer.state_dict()["weight"], before - torch.tensor([1, 2]))


def test_a_chain_of_small_graphs_takes_one_call_to_each_rank(rpc):
    def chain(x):
        for step in range(12):
            x = rpc.rpc_sync(1 + step % (size() - 1), torch.mul, (x, 2))
        return x

    if me() == 0:
        kinds = sent_by_backward(leaf(), chain, [4096, 4096])
        assert kinds == ["service"] * (size() - 1) + ["gradient"] * 12


def test_a_rank_with_one_send_gets_its_gradient_in_the_call_that_starts_it(rpc):
    def chain(x):
        for rank in range(1, size()):
            x = 3 * rpc.rpc_sync(rank, torch.mul, (x, 2))
        return x

    def side_by_side(x):
        return sum(rpc.rpc_sync(rank, torch.mul, (x, 2)) for rank in range(1, size()))

    if me() == 0:
        others = size() - 1
        assert sent_by_backward(leaf(), chain, [6**others] * 2) == ["service"] * others
        assert sent_by_backward(leaf(), side_by_side, [2 * others] * 2) == ["service"] * others


class Blocks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, _):
        return None


def test_a_rank_whose_one_send_gets_no_gradient_still_answers(rpc):
    def blocked(x):
        return x + Blocks.apply(rpc.rpc_sync(1, torch.square, (x,)))

    if me() == 0:
        assert sent_by_backward(leaf(), blocked, [1, 1]) == ["service", "gradient"]


def watch_weight(layer, how):
    weight, seen = layer.local_value().weight, []
    node = torch.autograd.graph.get_gradient_edge(weight).node
    register, read = {
        "tensor": (weight.register_hook, lambda gradient: gradient),
        "before": (node.register_prehook, lambda gradients: gradients[0]),
        "after": (node.register_hook, lambda *_: weight.grad),
        "accumulated": (weight.register_post_accumulate_grad_hook, lambda _: weight.grad),
    }[how]
    register(lambda *args: seen.append(read(*args).tolist()))
    return mpirpc.RRef(seen)


@pytest.mark.parametrize("how", ["tensor", "before", "after", "accumulated"])
def test_a_hook_that_is_added_between_forward_and_backward_runs(rpc, how):
    layer = RemoteModule(f"rank:{peer()}", torch.nn.Linear, (2, 1))
    optimizer = DistributedOptimizer(torch.optim.SGD, layer.remote_parameters(), lr=1)
    before, x = layer.state_dict()["weight"], torch.tensor([1.0, 2.0])
    for is_hooked in (False, True):
        with autograd.context() as context:
            loss = layer(x).sum()
            if is_hooked:
                seen = rpc.rpc_sync(peer(), watch_weight, (layer.get_module_rref(), how))
            autograd.backward(context, [loss])
            optimizer.step(context)
    assert seen.to_here() == [[[1, 2]]]
    torch.testing.assert_close(layer.state_dict()["weight"], before - 2 * x)


def test_leaves_that_get_the_same_gradient_get_memory_of_their_own(rpc):
    leaves = a, b, c = leaf(), leaf(), leaf()
    with autograd.context() as context:
        loss = rpc.rpc_sync(peer(), torch.mul, (a + b.view(2) + c, 3)).sum()
        for total in (3, 6):
            autograd.backward(context, [loss], retain_graph=True)
            gradients = autograd.get_gradients(context)
            assert [gradients[each].tolist() for each in leaves] == [[total, total]] * 3


def test_a_backward_pass_inside_a_hook_joins_one_that_needs_no_hooks_itself(rpc):
    weight = torch.nn.Parameter(torch.ones(2))
    with autograd.context() as context:
        inner, output = (5 * weight).sum(), rpc.rpc_sync(peer(), torch.mul, (1 * weight, 2))
        output.register_hook(lambda _: inner.backward())
        autograd.backward(context, [output.sum()])
        assert autograd.get_gradients(context)[weight].tolist() == [7, 7]
    assert weight.grad is None


def add_up(x, times):
    return sum([x] * times)


def test_a_rank_with_a_large_graph_is_asked_and_may_have_small_ones_too(rpc):
    def both(x):
        return sum(rpc.rpc_sync(1, add_up, (x, times)) for times in (3, 200, 5))

    if me() == 0:
        kinds = sent_by_backward(leaf(), both, [208, 208])
        assert kinds == ["service"] * 2 + ["gradient"] * 3


def relay(to, x):
    return 2 * mpirpc.rpc_sync(to, torch.square, (x,))


def test_a_rank_behind_another_is_asked(rpc):
    if me() == 0:
        last = size() - 1
        kinds = sent_by_backward(leaf(), lambda x: rpc.rpc_sync(1, relay, (last, x)), [4, 8])
        asked, started = [last, 1], {1, last}  # the last one got its argument from rank 1
        assert kinds == ["service"] * (len(asked) + len(started)) + ["gradient"]


@contextlib.contextmanager
def starting_late(monkeypatch, what):
    """Rank 1 begins its part of a pass only once its context has something in this field."""
    join = _driver._join

    def join_late(*args, **kwargs):
        eventually(lambda: getattr(recording.context, what))
        return join(*args, **kwargs)

    if me() == 1:
        monkeypatch.setattr(_driver, "_join", join_late)
    barrier()
    yield
    barrier()


@pytest.mark.parametrize("length", [2, 100_000])
def test_a_gradient_that_comes_before_its_pass_is_kept_for_it(rpc, monkeypatch, length):
    def twice(x):
        return sum(rpc.rpc_sync(1, torch.square, (x,)) for _ in range(2))

    with starting_late(monkeypatch, "deliveries"):
        if me() == 0:
            x = torch.arange(float(length), requires_grad=True)
            sent_by_backward(x, twice, (4 * x).tolist())


def left_over(context):
    return len(Runtime().contexts.find(context).passes)


@pytest.mark.rpc_options(rpc_timeout=0)  # so a rank that missed the word would wait for ever
def test_word_to_stop_that_comes_before_its_pass_stops_it(rpc, monkeypatch):
    with starting_late(monkeypatch, "stopped"):
        if me() == 0:
            x = leaf()
            with autograd.context() as context:
                first, second = (rpc.rpc_sync(1, torch.square, (x,)) for _ in range(2))
                hook = first.register_hook(lambda _: 1 / 0)
                with pytest.raises(ZeroDivisionError):
                    autograd.backward(context, [(first + 100 * second).sum()], retain_graph=True)
                assert rpc.rpc_sync(1, left_over, (context,)) == 0
                hook.remove()
                autograd.backward(context, [(first + second).sum()])  # not with the early gradient
                assert autograd.get_gradients(context)[x].tolist() == [4, 8]


def fails_in_backward():
    y = 2 * leaf()
    y.register_hook(lambda _: {}["broken"])
    return y


@pytest.mark.rpc_options(rpc_timeout=0)
def test_an_error_reaches_a_caller_that_waits_for_no_gradient(rpc):
    with autograd.context() as context, pytest.raises(KeyError, match="broken"):
        autograd.backward(context, [rpc.rpc_sync(peer(), fails_in_backward).sum()])


@pytest.mark.rpc_options(rpc_timeout=0)
def test_an_error_here_stops_the_ranks_that_wait_for_one_that_was_never_started(rpc):
    if me() == 0:
        x = leaf()
        with autograd.context() as context:
            sides = sum(rpc.rpc_sync(1, torch.square, (x,)) for _ in range(2))
            output = rpc.rpc_sync(size() - 1, torch.mul, (sides, 3))
            with output.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
                autograd.backward(context, [output.sum()], retain_graph=True)
            autograd.backward(context, [output.sum()])
            assert autograd.get_gradients(context)[x].tolist() == [12, 24]
            assert rpc.rpc_all(left_over, (context,), workers=[0, 1, size() - 1]) == [0, 0, 0]


def test_a_worker_that_is_lost_after_the_forward_pass_fails_the_backward_pass():
    mpirpc.init_rpc(rpc_backend_options=mpirpc.Options(rpc_timeout=0))
    if me() == 1:
        barrier()
        mpirpc.shutdown(graceful=False)
        return
    with autograd.context() as context:
        # The pass waits here for no gradient from the first, and for one from the second.
        outputs = [
            mpirpc.rpc_sync(1, lambda: 2 * leaf()),
            mpirpc.rpc_sync(1, echo, (leaf().repeat(100_000),)),
        ]
        barrier()
        eventually(Runtime().lost_workers)
        for output in outputs:
            with pytest.raises(mpirpc.WorkerLostError, match="worker1"):
                autograd.backward(context, [output.sum()])
    mpirpc.shutdown()


def test_a_tensor_of_an_ended_context_is_refused_before_any_gradient_is_made(rpc):
    with autograd.context():
        stale = rpc.rpc_sync(peer(), lambda: 2 * leaf())
    with autograd.context() as context:
        fresh = rpc.rpc_sync(peer(), echo, (leaf(),))
        for tensor in (stale, rpc.rpc_sync(peer(), echo, (stale,))):
            with pytest.raises(RuntimeError, match="context that has ended"):
                autograd.backward(context, [(tensor * fresh * leaf()).sum()])
        assert autograd.get_gradients(context) == {}
