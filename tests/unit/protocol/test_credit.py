from collections import deque

from hypothesis import given
from hypothesis import strategies as st

from mpirpc._protocol.credit import BYTES_PER_CREDIT, Credit


@given(st.randoms(use_true_random=True), st.integers(1, 40), st.sampled_from([0, 3, 100]))
def test_the_callees_queue_is_bounded_and_the_caller_is_never_stuck(rng, window, largest):
    credit, queued, notices, sent = Credit(window), deque(), [], 0
    while sent < 200:
        assert credit.available > 0 or notices or any(asks for _, asks, _ in queued), "stuck"
        action = rng.choice(["send", "send", "start", "notice"])
        if action == "send" and credit.available > 0:
            assert len(queued) < window
            assert sum(size for _, _, size in queued) < window * BYTES_PER_CREDIT
            size = rng.randint(0, largest * BYTES_PER_CREDIT)
            queued.append((sent, credit.spend(sent, size), size))
            sent += 1
        elif action == "start" and queued:
            call, asks, _ = queued.popleft()
            notices += [call] * asks
        elif action == "notice" and notices:
            credit.started(notices.pop(rng.randrange(len(notices))))
        assert credit.available <= window


def test_small_calls_need_few_notices():
    credit = Credit(4096)
    assert sum(credit.spend(call, 100) for call in range(4096)) == 4
    assert credit.available == 0
