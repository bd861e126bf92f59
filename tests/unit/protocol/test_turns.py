from collections import deque

from hypothesis import given
from hypothesis import strategies as st

from mpirpc._protocol.turns import Turns


@given(st.randoms(use_true_random=True), st.integers(1, 4))
def test_each_workers_calls_start_once_and_in_order_until_the_close(rng, workers):
    """Workers' channels interleave at random, and a lost worker's last calls never come."""
    kinds = ["plain"] * 20 + ["coroutine"] * 10 + ["close"]
    channels = [deque((it, at, rng.choice(kinds)) for at in range(15)) for it in range(workers)]
    turns, arrived, ran, refused, waiting = Turns(), [], [], [], 0
    while any(channels) or not turns.is_idle:
        action, channel = (
            rng.choice(["arrive"] * 9 + ["turn", "finish"] * 6 + ["lose"]),
            rng.choice(channels),
        )
        if action == "arrive" and channel:
            arrived.append(channel.popleft())
            if not turns.accept(arrived[-1]):
                refused.append(arrived[-1])
        elif action == "lose":
            channel.clear()
        elif action == "finish" and waiting:
            waiting -= 1
            turns.unfinished -= 1
        elif action == "turn" and (call := turns.start_next()):
            if turns.is_closed:
                refused.append(call)
                continue
            ran.append(call)
            turns.is_closed = call[2] == "close"
            waiting += call[2] == "coroutine"
            turns.unfinished += call[2] == "coroutine"
        assert not (turns.has_ended and (waiting or turns.queue))
    closes = [at for at, call in enumerate(arrived) if call[2] == "close"]
    last = closes[0] + 1 if closes else len(arrived)
    assert (ran, refused) == (arrived[:last], arrived[last:])
    assert turns.start_next() is None and turns.has_ended == bool(closes)
