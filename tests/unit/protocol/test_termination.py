"""The end of a job, with messages delivered in any order and ranks lost at any time."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpirpc._protocol.termination import ARITY, Termination


class Job:
    """Ranks that do as `shutdown` does. Each call is work for a while, and may make two more."""

    def __init__(self, size):
        self.waves = [Termination(rank, size) for rank in range(size)]
        self.alive = set(range(size))
        self.arrived = set()
        self.sent, self.received = ([Counter() for _ in range(size)] for _ in range(2))
        self.busy = Counter()
        self.events = []  # (rank, what, ...) in no order

    def call(self, rank, route):
        for part in (route[:2], route[2:]):
            if part and part[0] not in self.waves[rank].lost:
                self.sent[rank][part[0]] += 1
                self.events.append((part[0], "call", rank, part[1:]))

    def post(self, outgoing):
        self.events += [(to, "wave", message) for to, message in outgoing]

    def lose(self, rank):
        self.alive.remove(rank)
        self.events += [(other, "loss", rank) for other in self.alive]

    def happen(self, rank, what, *details):
        if rank not in self.alive:
            return
        waves = self.waves[rank]
        if what == "arrive":
            self.call(rank, details[0])
            self.arrived.add(rank)
        elif what == "call" and details[0] not in waves.lost:
            self.received[rank][details[0]] += 1
            self.busy[rank] += 1
            self.events.append((rank, "finish", details[1]))
        elif what == "finish":
            self.call(rank, details[0])
            self.busy[rank] -= 1
        elif what == "wave":
            self.post(waves.receive(details[0]))
        elif what == "loss":
            waves.lose(details[0])
        if rank in self.arrived and not self.busy[rank]:
            self.events += [(rank, "report")] if waves.due and what != "report" else []
            if waves.due and what == "report":
                totals = (
                    sum(count for peer, count in counts[rank].items() if peer not in waves.lost)
                    for counts in (self.sent, self.received)
                )
                self.post(waves.report(*totals))
                self.events.append((rank, "look"))

    def assert_quiet(self):
        assert self.alive <= self.arrived
        for rank, what, *details in self.events:
            if rank in self.alive:
                assert what != "finish"
                assert what != "call" or details[0] not in self.alive


@settings(max_examples=300)
@given(
    st.randoms(use_true_random=True),
    st.sampled_from([1, 2, 2, 2, 3, 3, 4, ARITY + 2, 20]),
    st.sampled_from([0, 0, 1, 3]),
)
def test_every_survivor_ends_and_none_before_the_job_is_quiet(rng, size, losses):
    job = Job(size)
    for rank in range(size):
        route = [rng.randrange(size) for _ in range(rng.choice([0, 0, 5, 12]))]
        job.events.append((rank, "arrive", route))
    has_ended, now, times = False, 0.0, []
    while job.events:
        assert now < 1e6, "the waves go on for ever"
        if losses and len(job.alive) > 1 and not has_ended and rng.random() < 0.1 / size:
            losses -= 1
            job.lose(rng.choice(sorted(job.alive)))
        # Some events take far longer than a wave, as on a slow link or in a slow handler.
        times += [now + rng.random() * rng.choice([1, 1, 30]) for _ in job.events[len(times) :]]
        at = times.index(min(times))
        now = times.pop(at)
        job.happen(*job.events.pop(at))
        if not has_ended and any(waves.done for waves in job.waves):
            has_ended = True
            job.assert_quiet()
    assert all(job.waves[rank].done for rank in job.alive)


def run_quiet_job(size, lost):
    waves = {rank: Termination(rank, size) for rank in range(size) if rank not in lost}
    for each in waves.values():
        for rank in [*lost, *lost]:
            each.lose(rank)
    messages = Counter()
    while due := [rank for rank, each in waves.items() if each.due]:
        queue = [message for rank in due for message in waves[rank].report(0, 0)]
        for rank, message in queue:
            messages[rank] += 1
            queue += waves[rank].receive(message)
    assert all(each.done for each in waves.values())
    return messages


@pytest.mark.parametrize("lost", [[], [0], [99, 3, 0, 4, 50, 1], list(range(0, 100, 2))])
def test_a_quiet_job_takes_two_waves_over_a_tree_of_the_living(lost):
    messages = run_quiet_job(100, lost)
    assert messages.total() == 4 * (100 - len(lost) - 1)
    assert max(messages.values()) <= 2 * (ARITY + 1)


def test_totals_that_agree_by_chance_do_not_end_the_job():
    root, other = Termination(0, 2), Termination(1, 2)
    ((_, report),) = other.report(0, 0)
    root.receive(report)
    # The root then calls the other rank, whose handler calls back and is still running.
    ((_, verdict),) = root.report(1, 1)
    other.receive(verdict)
    assert not (root.done or other.done)
    assert other.due


def test_streams_are_closed_once_two_waves_have_found_no_other_work():
    root, other = Termination(0, 2), Termination(1, 2)

    def wave(is_unfinished, mark):
        ((_, report),) = other.report(0, 0, is_unfinished, mark)
        root.receive(report)
        ((_, verdict),) = root.report(0, 0)
        other.receive(verdict)
        closes, other.must_close_streams = other.must_close_streams, False
        return "close" if closes else "done" if other.done else "next"

    reports = [(True, 1), (True, 2), (True, 2), (False, 2), (False, 2)]
    assert [wave(*it) for it in reports] == ["next", "next", "close", "next", "done"]
