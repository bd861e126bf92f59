"""If one of these fails, torch has changed something private that autograd relies on."""

import itertools
import types
import weakref

import pytest
import torch
from torch.nn.parallel.distributed import _DDPSink
from torch.utils.checkpoint import checkpoint

from mpirpc.autograd import _torch_private
from mpirpc.rpc.internal import run_engine


def test_a_leafs_node_is_known_by_its_type_and_names_the_leaf():
    x = torch.ones(1, requires_grad=True)
    node = (2 * x).grad_fn.next_functions[0][0]
    assert type(node) is _torch_private.AccumulateGrad
    assert node.variable is x


class Custom(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@pytest.mark.parametrize("priorities", list(itertools.permutations(range(3))))
def test_the_engine_runs_ready_nodes_by_priority(priorities):
    x, order = torch.ones((), requires_grad=True), []
    roots = [Custom.apply(x), 2 * x, Custom.apply(x)]
    for root, priority in zip(roots, priorities, strict=True):
        _torch_private.set_priority(root.grad_fn, priority)
        assert _torch_private.priority(root.grad_fn) == priority
        root.grad_fn.register_prehook(lambda _, priority=priority: order.append(priority))
    torch.autograd.backward(roots)
    assert order == [2, 1, 0]


def test_the_node_that_ddp_adds_leads_to_its_parameters():
    module = torch.nn.Linear(1, 1)
    module.bias.requires_grad_(False)
    module._ddp_sink_clone, module.reducer = True, types.SimpleNamespace()
    (output,) = _DDPSink.apply(weakref.ref(module), module(torch.ones(1)))
    assert list(map(id, _torch_private.ddp_parameters(output.grad_fn))) == [id(module.weight)]
    assert _torch_private.ddp_parameters(Custom.apply(output).grad_fn) == []


def test_a_reentrant_checkpoints_function_can_be_read_and_replaced():
    x = torch.tensor(3.0, requires_grad=True)
    output = checkpoint(torch.neg, x, use_reentrant=True)
    assert _torch_private.checkpointed_function(output.grad_fn) is torch.neg
    assert _torch_private.checkpointed_function(Custom.apply(x).grad_fn) is None
    _torch_private.set_checkpointed_function(output.grad_fn, torch.square)
    output.backward()
    assert x.grad == 6


def test_hooks_that_follow_a_leafs_node_are_seen():
    def has_others(register):
        leaf = torch.ones(1, requires_grad=True)
        node = torch.autograd.graph.get_gradient_edge(leaf).node
        removed = node.register_hook(print)
        removed.remove()
        register(leaf, node)
        return _torch_private.other_hooks(leaf, removed)

    assert not has_others(lambda leaf, _: leaf.register_hook(print))
    assert has_others(lambda leaf, _: leaf.register_post_accumulate_grad_hook(print))
    assert has_others(lambda _, node: node.register_hook(print))


def test_the_hook_that_runs_last_is_known():
    leaf, order = torch.ones((), requires_grad=True), []
    node = torch.autograd.graph.get_gradient_edge(leaf).node
    handles = [node.register_prehook(lambda _, at=at: order.append(at)) for at in range(2)]
    (2 * leaf).backward()
    assert order == [0, 1]
    assert list(map(_torch_private.runs_last, handles)) == [False, True]
    handles[1].remove()
    assert _torch_private.runs_last(handles[0])


def test_every_kind_of_hook_on_a_leaf_is_seen():
    leaf = torch.ones(1, requires_grad=True)
    node = torch.autograd.graph.get_gradient_edge(leaf).node
    with node.register_prehook(print) as before, node.register_hook(print) as after:
        pass
    of_tensor = leaf.register_hook, leaf.register_post_accumulate_grad_hook
    for register in (*of_tensor, node.register_prehook, node.register_hook):
        with register(print):
            assert _torch_private.all_hooks(leaf, before, after) == [print]
        assert _torch_private.all_hooks(leaf, before, after) == []


def test_the_engine_runs_without_the_checks_and_frees_the_graph_unless_told():
    x = torch.tensor(3.0, requires_grad=True)
    square, edge = x * x, torch.autograd.graph.get_gradient_edge
    arguments = ((edge(square),), (torch.tensor(2.0),))
    assert run_engine(*arguments, True, (edge(x),)) == (12,) and x.grad is None
    for retain_graph in (True, False):
        run_engine(*arguments, retain_graph)
    assert x.grad == 24
    with pytest.raises(RuntimeError, match="a second time"):
        run_engine(*arguments, False)
    assert torch.autograd.is_multithreading_enabled()


def test_a_returned_gradient_that_something_else_holds_is_told_from_one_that_is_free():
    a, b = (torch.ones(2, requires_grad=True) for _ in range(2))

    def are_free(output):
        gradients = [*run_engine((output.square().sum(),), (torch.ones(()),), False, (a, b))]
        return _torch_private.held_only_by(gradients)

    assert are_free(a * b) == [True, True]
    assert are_free(2 * a) == [True, False]  # there is none for b
    assert are_free(a + b) == [False, False]  # both get one tensor
    assert are_free(a + b.view(2)) == [False, True]
    (hooked := a + 2 * b).register_hook([].append)
    assert are_free(hooked) == [False, True]


def test_a_gradient_that_something_else_holds_is_told_from_one_that_is_free():
    def is_free(make_root):
        a, b = (torch.ones(2, requires_grad=True) for _ in range(2))
        root, found = make_root(a, b).square().sum(), []
        for leaf in (a, b):
            node = torch.autograd.graph.get_gradient_edge(leaf).node
            node.register_prehook(lambda gradients: found.append(_torch_private.holders(gradients)))
        root.backward()
        return found[0] == _torch_private.fewest_holders()

    def kept_by_a_hook(a, b):
        for leaf in (a, b):
            leaf.register_hook([].append)
        return a * b

    assert is_free(torch.mul)
    assert not is_free(torch.add)  # both leaves get one tensor
    assert not is_free(kept_by_a_hook)


def test_each_of_torchs_ways_to_clip_goes_through_the_wrapper(monkeypatch):
    utils, seen = torch.nn.utils, []
    for name in ("clip_grad_value_", "clip_grads_with_norm_"):
        monkeypatch.setattr(utils, name, getattr(utils, name))
    inner = utils.clip_grad._clip_grads_with_norm_
    monkeypatch.setattr(utils.clip_grad, "_clip_grads_with_norm_", inner)
    clip_grad_norm_, weight = utils.clip_grad_norm_, torch.ones(1)
    _torch_private.wrap_clipping(lambda _: lambda parameters, *args: seen.extend(parameters))
    clip_grad_norm_([weight], 1.0)
    utils.clip_grad_value_([weight], 1.0)
    utils.clip_grads_with_norm_([weight], 1.0, weight)
    assert len(seen) == 3


def test_the_wrapper_is_given_each_local_pass(monkeypatch):
    monkeypatch.setattr(torch.autograd, "_engine_run_backward", torch.autograd._engine_run_backward)
    x, calls = torch.ones((), requires_grad=True), []
    _torch_private.around_local_passes(lambda run, call: calls.append(call) or run())
    y = 2 * x
    assert torch.autograd.grad(y, x, retain_graph=True)[0] == 2
    y.backward()
    assert [tuple(call) for call in calls] == [
        ((y,), (1,), True, False, (x,), False),
        ((y,), (1,), False, False, (), True),
    ]
