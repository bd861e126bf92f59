import gc
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import mpirpc
from mpirpc import autograd
from mpirpc.functions import async_execution
from tests.support.gradients import remote_gradients
from tests.support.peers import (
    barrier,
    echo,
    eventually,
    held_on,
    hold,
    me,
    peer,
    signal,
    size,
    stat,
)

pytestmark = pytest.mark.mpi


def leaf(*values):
    return torch.tensor(values or (1.0, 2.0), requires_grad=True)


def gradient(context, tensor):
    return autograd.get_gradients(context)[tensor].tolist()


def test_gradients_belong_to_the_context_and_not_to_grad(rpc):
    x = leaf()
    x.grad = own = torch.tensor([7.0, 7.0])
    for _ in range(2):
        with autograd.context() as context:
            assert autograd.get_gradients(context) == {}
            y = rpc.rpc_sync(peer(), torch.square, (x,))
            autograd.backward(context, [y.sum(), (3 * x).sum()])
            assert gradient(context, x) == [5, 7]
    assert x.grad is own and own.tolist() == [7, 7]
    x.sum().backward()
    assert x.grad.tolist() == [8, 8]


def test_hooks_fire_once_with_the_whole_gradient(rpc):
    x, seen = leaf(), []
    hidden = 2 * x
    hidden.register_hook(lambda g: seen.append(("hidden", g.tolist())))
    x.register_hook(lambda g: seen.append(("leaf", g.tolist())))
    x.register_post_accumulate_grad_hook(lambda t: seen.append(("after", t.grad.tolist())))
    with autograd.context() as context:
        copies = [rpc.rpc_sync(peer(step), echo, (hidden,)) for step in range(3)]
        autograd.backward(context, [sum(copies, hidden).sum()])
    assert seen == [("hidden", [4, 4]), ("leaf", [8, 8]), ("after", [8, 8])]


def test_a_leaf_whose_node_outlives_passes_follows_the_hooks_that_come_and_go(rpc):
    x, seen = leaf(), []
    node = torch.autograd.graph.get_gradient_edge(x).node

    def train(*expected):
        with autograd.context() as context:
            autograd.backward(context, [rpc.rpc_sync(peer(), torch.square, (x,)).sum()])
            assert autograd.get_gradients(context)[x].tolist() == [2, 4]
        assert seen == list(expected) and x.grad is None
        seen.clear()

    train()
    for register, read in [
        (node.register_prehook, lambda gradients: gradients[0]),
        (node.register_hook, lambda *_: x.grad),
        (x.register_post_accumulate_grad_hook, lambda _: x.grad),
    ]:
        with register(lambda *args, read=read: seen.append(read(*args).tolist())):
            train([2, 4])
            train([2, 4])
            (3 * x).sum().backward()
            assert seen.pop() == x.grad.tolist() == [3, 3]
            x.grad = None
        train()


class TwoHeads(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (torch.nn.Parameter(torch.tensor(v)) for v in (2.0, 3.0))

    def forward(self, x):
        return (self.first * x).sum(), (self.second * x).sum()


def test_an_unused_output_gives_no_gradient_and_can_have_its_own_backward(rpc):
    x, module = leaf(), rpc.remote(peer(), TwoHeads)
    with autograd.context() as context:
        module.remote().forward(x)
        module.rpc_sync().forward(x)
        first, second = module.rpc_sync().forward(x)
        autograd.backward(context, [first])
        assert remote_gradients(context, module) == {"first": 3, "second": None}
        autograd.backward(context, [second])
        assert remote_gradients(context, module) == {"first": 3, "second": 3}
        assert gradient(context, x) == [5, 5]


def test_a_graph_is_freed_unless_it_is_retained(rpc):
    x = leaf()
    with autograd.context() as context:
        loss = rpc.rpc_sync(peer(), torch.square, (x,)).sum()
        autograd.backward(context, [loss], retain_graph=True)
        autograd.backward(context, [loss])
        assert gradient(context, x) == [4, 8]
        with pytest.raises(RuntimeError, match="backward through the graph a second time"):
            autograd.backward(context, [loss])


class Breaks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, _):
        raise KeyError("broken in backward")


def chain(x, left, broken=None):
    x = Breaks.apply(x) if left == broken else x + 1
    return mpirpc.rpc_sync(peer(), chain, (x, left - 1, broken)) * 1 if left else x


