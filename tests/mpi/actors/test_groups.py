import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from mpirpc import Actor, ActorGroup, RRef, as_completed, rpc_async, rpc_sync, stats
from tests.support.peers import barrier, eventually, held_on, hold, me, peer, signal, size, token

pytestmark = pytest.mark.mpi


class Trainer:
    def __init__(self, meets=False):
        self.steps = []
        if meets:
            dist.barrier()

    def step(self, number):
        total = torch.tensor([float(number)])
        dist.all_reduce(total)
        return total.item()

    def note(self, number):
        self.steps.append(number)
        return me()

    def noted(self):
        return self.steps

    def run(self, function, *args):
        return function(*args)


class Counted:
    pickled = 0

    def __reduce__(self):
        Counted.pickled += 1
        return int, (0,)


def test_queued_steps_meet_their_own_collectives(process_group, rpc):
    if me() == 0:
        group = ActorGroup(rpc.workers(), Trainer, kwargs={"meets": True})
        with ThreadPoolExecutor(4) as threads:
            futures = list(threads.map(lambda at: group.rpc_async().step(at), range(200)))
        assert [it.wait() for it in futures] == [[at * size()] * size() for at in range(200)]
    barrier()


def drive(group, first):
    numbers = range(first, first + 100)
    with ThreadPoolExecutor(2) as threads:
        futures = list(threads.map(lambda at: group.rpc_async().step(at), numbers[:80]))
    rrefs = [group.remote().step(at) for at in numbers[80:90]]
    results = [future.wait() for future in futures] + [[it.to_here() for it in of] for of in rrefs]
    results += [group.rpc_sync().step(at) for at in numbers[90:]]
    assert results == [[at * size()] * size() for at in numbers]


def test_the_steps_of_several_workers_meet_their_own_collectives(process_group, rpc):
    if me() == 0:
        group = ActorGroup(rpc.workers(), Trainer)
        early = [group.rpc_async().step(at) for at in range(50)]
        drivers = [rpc.rpc_async(rank, drive, (group, 1000 * rank)) for rank in range(size())]
        assert [it.wait() for it in early] == [[at * size()] * size() for at in range(50)]
        torch.futures.wait_all(drivers)
    barrier()


def note_on_parts(group):
    parts = [group, group[:2], group[1:], group[0], group[::2], group[2]]
    futures = [parts[at % 6].rpc_async().note((me(), at)) for at in range(60)]
    torch.futures.wait_all(futures)


def test_slices_and_single_members_keep_one_order_and_each_workers_own(rpc):
    if me() == 0:
        group = ActorGroup([0, 1, size() - 1], Trainer)
        rpc.rpc_all(note_on_parts, (group,))
        noted = group.rpc_sync().noted()
        assert [len(it) for it in noted] == [40 * size(), 30 * size(), 40 * size()]
        for one, other in itertools.permutations(noted, 2):
            assert [it for it in one if it in other] == [it for it in other if it in one]
            assert sorted(one, key=lambda it: it[0]) == sorted(one)


def test_a_busy_member_does_not_hold_up_the_others_of_a_shared_group(rpc):
    group = rpc.rpc_sync(peer(), ActorGroup, ([me(), peer()], Trainer))
    with held_on(peer()) as name:
        group[1].rpc_async().run(hold, name)
        assert group.remote().note(0)[0].to_here() == me()
    assert group.rpc_sync().noted() == [[0], [0]]


def note_until_closed(group, name):
    for at in itertools.count():
        rrefs = group.remote().note(at)
        rpc_sync(0, signal, (name,))
        errors = [rpc_async(me(), RRef.to_here, (it,)) for it in rrefs]
        errors = [future.exception() for future in as_completed(errors)]
        if any(errors):
            return ["has been closed" in str(error) for error in errors]


def test_another_workers_call_comes_before_the_closing_on_all_members_or_on_none(rpc):
    if me() == 0:
        for _ in range(10):
            group, name = ActorGroup(rpc.workers(), Trainer), token()
            noting = rpc.rpc_async(1, note_until_closed, (group, name))
            hold(name)
            group.close()
            assert noting.wait() == [True] * size()


