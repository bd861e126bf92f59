"""Keeps the commonest operations cheap, by counting messages and Python calls, with no clock.

Only mpirpc's own functions count, and none that polls or waits, since timing decides how often
those run. Raise a limit here only for a change that is worth making every such operation slower.
"""

import os
import sys

import pytest
import torch

import mpirpc
from mpirpc import autograd
from mpirpc._protocol import wire
from mpirpc.nn import RemoteModule
from mpirpc.optim import DistributedOptimizer
from mpirpc.rpc._calls.callee import Callee
from mpirpc.rpc._calls.caller import before_calls
from mpirpc.rpc._calls.endpoint import Endpoint
from tests.support.peers import barrier, echo, me

pytestmark = pytest.mark.mpi

PACKAGE = os.path.dirname(mpirpc.__file__)
TIMED = {"wait_in_critical_section", "caller_polls", "end_nap", "send", "release_rrefs"}
counts = {"calls": 0, "messages": 0}


def counted(function, *args):
    skipped = []

    def note(frame, event, _):
        if event == "return" and skipped and skipped[-1] is frame:
            skipped.pop()
        elif event == "call" and not skipped and frame.f_code.co_filename.startswith(PACKAGE):
            counts["calls"] += 1
            if frame.f_code.co_name in TIMED:
                skipped.append(frame)

    sys.setprofile(note)
    try:
        return function(*args)
    finally:
        sys.setprofile(None)


def read_counts():
    return counts["calls"], counts["messages"]


def nothing():
    pass


class Counter:
    def get(self):
        return 0


def empty_call():
    return lambda: mpirpc.rpc_sync(1, nothing)


def actors_call():
    actor = mpirpc.Actor(1, Counter)
    return lambda: actor.rpc_sync().get()


def small_tensor():
    tensor = torch.ones(1024)
    return lambda: mpirpc.rpc_sync(1, echo, (tensor,))


def step_in_a_context():
    layer, x = RemoteModule("rank:1", torch.nn.Linear, (4, 4)), torch.ones(4)
    optimizer = DistributedOptimizer(torch.optim.SGD, layer.remote_parameters(), lr=0.1)

    def step():
        with autograd.context() as context:
            autograd.backward(context, [layer(x).sum()])
            optimizer.step(context)

    return step


def ordinary_step():
    layer, x = RemoteModule("rank:1", torch.nn.Linear, (4, 4)), torch.ones(4)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)

    def step():
        optimizer.zero_grad()
        layer(x).sum().backward()
        optimizer.step()

    return step


@pytest.fixture(autouse=True)
def no_hook_of_earlier_tests():
    """A process's first stand-in adds a hook to every later call, and that would be counted."""
    hooks = before_calls.copy()
    before_calls.clear()
    yield
    before_calls[:] = before_calls or hooks


def cost_of(operation):
    """Return the calls and the messages of both ranks, with those of reading the peer's counts."""
    before = [*mpirpc.rpc_sync(1, read_counts), *read_counts()]
    counted(operation)
    after = [*mpirpc.rpc_sync(1, read_counts), *read_counts()]
    there, sent_there, here, sent_here = (new - old for new, old in zip(after, before, strict=True))
    return there + here, sent_there + sent_here


@pytest.mark.parametrize(
    ("prepare", "most_calls", "messages"),
    [
        (empty_call, 25, 2),
        (actors_call, 33, 2),
        (small_tensor, 35, 2),
        (step_in_a_context, 255, 6),
        (ordinary_step, 585, 10),
    ],
)
def test_cost(rpc, monkeypatch, prepare, most_calls, messages):
    run, send = Callee._run, Endpoint.send

    def count_message(self, to, kind, *args, **kwargs):
        counts["messages"] += kind != wire.ASK_CREDIT
        send(self, to, kind, *args, **kwargs)

    def run_counted(self, request, depth):
        is_reading = b"read_counts" in bytes(request.unread[0].body)
        run(self, request, depth) if is_reading else counted(run, self, request, depth)

    monkeypatch.setattr(Endpoint, "send", count_message)
    monkeypatch.setattr(Callee, "_run", run_counted)
    barrier()
    try:
        if me() == 0:
            operation = prepare()
            calls, sent = min(cost_of(operation) for _ in range(20))
            assert sent - 2 == messages  # less a call of `read_counts` and an answer to one
            assert calls <= most_calls
    finally:
        barrier()
