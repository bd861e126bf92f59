import gc
from concurrent.futures import ThreadPoolExecutor

import pytest

import mpirpc
from mpirpc import Actor, get_actor
from tests.support.peers import eventually, held_on, hold, me, peer, stat, token, world

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("rpc")]

built = []


def append_through(name, item):
    get_actor(name).rpc_sync().append(item)


def test_every_worker_finds_an_actor_that_only_its_name_keeps_alive():
    name = token()
    finding = mpirpc.rpc_all_async(append_through, (name, 1))
    Actor(peer(), list, name=name)
    gc.collect()
    count = len(finding.wait())
    assert get_actor(name).rpc_sync().copy() == [1] * count


def test_a_taken_name_raises_builds_nothing_and_leaves_its_actor():
    name = token()
    first = Actor(peer(), list, ([1],), name=name)
    for rank in (me(), peer()):
        with pytest.raises(ValueError, match=rf"worker{peer()}.*has the name '{name}' already"):
            Actor(rank, note_building, name=name)
    assert not any(mpirpc.rpc_all(was_built))
    assert get_actor(name) == first and first.rpc_sync().copy() == [1]


def note_building():
    built.append(True)


def was_built():
    return bool(built)


@pytest.mark.parametrize("end", [Actor.close, Actor.kill])
def test_a_name_is_free_as_soon_as_its_actor_has_ended_or_has_failed_to_be_built(end):
    name = token()
    for number in range(10):
        with pytest.raises(TypeError):
            Actor(peer(number + 1), list, (0,), name=name)
        actor = Actor(peer(number), list, ([number],), name=name)
        assert get_actor(name).rpc_sync().copy() == [number]
        end(actor)
    with pytest.raises(mpirpc.DeadlineError, match=f"no actor has the name '{name}' after 0.01 s"):
        get_actor(name, timeout=0.01)


def test_of_many_claims_at_once_exactly_one_is_granted():
    def get_or_make(name):
        try:
            return Actor(me(), list, name=name), 1
        except ValueError:
            return get_actor(name), 0

    names = world().bcast([token() for _ in range(8)])
    with ThreadPoolExecutor(3) as threads:
        found = [*threads.map(get_or_make, [name for name in names for _ in range(3)])]
    for actor, is_maker in found:
        actor.rpc_sync().append(is_maker)
    eventually(world().Ibarrier().Test)
    for name in names:
        assert sorted(get_actor(name).rpc_sync().copy()) == [0] * (3 * world().size - 1) + [1]


def test_an_actor_is_found_only_once_it_is_built_and_diagnose_names_the_wait():
    name = token()
    with ThreadPoolExecutor(2) as threads, held_on(peer()) as gate:
        threads.submit(Actor, peer(), hold, (gate, [7]), name=name)
        found = threads.submit(get_actor, name, 0)
        eventually(lambda: stat(peer(), "actors"))
        eventually(lambda: f"waits for an actor named '{name}'" in mpirpc.diagnose())
        assert not found.done()
    assert found.result().rpc_sync().copy() == [7]


def test_bad_names():
    with pytest.raises(TypeError, match="is a string"):
        Actor(0, list, name=1)
    with pytest.raises(ValueError, match="empty"):
        get_actor("")
