import math

from hypothesis import given
from hypothesis import strategies as st

from mpirpc._protocol.deadlines import Deadlines


@given(st.randoms(use_true_random=True), st.sampled_from([1, 50, 10_000]))
def test_calls_expire_once_on_time_and_in_order(rng, longest):
    deadlines, live, now = Deadlines(), {}, 0
    for call in range(300):
        live[call] = now + rng.randint(0, longest)
        deadlines.add(call, live[call])
        if rng.random() < 0.85:  # answers come in any order, and some after the deadline
            answered = rng.choice([*live, rng.randint(0, call)])
            live.pop(answered, None)
            deadlines.cancel(answered)
        if rng.random() < 0.2:
            now += rng.randint(0, 5)
            due = sorted((at, each) for each, at in live.items() if at <= now)
            assert deadlines.expire(now) == [each for _, each in due]
            live = {each: at for each, at in live.items() if at > now}
            assert deadlines.next() > now
        assert len(deadlines) == len(live)
        assert deadlines.next() <= min(live.values(), default=math.inf)
        deadlines.check_invariants()


def test_answered_calls_do_not_pile_up_behind_a_slow_one():
    deadlines = Deadlines()
    deadlines.add(0, 1.0)
    for call in range(1, 1000):
        deadlines.add(call, 2.0)
        deadlines.cancel(call)
    deadlines.check_invariants()
    assert deadlines.expire(3.0) == [0]
    assert deadlines.next() == math.inf
