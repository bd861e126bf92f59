"""Code that goes by value changes nothing that is there, and loses no update in silence."""

import asyncio
import collections
import dataclasses
import enum
import functools
import random

import numpy as np
import pytest
import torch
from torch import nn

import mpirpc
from mpirpc.nn import RemoteModule
from tests.support.models import driver

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("rpc")]

model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
log = []
counter = 0
X = torch.arange(8.0).view(4, 2)


def echo(value):
    return value


@driver
def test_an_instance_that_comes_back_leaves_its_class_alone():
    kept = []

    class Record:
        def keep(self, number):
            kept.append(number)

    class Child(Record):
        pass

    method = Record.keep
    back = mpirpc.rpc_sync(1, echo, (Child(),))
    back.keep(1), Record().keep(2)
    assert type(back) is Child and Record.keep is method and kept == [1, 2]


@pytest.mark.parametrize("make", [int, np.array, torch.tensor, mpirpc.RRef])
@driver
def test_each_actor_keeps_what_its_class_had_captured(make):
    class Base:
        def get(self):
            return int(scale.to_here() if isinstance(scale, mpirpc.RRef) else scale)

    class Scaler(Base):
        pass

    actors = []
    for number in (1, 10, 1):
        scale = make(number)
        actors.append(mpirpc.Actor(1, Scaler))
    assert [actor.rpc_sync().get() for actor in actors] == [1, 10, 1]
    for actor in actors:
        actor.close()


@driver
def test_an_unchanged_class_is_one_class_on_the_callee():
    table = torch.ones(3)

    class Colour(enum.Enum):
        RED = 1

    @dataclasses.dataclass
    class Point:
        colour: Colour

        def total(self):
            return table.sum()

    first = mpirpc.remote(1, echo, (Point,))
    first.to_here()
    kept = mpirpc.remote(1, Point, (Colour.RED,))

    def compare(point):
        own = kept.local_value()
        return own == point and own.colour is Colour.RED and type(own) is first.local_value()

    futures = [mpirpc.rpc_async(1, compare, (Point(Colour.RED),)) for _ in range(8)]
    assert all(future.wait() for future in futures) and kept.to_here() == Point(Colour.RED)


class Tally:
    def __init__(self):
        self._count, self._cache = 0, {}

    def add(self):
        self._count += 1

    @functools.cached_property
    def doubled(self):
        return self._cache.setdefault("doubled", 2 * self._count)


def updates():
    """Functions that change what they have captured, each with that variable's name."""
    seen, array, tally, rng, total = {}, np.zeros(1 << 16), Tally(), random.Random(0), 0
    layer, steps = nn.Linear(2, 2), iter([1, 2])

    def add():
        nonlocal total
        total += 1

    def assign():
        global counter
        counter += 1

    async def later():
        await asyncio.sleep(0)
        log.append(1)

    class Keeper:
        def __call__(self):
            seen["called"] = True

    return {
        "load": (lambda: model[0].load_state_dict(nn.Linear(2, 2).state_dict()), "model"),
        "data": (lambda: model[0].bias.data.add_(1).sum(), "model"),
        "mode": (lambda: model.eval(), "model"),
        "statistics": (lambda: model(X), "model"),
        "gradient": (lambda: model[0](X).sum().backward(), "model"),
        "list": (lambda: log.append(1), "log"),
        "async": (later, "log"),
        "nested": (functools.partial(lambda f: f(), lambda: log.append(1)), "log"),
        "global": (assign, "counter"),
        "nonlocal": (add, "total"),
        "dict": (lambda: seen.update(a=1), "seen"),
        "array": (lambda: array.fill(1), "array"),
        "object": (lambda: tally.add(), "tally"),
        "generator": (lambda: rng.random(), "rng"),
        "iterator": (lambda: next(steps), "steps"),
        "layer": (lambda: layer.reset_parameters(), "layer"),
        "method": (Keeper(), "seen"),
    }


@pytest.mark.parametrize("which", updates())
@driver
def test_a_lost_update_raises_and_names_its_variable(which):
    function, name = updates()[which]
    with pytest.raises(mpirpc.MpirpcError, match=f"'{name}'"):
        mpirpc.rpc_sync(1, function)


@driver
def test_so_it_does_in_remote_a_task_and_a_stream():
    def items():
        yield 1
        log.append(1)

    with mpirpc.Executor([1]) as executor:
        for run in (
            lambda: mpirpc.remote(1, lambda: log.append(1)).to_here(),
            lambda: executor.submit(lambda: log.append(1)).result(),
            lambda: list(executor.map(lambda x: log.append(x), range(4), chunksize=2)),
            lambda: list(mpirpc.rpc_stream(1, items)),
        ):
            with pytest.raises(mpirpc.MpirpcError, match="has changed 'log'"):
                run()


@driver
def test_code_that_only_reads_or_that_returns_what_it_changed_goes_on_working():
    layer, lstm, tally, names = nn.Linear(2, 2), nn.LSTM(2, 2), Tally(), collections.deque("ab")
    sparse, box, remote = X.to_sparse(), mpirpc.RRef([]), RemoteModule("rank:0", nn.Dropout)

    def gradient():
        layer.eval()(X).sum().backward()
        return layer.bias.grad

    def trained():
        nn.init.ones_(layer.bias)
        return {"model": layer}

    class Owner:
        def __init__(self):
            self.layer = layer.double()

    call = functools.partial(mpirpc.rpc_sync, 1)
    assert torch.equal(call(lambda: model[0](X)), model[0](X))
    assert torch.equal(call(lambda: lstm(X)[0]), lstm(X)[0])
    assert call(lambda: (tally.doubled, "".join(names), sparse.sum().item())) == (0, "ab", 28)
    assert call(gradient).tolist() == [4, 4] and call(trained)["model"].bias.tolist() == [1, 1]
    assert torch.equal(call(lambda: box.rpc_sync().append(1) or remote.eval()(X)), X)
    assert box.local_value() == [1]
    mpirpc.Actor(1, Owner).close()


def test_a_bound_method_that_only_changes_its_copy_raises(rpc):
    model, other = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    for method, argument in [
        (model.load_state_dict, other.state_dict()),
        ([].append, 1),
        ({}.update, {1: 2}),
        (random.seed, 1),
    ]:
        with pytest.raises(mpirpc.MpirpcError, match="has changed its object, and that change is"):
            rpc.rpc_sync(1, method, (argument,))
    assert rpc.rpc_sync(1, {1: 2}.get, (3,)) is None
    assert rpc.rpc_sync(1, torch.ones(1).add_, (1,)).tolist() == [2]
    assert not rpc.rpc_sync(1, model.eval).training
