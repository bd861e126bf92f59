import copy
import pickle
import random
import weakref

import pytest
import torch

import mpirpc
from tests.support.peers import (
    barrier,
    echo,
    event,
    eventually,
    held_on,
    hold,
    me,
    peer,
    signal,
    size,
    stat,
    token,
)

pytestmark = [pytest.mark.mpi, pytest.mark.near_mpi]


class Counter:
    def __init__(self, freed=None):
        self.count = 0
        if freed:
            weakref.finalize(self, signal, freed)

    def add(self, amount=1):
        self.count += amount
        return self.count


def is_set(name):
    return event(name).is_set()


def test_an_owners_rref_is_the_value_itself(rpc):
    value = Counter()
    rref = rpc.RRef(value)
    assert rref.is_owner() and rref.confirmed_by_owner()
    assert (rref.owner(), rref.owner_name()) == (rpc.get_worker_info(), f"worker{me()}")
    assert rref.local_value() is rref.to_here() is value
    assert rpc.rpc_sync(peer(), echo, (rref,)).local_value() is value
    assert rpc.remote(me(), Counter).local_value().count == 0


def test_a_users_rref_gives_copies(rpc):
    rref = rpc.remote(peer(), Counter)
    assert not rref.is_owner()
    assert (rref.owner(), rref.owner_name()) == (rpc.get_worker_info(peer()), f"worker{peer()}")
    assert rref.to_here().add() == rref.to_here().add() == 1
    assert rpc.rpc_sync(peer(), lambda r: (r.is_owner(), r.local_value().add()), (rref,)) == (1, 1)
    assert rref.to_here().count == 1
    assert rpc.rpc_sync(peer(2), echo, (rref,)) == rref
    with pytest.raises(RuntimeError, match="to_here"):
        rref.local_value()


def test_proxies_run_methods_on_the_owner(rpc):
    for rref in (rpc.remote(peer(), Counter), rpc.RRef(Counter())):
        assert rref.rpc_sync().add() == 1
        assert rref.rpc_async().add(amount=2).wait() == 3
        result = rref.remote().add(3)
        assert (result.to_here(), result.owner()) == (6, rref.owner())
        with pytest.raises(AttributeError, match="subtract"):
            rref.rpc_sync().subtract()


def test_an_rref_is_usable_before_its_value_is_made(rpc):
    with held_on(peer()) as name:
        rref = rpc.remote(peer(), hold, (name, [5]))
        futures = [rpc.rpc_async(rank, rpc.RRef.to_here, (rref,)) for rank in range(size())]
        method = rref.rpc_async().copy()
        assert not any(future.done() for future in [*futures, method])
    assert torch.futures.wait_all([*futures, method]) == [[5]] * (size() + 1)
    eventually(rref.confirmed_by_owner)
    assert all(rpc.rpc_all(rpc.RRef.confirmed_by_owner, (rref,)))


def test_plain_pickle_refuses_an_rref(rpc):
    for refuse in (pickle.dumps, copy.deepcopy):
        with pytest.raises(RuntimeError, match="only be pickled when using RPC"):
            refuse(rpc.RRef(1))


_kept = {}


def keep(name, rref):
    _kept[name] = rref


def use_and_drop(name):
    return _kept.pop(name).rpc_sync().add()


def test_a_value_lives_as_long_as_any_rank_holds_it(rpc):
    freed, witness = token(), token()
    rref = rpc.remote(peer(), Counter, (freed,))
    rpc.rpc_all(keep, (freed, rref))
    del rref
    for rank in range(size()):
        rpc.remote(peer(), Counter, (witness + str(rank),))
        rpc.rpc_sync(peer(), hold, (witness + str(rank),))  # releases have had their turn
        assert not rpc.rpc_sync(peer(), is_set, (freed,))
        assert rpc.rpc_sync(peer(rank), use_and_drop, (freed,)) == rank + 1
    rpc.rpc_sync(peer(), hold, (freed,))


def test_rrefs_inside_values_are_freed_with_them(rpc):
    freed = token()
    rref = rpc.remote(peer(), Counter, (freed,))
    for step in range(6):
        rref = rpc.remote(peer(step), echo, ({"inner": rref},))
    inner = rref
    for _ in range(6):
        inner = inner.to_here()["inner"]
    assert inner.rpc_sync().add() == 1
    del rref, inner
    assert rpc.rpc_sync(peer(), hold, (freed, True))


def wander(rref, expected, route):
    if route:
        return mpirpc.rpc_async(route[0], wander, (rref, expected, route[1:])).wait()
    return rref.to_here() == expected


def test_rrefs_passed_at_random_and_dropped_at_once_are_all_freed(rpc):
    rng, futures = random.Random(me()), []
    for at in range(60):
        route = [rng.randrange(size()) for _ in range(rng.randrange(1, 5))]
        rref = rpc.remote(rng.randrange(size()), echo, (at,)) if at % 3 else rpc.RRef(at)
        futures.append(rpc.rpc_async(route[0], wander, (rref, at, route[1:])))
    del rref
    assert all(torch.futures.wait_all(futures))
    barrier()
    eventually(lambda: rpc.stats()["owned_rrefs"] == rpc.stats()["held_rrefs"] == 0)


def test_stats_count_owned_and_held_rrefs(rpc):
    if me() == 0:
        rrefs = [rpc.remote(1, int) for _ in range(500)]
        assert rrefs[-1].to_here() == 0
        assert (rpc.stats()["held_rrefs"], stat(1, "owned_rrefs")) == (500, 500)
        del rrefs
        eventually(lambda: (rpc.stats()["held_rrefs"], stat(1, "owned_rrefs")) == (0, 0))


def test_backward_from_an_rref(rpc):
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    rpc.RRef(x.square().sum()).backward()
    assert x.grad.tolist() == [2, 4]
    with rpc.autograd.context() as context:
        loss = rpc.remote(peer(), torch.dot, (x, x))
        loss.backward(context, retain_graph=True)
        loss.backward(context)
        assert rpc.autograd.get_gradients(context)[x].tolist() == [4, 8]
        with pytest.raises(RuntimeError, match="dist_autograd_ctx_id"):
            loss.backward()
        with pytest.raises(RuntimeError, match="should contain a tensor"):
            rpc.remote(peer(), int).backward(context)
