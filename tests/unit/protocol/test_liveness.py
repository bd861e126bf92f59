"""The rules of the watch, on simulated ranks that step five times a second."""

import copy
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpirpc._protocol.liveness import Liveness

TICK = 0.2


class Job:
    def __init__(self, size, warn_after=6):
        self.ranks = [Liveness(rank, size, warn_after) for rank in range(size)]
        for rank in self.ranks:
            rank.opened = 1
        self.frozen = set()
        self.warnings = []
        self.messages = 0
        self._ticks = 0
        self._told = [0] * size

    def send(self, sender, beat):
        for listener in sender.listeners:
            self.messages += 1
            self.ranks[listener].hear(sender.rank, copy.deepcopy(beat) if sender.size < 9 else beat)

    def run(self, seconds):
        for _ in range(round(seconds / TICK)):
            self._ticks += 1
            awake = [rank for rank in self.ranks if rank.rank not in self.frozen]
            beats = []
            for rank in awake:
                self.warnings += rank.advance(TICK)
                if self._ticks % 5 == 0 or self._told[rank.rank] != rank.version:
                    self._told[rank.rank] = rank.version
                    beats.append((rank, rank.beat()))
            for rank, beat in beats:
                self.send(rank, beat)


def test_a_healthy_job_names_nobody():
    job = Job(7)
    job.run(60)
    assert job.warnings == []


@settings(max_examples=25)
@given(st.integers(2, 24), st.data())
def test_a_frozen_rank_is_named_once(size, data):
    job = Job(size)
    job.frozen = {data.draw(st.integers(0, size - 1))}
    job.run(11.5)
    assert job.warnings == list(job.frozen)


def test_every_rank_of_a_frozen_host_is_named():
    job = Job(32)
    job.frozen = set(range(8, 16))
    job.run(11.5)
    assert sorted(job.warnings) == list(range(8, 16))


def test_reminders_come_when_the_silence_has_doubled_and_start_afresh_after_a_beat():
    job = Job(4)
    job.frozen = {2}
    job.run(47)
    assert job.warnings == [2, 2, 2]  # at 6, 12 and 24 s
    job.frozen = set()
    job.run(2)
    job.frozen = {2}
    job.run(7)
    assert job.warnings == [2, 2, 2, 2]


def test_a_resting_rank_is_excused_until_a_new_team_has_opened():
    job = Job(4)
    job.send(job.ranks[1], job.ranks[1].beat(resting_after=1))
    job.frozen = {1}
    job.run(30)
    assert job.warnings == []
    for rank in job.ranks:
        rank.opened = 2
    job.run(7)
    assert job.warnings == [1]


def test_an_old_beat_does_not_undo_a_newer_one():
    sender, listener = Liveness(0, 2, 6), Liveness(1, 2, 6)
    old, resting = sender.beat(), sender.beat(resting_after=0)
    listener.hear(0, resting)
    listener.hear(0, old)
    assert listener.is_resting(0)


def test_a_rank_that_was_suspended_itself_blames_nobody():
    rank = Liveness(0, 4, 6)
    assert rank.advance(3600) == []


@settings(max_examples=25)
@given(st.integers(5, 40), st.data())
def test_news_reaches_everyone_past_a_frozen_rank(size, data):
    job = Job(size, warn_after=math.inf)
    leaver, frozen = data.draw(
        st.lists(st.integers(0, size - 1), min_size=2, max_size=2, unique=True)
    )
    job.frozen = {frozen}
    job.ranks[leaver].exit({77})
    job.run(TICK * (size.bit_length() + 1))
    for rank in job.ranks:
        if rank.rank != frozen:
            assert [r for r in range(size) if rank.has_exited(r)] == [leaver]
            assert rank.news.deserted == {77: 1 << leaver}


@pytest.mark.parametrize("size", [2, 16, 1024])
def test_a_period_costs_size_times_its_logarithm_in_messages(size):
    job = Job(size)
    job.run(1)
    assert job.messages == size * math.log2(size)
