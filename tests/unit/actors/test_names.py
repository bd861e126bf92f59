"""Names, when the worker of an actor or the home of its name is lost."""

import itertools

import pytest

import mpirpc
from mpirpc import Actor, get_actor
from mpirpc.rpc._actors.names import Names
from tests.support import agents


def with_home(agent, rank):
    return next(it for it in map(str, itertools.count()) if Names.of(agent)._home(it) == rank)


@pytest.mark.parametrize("home", [0, 1, 2])
def test_a_name_is_free_once_its_worker_is_lost(home):
    with agents.running(3) as (_, three):
        Actor(2, list, name=(name := with_home(three[0], home)))
        three[2].shutdown.close(is_quiet=False)
        Actor(1, list, ([1],), name=name)
        assert get_actor(name).rpc_sync().copy() == [1]


def test_a_name_stays_taken_and_can_be_found_once_its_home_is_lost():
    with agents.running(3) as (_, three):
        actor = Actor(1, list, name=(name := with_home(three[0], 2)))
        three[2].shutdown.close(is_quiet=False)
        with pytest.raises(ValueError, match="already"):
            Actor(0, list, name=name)
        assert get_actor(name) == actor
        actor.close()
        with pytest.raises(mpirpc.DeadlineError):
            get_actor(name, 0.01)


def test_nothing_is_left_of_the_names_of_closed_actors():
    with agents.running() as (_, both):
        for name in "abcdef":
            Actor(1, list, name=name).close()
        agents.until(lambda: not any(Names.of(it)._listed or Names.of(it)._own for it in both))
        agents.shut_down(both)
