import random
from collections import Counter

import pytest

from mpirpc._protocol.versions import DIRECT, FAN_OUT, Reader, Versions


@pytest.mark.parametrize("keep", [1, 2, 3])
@pytest.mark.parametrize("seed", range(15))
def test_a_reader_whose_release_succeeds_has_read_one_whole_version(seed, keep):
    """Two holders write a slot at different times. Readers stall, die and time out."""
    rng, versions = random.Random(seed), Versions(keep)
    memory, writing, reading, lost, sound = {}, None, {}, set(), 0
    readers = [Reader((at, at + 10), 0) for at in range(4)]
    for now in range(1500):
        step, reader = rng.randrange(6), rng.choice(readers)
        if step == 0 and writing is None:
            versions.expire(now, frozenset(lost))
            if (slot := versions.reserve()) is not None:
                writing = (now, slot, [0, 1])
            else:
                used = {pin.slot for pin in versions.pins.values()}
                assert len(used) >= max(keep - 1, 1), "it waits only for pins"
        elif step == 1 and writing is not None:
            version, slot, holders = writing
            if holders:
                memory[slot, holders.pop()] = version
            else:
                writing = None
                if rng.random() < 0.8:  # or else this publish has failed
                    versions.commit(version, slot)
        elif step == 2 and reader not in reading:
            pin = versions.pin(reader, now, None, now + rng.choice([5, 200]))
            assert keep == 1 or (pin and pin.version) == versions.highest
            reading |= {reader: (pin, [])} if pin else {}
        elif step in (3, 4) and reader in reading:
            pin, seen = reading[reader]
            if len(seen) < 2:
                seen.append(memory[pin.slot, len(seen)])
            elif versions.release(reader, reading.pop(reader)[0].attempt):
                assert seen == [pin.version] * 2
                sound += 1
        elif step == 5 and rng.random() < 0.01:
            lost.add(rng.choice(readers[0].workers))
    assert sound > 5


def test_a_lost_member_ends_its_replicas_pin():
    versions = Versions(1)
    versions.commit(1, versions.reserve())
    assert versions.pin(Reader((3, 4), 0), 1, 2, 100) is None
    versions.pin(Reader((3, 4), 0), 1, 1, 100)
    versions.expire(0, frozenset([5]))
    assert versions.reserve() is None
    versions.expire(0, frozenset([4]))
    assert versions.reserve() == 0


def test_the_late_calls_of_a_failed_attempt_leave_the_next_attempts_pin_alone():
    versions, reader = Versions(3), Reader((3,), 0)
    versions.commit(1, versions.reserve())
    pin = versions.pin(reader, 2, None, 100)
    versions.commit(2, versions.reserve())
    assert versions.pin(reader, 1, None, 100) is None and not versions.release(reader, 1)
    assert versions.pins == {reader: pin} and versions.release(reader, 2)


def test_few_replicas_ask_the_publishers_and_each_other_asks_an_earlier_one_that_is_like_it():
    versions, readers = Versions(3), [Reader((at,), 0) for at in range(100)]
    routes = [versions.route(reader, 1, at % 2) for at, reader in enumerate(readers)]
    asked = Counter(routes)
    assert asked.pop(None) == 2 * DIRECT and max(asked.values()) == FAN_OUT
    for at, relay in enumerate(routes):
        assert relay is None or relay in readers[at % 2 : at : 2]
    assert versions.route(readers[-1], 2, 1) is None
