"""Random graphs over all ranks, against the same graph in one process."""

import copy
import functools
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import mpirpc
from mpirpc import autograd
from mpirpc.autograd.internal import grad_lock
from mpirpc.rpc._grad import nodes
from tests.support.peers import barrier, me, size, token

pytestmark = [pytest.mark.mpi, pytest.mark.filterwarnings("ignore:None of the inputs")]

WEIGHTS = 3  # on each rank

_weights = {}
_hook_calls = Counter()
_seen = {}  # the last `.grad` that a hook saw


@torch.inference_mode(False)
def weight(model, rank, number):
    """Each `model` has weights of its own, with the same values."""
    key = (model, rank, number)
    if key not in _weights:
        value = torch.linspace(0.1 * rank - 1, 1 + 0.3 * number, 3, dtype=torch.float64)
        value.requires_grad_().register_hook(lambda _: _hook_calls.update([key]))
        if number == 2 and model != "busy":
            value.register_post_accumulate_grad_hook(
                lambda it: _seen.update({key: copy.deepcopy(it.grad)})
            )
        _weights.setdefault(key, value)
    return _weights[key]


def constant(mode):
    def block(function, *inputs):
        with mode():
            outputs = function(*inputs)
        return [each.clone() for each in outputs]  # an inference tensor cannot be saved

    return block


BLOCKS = {
    "no_grad": constant(torch.no_grad),
    "inference": constant(torch.inference_mode),
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "checkpoint": functools.partial(checkpoint, use_reentrant=False),
}


def run_block(program, model, rank, is_remote, *inputs):
    """Its second output is as the last step left it, if that was a call."""
    first, second = run(program, list(inputs), model, rank, is_remote)
    is_own = any(second is each for each in inputs)
    if not is_remote and not torch.is_grad_enabled():
        second = second.detach()  # a call that hands back its argument gives a constant too
    return first * weight(model, rank, 1), second * 1 if is_own else second


def make_program(rng, inputs, depth):
    """Steps that each append to a list of values, and the places in it of two outputs."""
    steps = []
    for _ in range(rng.randrange(1, 6)):
        a, b = rng.randrange(inputs), rng.randrange(inputs)
        kind = rng.choice(["weigh", "weigh", "add", "detach", "call", "call", "call", "block"])
        if kind == "block" and depth:
            steps.append((rng.choice(list(BLOCKS)), a, b, 0, make_program(rng, 2, depth - 1)))
            inputs += 2
            continue
        if kind == "call" and depth:
            how = rng.choice(["sync", "async", "remote", "then"])
            steps.append((how, a, b, rng.randrange(size()), make_program(rng, 2, depth - 1)))
            inputs += 2
        else:
            steps.append((kind, a, b, rng.randrange(WEIGHTS), None))
            inputs += 1
    return steps, (inputs - 1, rng.randrange(inputs))


def run(program, values, model, rank, is_remote):
    steps, outputs = program
    for kind, a, b, number, inner in steps:
        a, b = values[a], values[b]
        if kind in BLOCKS:
            values += BLOCKS[kind](
                functools.partial(run_block, inner, model, rank, is_remote), a, b
            )
        elif inner is not None:
            values += call(kind, number, (inner, [a, b], model, number, is_remote))
        elif kind == "add":
            values.append(a + b)
        elif kind == "detach":
            values.append(a.detach() * b)
        else:
            values.append(torch.tanh(a * weight(model, rank, number)))
    return [values[at] for at in outputs]


def call(how, to, arguments):
    if not arguments[-1]:
        return run(*arguments)
    if how == "sync":
        return mpirpc.rpc_sync(to, run, arguments)
    if how == "async":
        return mpirpc.rpc_async(to, run, arguments).wait()
    if how == "remote":
        return mpirpc.remote(to, run, arguments).to_here()
    return mpirpc.rpc_async(to, int).then(lambda _: mpirpc.rpc_sync(to, run, arguments)).wait()


def loss_of(program, model, is_remote):
    inputs = [weight(model, me(), 0), torch.ones(3, dtype=torch.float64)]
    first, second = run(program, inputs, model, me(), is_remote)
    return (first * weight(model, me(), 1) + second).sum()