def test_an_error_anywhere_in_backward_reaches_the_caller_and_the_context_goes_on(rpc):
    with autograd.context() as context:
        for broken in range(5):
            with pytest.raises(KeyError, match="broken in backward"):
                autograd.backward(context, [chain(leaf(), 4, broken).sum()])
        x = leaf()
        autograd.backward(context, [chain(x, 4).sum()])
        assert gradient(context, x) == [1, 1]


def test_a_failing_hook_leaves_grad_and_the_next_pass_alone(rpc):
    x = leaf()
    hook = x.register_post_accumulate_grad_hook(lambda _: 1 / 0)
    with autograd.context() as context, pytest.raises(ZeroDivisionError):
        autograd.backward(context, [chain(x, 2).sum()])
    hook.remove()
    assert x.grad is None
    with autograd.context() as context:
        autograd.backward(context, [chain(x, 2).sum()])
        assert gradient(context, x) == [1, 1]


def slow_in_backward(x, name):
    y = x + 1
    y.register_hook(lambda g: hold(name, g))
    return y


@pytest.mark.rpc_options(rpc_timeout=0.3)
def test_a_backward_that_is_stuck_times_out(rpc):
    if me() == 0:
        name = "stuck in backward"
        with autograd.context() as context:
            loss = rpc.rpc_sync(1, slow_in_backward, (leaf(), name), timeout=0).sum()
            with pytest.raises(TimeoutError, match="0.3 s"):
                autograd.backward(context, [loss])
    barrier()
    signal("stuck in backward")


def test_misuse_is_refused_with_the_cause(rpc):
    with autograd.context() as context:
        received = rpc.rpc_sync(peer(), echo, (leaf(),))
        for roots, cause in [
            ([], "No tensors"),
            ([torch.ones(())], "requires_grad not set"),
            ([received], "need to be scalar"),
            ([leaf(1.0)], "is a leaf"),
        ]:
            with pytest.raises(RuntimeError, match=cause):
                autograd.backward(context, roots)
        with pytest.raises(TypeError, match="list of tensors"):
            autograd.backward(context, received.sum())
        with pytest.raises(RuntimeError, match="use mpirpc.autograd.backward"):
            received.sum().backward()
        with pytest.raises(RuntimeError, match="do not nest"), autograd.context():
            pass
        stale = rpc.rpc_sync(me(), echo, (leaf(),))
    for use in (autograd.get_gradients, lambda c: autograd.backward(c, [received.sum()])):
        with pytest.raises(RuntimeError, match="Could not find autograd context"):
            use(context)
    with autograd.context() as context, pytest.raises(RuntimeError, match="context that has ended"):
        autograd.backward(context, [stale.sum()])


@async_execution
def square_twice(x):
    first = mpirpc.rpc_async(peer(), torch.square, (x,))
    return first.then(lambda done: mpirpc.rpc_sync(peer(2), torch.square, (done.wait(),)))


def test_a_context_follows_callbacks_and_async_functions(rpc):
    x = leaf()
    with autograd.context() as context:
        future = rpc.rpc_async(peer(), square_twice, (x,))
        future = future.then(lambda done: rpc.rpc_sync(peer(), torch.neg, (done.wait(),)))
        autograd.backward(context, [future.wait().sum()])
        assert gradient(context, x) == [-4, -32]


def test_a_reply_keeps_its_graph_when_read_without_grad(rpc):
    x = leaf()
    for mode in (torch.no_grad, torch.inference_mode):
        with autograd.context() as context:
            future = rpc.rpc_async(peer(), torch.square, (x,))
            with mode():
                y = future.wait()
            autograd.backward(context, [y.sum()])
            assert gradient(context, x) == [2, 4]


def test_rpc_all_gives_a_gradient_from_every_worker(rpc):
    x = leaf()
    with autograd.context() as context:
        autograd.backward(context, [sum(rpc.rpc_all(torch.square, (x,))).sum()])
        assert gradient(context, x) == [2 * size(), 4 * size()]


