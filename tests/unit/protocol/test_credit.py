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


@given(st.randoms(use_true_random=True), st.integers(1, 40))
def test_a_cancelled_call_gives_its_credit_back_once(rng, window):
    credit, queued, cancellable = Credit(window), deque(), []
    for call in range(200):
        assert credit.available > 0 or any(asks for _, asks in queued), "stuck"
        action = rng.choice(["send", "send", "start", "cancel"])
        if action == "send" and credit.available > 0:
            cancellable.append((credit.batch, size := rng.randint(0, 3 * BYTES_PER_CREDIT)))
            queued.append((call, credit.spend(call, size)))
        elif action == "start" and queued and (first := queued.popleft())[1]:
            credit.started(first[0])
        elif action == "cancel" and cancellable:
            credit.refund(*cancellable.pop(rng.randrange(len(cancellable))))
        assert credit.available <= window
    for batch, size in cancellable:
        credit.refund(batch, size)
    assert credit.available == window
