import itertools

import pytest
import torch

import mpirpc
from mpirpc import ActorGroup
from tests.support.peers import held_on, hold, me, peer, signal

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("rpc")]


class Worker:
    def __init__(self):
        self.seen = []

    def divide(self, a, b):
        self.seen.append(a)
        return a / b

    def wait_at_zero(self, number, name):
        self.seen.append(number)
        return number or hold(name, number)

    def take_seen(self):
        return self.seen


@pytest.fixture
def group(rpc):
    group = ActorGroup([peer(), peer(), me()], Worker)
    yield group
    group._members = ()  # pytest keeps a fixture's value until after the check for leaks


def test_results_are_in_order_and_each_item_runs_once_as_it_was_when_it_was_read(group):
    def reused(buffer):
        for number in range(50):
            yield buffer.fill_(number)

    results = group.map("divide", reused(torch.empty(50_000)), itertools.repeat(2))
    assert [float(it[-1]) for it in results] == [number / 2 for number in range(50)]
    assert sum(map(len, group.rpc_sync().take_seen())) == 50
    assert [*group.map("divide", [], [])] == []


def test_no_item_waits_behind_a_slow_one(group):
    with held_on(peer()) as name:
        results = group.map("wait_at_zero", range(20), itertools.repeat(name), unordered=True)
        assert sorted(itertools.islice(results, 19)) == [*range(1, 20)]
    assert [*results] == [0] and group[0].rpc_sync().take_seen() == [0]


def test_buffersize_bounds_what_is_read_of_an_endless_input(group):
    numbers = itertools.count()
    with held_on(peer()) as name:
        results = group.map("wait_at_zero", numbers, itertools.repeat(name), buffersize=2)
        mpirpc.rpc_sync(peer(), signal, (name,))
        assert [*itertools.islice(results, 10)] == [*range(10)]
    results.close()
    assert next(numbers) == 12


@pytest.mark.parametrize(
    ("divisors", "error"),
    [
        (lambda: [1] * 7 + [0] + [1] * 7, ZeroDivisionError),
        (lambda: [1] * 7 + [(it for it in ())], mpirpc.SerializationError),
        (lambda: (([1] * 7)[at] for at in range(9)), IndexError),
    ],
    ids=["method", "pickling", "input"],
)
def test_an_error_comes_after_the_results_before_it(group, divisors, error):
    results = group.map("divide", itertools.count(), divisors())
    assert [*itertools.islice(results, 7)] == [*range(7)]
    with pytest.raises(error):
        next(results)
    assert [*results] == [] and [*group.map("divide", [4], [2])] == [2]


def test_bad_arguments(group):
    with pytest.raises(TypeError, match="name of a method"):
        group.map(Worker.divide, [1])
    with pytest.raises(ValueError, match="buffersize"):
        group.map("divide", [1], buffersize=0)
    with pytest.raises(ValueError, match="at least one member"):
        group[:0].map("divide", [1])