def test_a_group_is_a_sequence_that_travels(rpc):
    ranks = list(range(size()))
    group = ActorGroup(ranks, Trainer)
    assert [actor.owner().id for actor in group] == ranks and type(group[-1]) is Actor
    assert group[1:].rpc_sync().note("tail") == ranks[1:]
    assert [rref.to_here() for rref in group.remote().note("all")] == ranks
    noted = rpc.rpc_sync(size() - 1, lambda it: it.rpc_async().noted().wait(), (group,))
    assert noted == [["all"]] + [["tail", "all"]] * (size() - 1)
    assert list(group.alive()) == list(group)
    assert group[:0].rpc_sync().noted() == group[:0].rpc_async().noted().wait() == []
    group.close()
    with pytest.raises(rpc.MpirpcError, match="has been closed"):
        group[:1].rpc_sync().noted()
    with pytest.raises(TypeError, match="list of workers"):
        ActorGroup("worker0", Trainer)


def test_a_call_is_pickled_once_and_reaches_all_or_none(rpc):
    group, Counted.pickled = ActorGroup(rpc.workers(), Trainer), 0
    for proxy in (group.rpc_async(), group.remote(), group.rpc_sync()):
        proxy.note(Counted())
        with pytest.raises(rpc.SerializationError):
            proxy.note(it for it in ())
    assert Counted.pickled == 3
    assert group.rpc_sync().noted() == [[0, 0, 0]] * size()


@pytest.mark.rpc_options(max_calls_in_flight=4)
def test_a_full_member_holds_a_call_back_from_all(rpc):
    if me() == 0:
        group, name = ActorGroup(rpc.workers(), Trainer), token()
        group[-1].rpc_async().run(hold, name)
        for _ in range(4):
            group[-1].rpc_async().noted()
        with pytest.raises(rpc.DeadlineError, match="sent to no member"):
            group.rpc_async(timeout=0.05).note(1)
        rpc.rpc_sync(size() - 1, signal, (name,))
        assert group.rpc_sync().noted() == [[]] * size()


def fail_on_last(name):
    if me() == size() - 1:
        raise KeyError("the cause")
    hold(name)


@pytest.mark.parametrize("waits", [True, False])
def test_an_error_is_logged_at_once_and_preferred_to_timeouts(rpc, caplog, waits):
    if me() == 0:
        group, name = ActorGroup(rpc.workers(), Trainer), token()
        with pytest.raises(KeyError, match="the cause"):
            if waits:
                group.rpc_sync(timeout=2).run(fail_on_last, name)
            future = group.rpc_async(timeout=2).run(fail_on_last, name)
            assert not future.cancel()
            future.wait()
        rpc.rpc_all(signal, (name,))
        assert f"Trainer.run failed on worker{size() - 1}" in caplog.records[0].getMessage()


def test_a_members_error_in_remote_is_logged_at_once(rpc, caplog):
    if me() == 0:
        rrefs = ActorGroup([0, 0], Trainer).remote().run(int, "x")
        eventually(lambda: caplog.text.count("Trainer.run failed in a group") == 2)
        with pytest.raises(ValueError, match="invalid literal"):
            rrefs[0].to_here()


def test_a_failed_constructor_leaves_no_member(rpc):
    if me() == 0:
        with pytest.raises(ZeroDivisionError):
            ActorGroup(rpc.workers(), lambda: 1 / me())
        eventually(lambda: not any(it["actors"] for it in rpc.rpc_all(stats)))


def test_a_gradient_reaches_an_argument_as_it_was_when_the_call_was_made(rpc):
    group, x = ActorGroup([me(), peer()], Trainer), torch.tensor(1.0, requires_grad=True)
    with held_on(me()) as name:
        group[0].rpc_async().run(hold, name)
        future = group.rpc_async().run(torch.mul, doubled := x * 2, 3)
        doubled.mul_(10)
    sum(future.wait()).backward()
    assert x.grad == 2 * 2 * 3
