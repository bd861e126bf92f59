"""Waits on a clock that only naps and polls move."""

from types import SimpleNamespace

import pytest

from mpirpc._mpi import waiting

MIB = 1 << 20


class Library:
    """Sends 16 KiB at each poll, once the peer has come."""

    def __init__(self, monkeypatch, length, peer_comes):
        self.now = self.polling = self.computing = 0.0
        self._left, self._peer_comes = length, peer_comes
        clock = SimpleNamespace(
            monotonic=lambda: self.now, sleep=self._pass, process_time=lambda: self.computing
        )
        monkeypatch.setattr(waiting, "time", clock)
        monkeypatch.setattr(waiting, "os", SimpleNamespace(sched_yield=lambda: None))
        monkeypatch.setattr(waiting, "_next_full_burst", 0.0)
        monkeypatch.setattr(waiting, "_crowded_until", -1.0)
        monkeypatch.setattr(waiting, "_crowded_for", 0.05)

    def _pass(self, seconds):
        self.now += seconds

    def test(self):
        is_moving = self.now >= self._peer_comes
        self._left -= is_moving * (16 << 10)
        self._pass(cost := 2e-6 if is_moving else 4e-7)
        self.polling += cost
        return self._left <= 0


@pytest.mark.parametrize(("peer_comes", "seconds"), [(0.2, 0.3), (0.0, 0.8)])
def test_naps_do_not_starve_a_transfer_that_moves_only_when_polled(
    monkeypatch, peer_comes, seconds
):
    library = Library(monkeypatch, 256 * MIB, peer_comes)
    assert not waiting.wait_until(library.test, 5.0)
    library = Library(monkeypatch, 256 * MIB, peer_comes)
    assert waiting.wait_until(waiting.in_bursts(library.test, 256 * MIB), seconds)


@pytest.mark.parametrize("transfers", [1, 20])
def test_bursts_leave_the_core_alone_while_the_peer_is_late(monkeypatch, transfers):
    library = Library(monkeypatch, 256 * MIB, peer_comes=9.0)
    tests = [waiting.in_bursts(library.test, 256 * MIB) for _ in range(transfers)]
    assert not waiting.wait_until(lambda: any(test() for test in tests), 0.5)
    assert library.polling < 0.1 * library.now


def test_waits_sleep_for_a_while_after_a_yield_has_lost_a_time_slice(monkeypatch):
    library, yields = Library(monkeypatch, 1, peer_comes=9.0), []

    def lose_the_core():
        yields.append(library.now)
        library.now += 0.003

    monkeypatch.setattr(waiting.os, "sched_yield", lose_the_core)
    while library.now < 0.7:
        waiting.wait_until(library.test, 0.001)
    assert yields == pytest.approx([0, 0.05, 0.15, 0.35], abs=0.02)
    assert library.polling < 0.2 * library.now


def test_waits_go_on_yielding_to_the_ranks_own_compute(monkeypatch):
    library = Library(monkeypatch, 1, peer_comes=9.0)

    def compute():
        library.now += 0.003
        library.computing += 0.003

    monkeypatch.setattr(waiting.os, "sched_yield", compute)
    for _ in range(10):
        waiting.wait_until(library.test, 0.001)
    assert library.computing == pytest.approx(0.03)