def held_here(context, model):
    try:
        gradients = autograd.get_gradients(context)
    except RuntimeError:  # the context never came here
        return {}
    mine = {key: value for key, value in _weights.copy().items() if key[0] == model}
    with grad_lock:  # another context's gradient is in `.grad` while it is being added to
        assert model == "busy" or all(value.grad is None for value in mine.values())
    assert set(map(id, gradients)) <= set(map(id, mine.values()))
    return {
        key[1:]: (gradients[value], _hook_calls[key], _seen.get(key))
        for key, value in mine.items()
        if value in gradients
    }


def check(seed, model, with_hooks):
    rng, local = random.Random(seed), token()
    programs = [make_program(rng, 2, 3) for _ in range(rng.choice([1, 1, 2]))]
    repeats = rng.choice([1, 1, 2])

    def train(backward, losses):
        for loss in losses:
            for repeat in range(repeats):
                backward(loss, retain_graph=repeat < repeats - 1)

    train(torch.Tensor.backward, [loss_of(program, local, False) for program in programs])
    with autograd.context() as context:
        losses = [loss_of(program, model, True) for program in programs]
        train(lambda loss, retain_graph: autograd.backward(context, [loss], retain_graph), losses)
        parts = mpirpc.rpc_all(held_here, (context, model))
    got = {key: value for part in parts for key, value in part.items()}
    expected = {
        key[1:]: (_weights[key].grad, _hook_calls[key])
        for key in _weights.copy()
        if key[0] == local and _weights[key].grad is not None
    }
    assert got.keys() == expected.keys(), seed
    for key, (gradient, hook_calls) in expected.items():
        torch.testing.assert_close(got[key][0], gradient, msg=f"seed {seed}, weight {key}")
        if with_hooks:
            assert got[key][1] == hook_calls, (seed, key)
            torch.testing.assert_close(got[key][2], _seen.get((local, *key)))


@pytest.mark.rpc_options(num_worker_threads=2)
def test_gradients_and_hook_calls_equal_one_processs(rpc):
    for seed in range(me(), 100, size()):
        check(seed, token(), with_hooks=True)


def test_graphs_too_large_to_be_told_in_advance_mix_with_the_others(rpc, monkeypatch):
    monkeypatch.setattr(nodes, "_MOST_NODES", 3 + me())
    for seed in range(300 + me(), 324, size()):
        check(seed, token(), with_hooks=True)


@pytest.mark.rpc_options(num_worker_threads=2)
def test_contexts_that_share_weights_run_at_once_without_mixing(rpc):
    with ThreadPoolExecutor(3) as pool:
        seeds = range(100 + me(), 148, size())
        list(pool.map(lambda seed: check(seed, "shared", with_hooks=False), seeds))


def test_local_backward_passes_beside_keep_their_own_gradients(rpc):
    weights, stop = [weight("busy", me(), at) for at in range(WEIGHTS)], threading.Event()

    def train_locally():
        while not stop.wait(0.0002):
            (7 * sum(weights)).sum().backward()
            for each in weights:
                assert each.grad.tolist() == [7, 7, 7]
                each.grad = None

    with ThreadPoolExecutor(1) as pool:
        local = pool.submit(train_locally)
        try:
            for seed in range(200 + me(), 230, size()):
                check(seed, "busy", with_hooks=False)
        finally:
            barrier()
            stop.set()
        local.result()


def test_a_leaf_can_be_sent_while_another_thread_uses_it(rpc):
    leaf, stop = torch.ones(3, requires_grad=True), threading.Event()
    node = torch.autograd.graph.get_gradient_edge(leaf).node  # only Python holds it

    def use():
        while not stop.is_set():
            leaf * 2

    with ThreadPoolExecutor(1) as pool:
        user = pool.submit(use)
        try:
            for _ in range(200):
                with rpc.autograd.context():
                    assert rpc.rpc_sync(me(), len, (leaf,)) == 3
        finally:
            stop.set()
        user.result()
    assert node.variable is leaf