def test_tensors_may_change_in_place_on_either_side(rpc):
    for length in (2, 100_000):
        x = torch.linspace(-1, 1, length).requires_grad_()
        with autograd.context() as context:
            sent = 2 * x
            future = rpc.rpc_async(peer(), torch.relu_, (sent,))
            sent.mul_(5)
            autograd.backward(context, [(future.wait().mul_(3) + sent).sum()])
            assert gradient(context, x) == (10 + 6 * (x > 0)).tolist()


def test_gradients_of_unusual_kinds_arrive(rpc):
    for start, finish in [
        (torch.ones(3), lambda y: y.sgn().sum()),
        (torch.ones(3, dtype=torch.bfloat16), lambda y: y.sum()),
        (torch.full((3,), 1 + 2j), lambda y: (y.conj() * 1j).real.sum()),
        (torch.ones(0), lambda y: y.sum()),
        (torch.eye(3).to_sparse(), torch.sparse.sum),
    ]:
        x = start.requires_grad_()
        (expected,) = torch.autograd.grad(finish(x), x)
        with autograd.context() as context:
            autograd.backward(context, [finish(rpc.rpc_sync(peer(), echo, (x,)))])
            torch.testing.assert_close(autograd.get_gradients(context)[x], expected.clone())


def test_sparse_gradients_add_up_and_stay_sparse(rpc):
    table = rpc.remote(peer(), torch.nn.Embedding, (5, 2), {"sparse": True})
    with autograd.context() as context:
        for rows in ([0, 3], [3, 3]):
            autograd.backward(context, [table.rpc_sync().forward(torch.tensor(rows)).sum()])
        got = remote_gradients(context, table)["weight"]
    assert got.is_sparse
    assert got.to_dense()[:, 0].tolist() == [1, 0, 0, 3, 0]


class Recomputed(TwoHeads):
    def forward(self, x, reentrant):
        heads = super().forward

        def outer(x):
            return checkpoint(heads, x, use_reentrant=reentrant)[0] * self.second

        return checkpoint(outer, x, use_reentrant=reentrant)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpoints_give_their_gradients_to_the_context(rpc, reentrant):
    x, module = leaf(), rpc.remote(peer(), Recomputed)
    with autograd.context() as context:
        autograd.backward(context, [module.rpc_sync().forward(x, reentrant)])
        assert remote_gradients(context, module) == {"first": 9, "second": 6}
        assert gradient(context, x) == [6, 6]


@pytest.mark.rpc_options(num_worker_threads=1)
def test_long_chains_need_no_stack_or_threads(rpc):
    if me() == 0:
        x = y = leaf()
        with autograd.context() as context:
            for step in range(1200):
                y = rpc.rpc_sync(peer(step), torch.add, (y, x))
            autograd.backward(context, [y.sum()])
            assert gradient(context, x) == [1201, 1201]


def train_inside(to):
    x = leaf()
    with autograd.context() as context:
        autograd.backward(context, [mpirpc.rpc_sync(to, torch.square, (x,)).sum()])
        return gradient(context, x)


@pytest.mark.rpc_options(num_worker_threads=1)
def test_a_handler_can_train_in_a_context_of_its_own(rpc):
    with autograd.context() as context:
        assert rpc.rpc_all(train_inside, (me(),)) == [[2, 4]] * size()
        assert autograd.get_gradients(context) == {}


def late_chain(name, x):
    return chain(hold(name, x), 3).tolist()


def test_a_context_ends_on_every_rank_and_frees_its_graphs(rpc):
    if me() == 0:
        x = leaf()
        with held_on(1) as name:
            with autograd.context():
                chain(x, 2 * size())
                late = rpc.rpc_async(1, late_chain, (name, x))
                assert rpc.rpc_all(lambda: rpc.stats()["autograd_contexts"]) == [1] * size()
            eventually(lambda: not stat(1, "autograd_contexts"))
        assert late.wait() == [5, 6]
        eventually(lambda: not any(stat(rank, "autograd_contexts") for rank in range(size())))
        alive = weakref.ref(x)
        del x
        eventually(lambda: alive() is None)


def test_a_finished_pass_needs_no_garbage_collector(rpc):
    gc.disable()
    try:
        x = leaf()
        with autograd.context() as context:
            autograd.backward(context, [chain(x, 2).sum()])
            alive = [weakref.ref(x), weakref.ref(autograd.get_gradients(context)[x])]
        del x
        eventually(lambda: all(each() is None for each in alive))
    finally:
        gc.enable()
