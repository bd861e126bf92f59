import os
import threading

from mpirpc._mpi.transfer import doorbell
from mpirpc._mpi.transfer.doorbell import ARMED, RINGS, Bells


def open_files():
    return len(os.listdir("/proc/self/fd"))


def test_ranks_of_a_host_share_their_bells_and_no_others():
    with doorbell.offered(3) as first, doorbell.offered(3) as last:
        offers = [first, first._replace(host="elsewhere"), last]
        zero, two = Bells(offers, 0), Bells(offers, 2)
    assert zero.memory_name == two.memory_name != ""
    two.own.words[ARMED] = 1
    assert zero.of(2).words[ARMED] and not zero.own.words[ARMED] and not zero.of(1).can_wake
    zero.of(2).ring()
    assert (two.own.words[ARMED], two.own.words[RINGS]) == (0, 1)


def test_a_ring_wakes_every_sleeper_and_one_that_came_first_is_not_lost():
    with doorbell.offered(1) as offer:
        bell = Bells([offer], 0).own
    sleepers = [threading.Thread(target=bell.sleep, args=(0, 600), daemon=True) for _ in range(2)]
    for sleeper in sleepers:
        sleeper.start()
        sleeper.join(0.02)
        assert sleeper.is_alive()
    bell.ring()
    sleepers.append(threading.Thread(target=bell.sleep, args=(0, 600), daemon=True))
    sleepers[-1].start()
    for sleeper in sleepers:
        sleeper.join(30)
        assert not sleeper.is_alive()


def test_a_rank_that_cannot_open_the_hosts_memory_uses_its_own_and_leaves_no_file_open():
    before = open_files()
    with doorbell.offered(2) as first, doorbell.offered(2) as second:
        # In another container, the same path leads to some other file.
        bells = Bells([first._replace(path=second.path), second], 1)
    assert bells.memory_name == second.name and bells.own.can_wake
    assert open_files() <= before
