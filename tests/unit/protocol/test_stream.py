from hypothesis import given
from hypothesis import strategies as st

from mpirpc._protocol.stream import ConsumerWindow, ProducerWindow


@given(st.randoms(use_true_random=True), st.integers(1, 20))
def test_the_producer_is_bounded_and_never_stuck_in_any_order_of_words(rng, ahead):
    made, taken, reports, told = ProducerWindow(ahead), ConsumerWindow(ahead), [], 0
    while taken.count < 100:
        assert made.count < made.limit or taken.count < made.count or reports, "stuck"
        action = rng.choice(["make", "take", "hear", "hear again"])
        if action == "make" and made.count < made.limit:
            made.count += 1
        elif action == "take" and taken.count < made.count:
            if taken.count + 1 >= taken.report_at:
                reports.append(taken.next_report())
                told += 1
            taken.count += 1
        elif action == "hear" and reports:
            made.on_taken(reports.pop(rng.randrange(len(reports))))
        elif reports:
            made.on_taken(rng.choice(reports))
        assert made.count - taken.count <= ahead
    assert told == 100 // max(1, ahead // 2)
