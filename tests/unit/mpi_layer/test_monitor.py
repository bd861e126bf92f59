"""What a monitor sends to a rank that receives nothing, and what that rank learns afterwards."""

import pytest

from mpirpc._mpi import registry
from mpirpc._mpi.health.monitor import Monitor
from mpirpc._mpi.mailbox import LIMIT, RankMailbox
from mpirpc._process.processes import Process
from tests.support import memory_mpi

MOST = 4  # sends to one rank; MPICH has buffers for 64 to all ranks together


@pytest.fixture
def job():
    with memory_mpi.Job(3) as job:
        yield job


@pytest.fixture
def monitors(job):
    processes = [Process(f"host{rank}", "", 1) for rank in range(job.size)]
    return [Monitor(team.comm, team.comm, team.job_ranks, processes) for team in job.teams()]


def roll_call(asker, ranks, running, team=(), full=True):
    number = asker.ask(ranks, team, full)
    for monitor in (*running, asker):
        monitor.poll()
    return asker.end_roll_call(number, ranks, team, full)


def test_messages_that_had_to_wait_arrive_in_order_and_only_the_last_of_a_topic(job):
    sender, receiver = (RankMailbox(team.comm) for team in job.teams()[:2])
    for number in range(100):
        sender.send(1, number)
    for number in range(100):
        sender.send(1, f"news {number}", "news")
    sender.send(1, "never mind", "other")
    assert sender.withdraw(1, "other") and job.unmatched(1) == LIMIT
    arrived = []
    while sender.behind():
        arrived += receiver.receive()
    assert arrived == [(0, message) for message in [*range(100), "news 99"]]


def test_roll_calls_news_and_rests_do_not_pile_up_at_a_frozen_rank(job, monitors):
    first, frozen, healthy = monitors
    for turn in range(1, 50):
        first.wake()
        first.liveness.learn(first.liveness.news._replace(warnings={1: turn}))
        assert list(roll_call(first, [1, 2], [healthy])) == [2]
        first.rest()
        healthy.liveness.learn(first.liveness.news)
    assert job.unmatched(1) <= 2 * MOST  # from two ranks

    first.wake()
    frozen.poll()
    assert list(roll_call(first, [1, 2], [frozen, healthy])) == [1, 2]
    assert frozen.liveness.news.warnings == {1: 49}


@pytest.mark.parametrize("opens_teams_with_it", [False, True])
def test_a_rank_that_was_behind_does_not_take_one_at_rest_for_frozen(monitors, opens_teams_with_it):
    first, late, _ = monitors
    for _ in range(20):
        first.wake()
        if opens_teams_with_it:
            first.opens = late.liveness.opened = first.opens + 1
            first.note_running([0, 1, 2])
        for _ in range(5):
            roll_call(first, [1], [])
        first.rest()
    late.poll()
    assert late.liveness.is_resting(0)


def test_a_rank_that_was_behind_still_hears_that_a_collective_failed(job, monitors):
    first, late, _ = monitors
    team = job.teams()[1]
    for _ in range(10):
        roll_call(first, [1], [])
    roll_call(first, [1], [], team.id, full=False)
    first.rest()
    late.poll()
    assert team.id in registry._missed
