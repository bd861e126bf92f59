from random import Random

import pytest

from mpirpc._protocol.step_log import Step, StepLog, Trainer, to_catch_up

OWNERS = (0, 1, 2)


@pytest.mark.parametrize("seed", range(50))
def test_owners_that_stop_at_any_moments_catch_up_to_the_same_steps(seed):
    random, numbers = Random(seed), iter(range(1000))
    logs, taken = [StepLog("sgd", owner) for owner in OWNERS], [set() for _ in OWNERS]
    in_flight, stopped = [], set()

    def deliver(step, owner):
        in_flight.remove((step, owner))
        logs[owner].record(step, is_taken=True)
        taken[owner].add(step)

    while len(stopped) < len(OWNERS):
        trainer = Trainer(random.randrange(2), random.randrange(2))
        if all(step.trainer != trainer for step, _ in in_flight):
            step = Step("sgd", trainer, next(numbers), OWNERS)
            in_flight += [(step, owner) for owner in OWNERS]
        if (message := random.choice(in_flight))[1] not in stopped:
            deliver(*message)
        if random.random() < 0.05:
            stopped.add(random.choice(OWNERS))
    steps, before = to_catch_up(logs), set().union(*taken)
    for log in logs:
        for step in log.lacks(steps):
            deliver(step, log.owner)
    assert taken == [before] * len(OWNERS) and not to_catch_up(logs)


def test_a_step_that_failed_matters_only_if_another_owner_took_it_and_only_until_the_next():
    first, second = (Step("sgd", Trainer(0, 0), number, (0, 1)) for number in (1, 2))
    logs = [StepLog("sgd", 0), StepLog("sgd", 1), StepLog("another", 1), StepLog("sgd", 2)]
    logs[0].record(first, is_taken=False)
    assert not to_catch_up(logs)
    logs[1].record(first, is_taken=True)
    logs[1].record(first, is_taken=False)  # the trainer gives up on all owners
    assert to_catch_up(logs) == logs[0].failures == {first} and not logs[1].failures
    for log in logs[:2]:
        log.record(second, is_taken=True)
    assert not to_catch_up(logs)
