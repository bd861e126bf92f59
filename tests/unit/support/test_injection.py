import threading

import pytest

from mpirpc._process import interrupts
from tests.support import injection


def everywhere(scenario, mode):
    return injection.everywhere(scenario, mode, source=__file__)


def move(source, target):
    target.append(source.pop())


def guarded(lock, items):
    with lock:
        try:
            for item in range(100):
                items.append(item)
        finally:
            items.append(None)
        if not items:
            return None
        return len(items)


@pytest.mark.parametrize("mode", injection.MODES)
def test_it_stops_between_a_call_and_the_use_of_its_result_and_names_the_place(mode):
    def scenario(run):
        source, target = [1], []
        run(lambda: move(source, target))
        assert source + target == [1]

    with pytest.raises(AssertionError, match=r"after a call at .*test_injection.py:\d+ \(move"):
        everywhere(scenario, mode)


def test_a_step_holds_the_signal_until_its_end():
    interrupts.install()
    step = interrupts.uninterruptible(move)

    def scenario(run):
        source, target = [1], []
        outcome = run(lambda: step(source, target))
        assert source + target == [1]
        assert outcome.error is outcome.injected

    assert everywhere(scenario, injection.SIGNAL) >= 6


@pytest.mark.parametrize("mode", injection.MODES)
def test_a_with_block_always_ends_and_a_loop_is_not_stopped_at_each_turn(mode):
    def scenario(run):
        lock = threading.Lock()
        outcome = run(lambda: guarded(lock, []))
        assert not lock.locked()
        assert outcome.error is outcome.injected

    assert 10 < everywhere(scenario, mode) < 30


def test_a_hang_is_reported():
    def scenario(run):
        lock = threading.Lock()
        run(lambda: (lock.acquire(), lock.release()))
        lock.acquire()

    with pytest.raises(AssertionError, match="no end after"):
        injection.everywhere(scenario, injection.BARE, source=__file__, seconds=1.5)
