import random
from dataclasses import dataclass

import pytest

from mpirpc._protocol.admission import INCREMENT, PAUSE_SECONDS, Admission


@dataclass(eq=False)
class Handler:
    is_running: bool = False
    waits: int = 0


@pytest.mark.parametrize("seed", range(20))
def test_the_counts_are_those_of_the_handlers_under_any_order_of_events(seed):
    rng, admission, known = random.Random(seed), Admission(3, 5), []
    for _ in range(400):
        step, some = rng.randrange(5), rng.choice(known) if known else Handler()
        if step == 0:
            rng.choice([admission.nested, admission.fresh]).append(Handler())
        elif step == 1:
            expected = None
            if admission.computing < 3 and admission.nested:
                expected = admission.nested[0]
            elif admission.computing < 3 and admission.fresh and admission.waiting < 5:
                expected = admission.fresh[0]
            assert admission.can_start() == (expected is not None)
            assert admission.start_next() is expected
            known += [expected] if expected else []
        elif step == 2 and some.is_running:
            admission.lend(some)
        elif step == 3 and some.waits:
            admission.reclaim(some)
        elif step == 4 and some.is_running:
            admission.finish(some)
        waits = [bool(each.waits) for each in known if each.is_running]
        assert (admission.computing, admission.waiting) == (waits.count(False), waits.count(True))


def test_the_limit_rises_ever_more_slowly_while_nothing_moves_and_then_falls_back():
    admission, started, rises = Admission(1, 4), [], []
    admission.fresh += [Handler() for _ in range(3 * INCREMENT)]
    for tick in range(70):
        while handler := admission.start_next():
            admission.lend(handler)
            started.append(handler)
        if admission.raise_limit_if_stuck(tick * PAUSE_SECONDS / 10):
            rises.append((tick, len(started)))
    assert [count for _, count in rises] == [4, 4 + INCREMENT, 4 + 2 * INCREMENT]
    assert rises[2][0] - rises[1][0] > rises[1][0] - rises[0][0] > rises[0][0]
    for handler in started[3:]:
        admission.finish(handler)
    admission.fresh += [Handler(), Handler()]
    admission.lend(admission.start_next())
    assert admission.is_holding_back
